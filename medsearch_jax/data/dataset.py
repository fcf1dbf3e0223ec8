"""A loaded data set."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.preprocessing.intensity import fit_normalization
from medsearch_jax.data.splits.groups import SampleGroups
from medsearch_jax.data.splits.partition import partition
from medsearch_jax.data.store import Decoded
from medsearch_jax.data.summary import summarize_dataset
from medsearch_jax.errors import UserError

_MAX_FITTED_IMAGES = 256


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Images with their masks or labels and their split: one row for each 2D image or slice.

    Attributes:
        pixels: [P, C], every image's pixels, row-major, one image after another. They are on the
            training grid and normalized per scan, if the schema says so, but not yet clipped and standardized.
        offsets: [N], each image's first pixel.
        shapes: [N, 2], each image's height and width in `pixels`.
        masks: [P] uint8 class indices, with IGNORE_INDEX for unannotated pixels; or None.
        labels: [N, K] int8, or None. One-hot, or for findings 0, 1 and -1 (ignore).
        names: each row's name; a volume's slices are NAME#0, NAME#1, ...
        scans: [N], the image or volume that each row came from.
        groups: [N], each row's patient, set of copies, or block of slices.
        split: [N] of "train", "val", "test" and "unused".
        spacing: [N, 3] mm between slices, rows and columns on the sample's own grid; NaN where unknown.
        hashes: [N] uint64, of each image as read, whatever the options.
        notes: sentences that a run should print.
        patient_source: what identifies the patients, as a noun phrase; None if nothing does.
        ignored_files: the number of files that were not read, by reason.
        skipped_files: (name, reason) of the samples that --skip_invalid left out.
    """

    schema: DataSchema
    pixels: np.ndarray
    offsets: np.ndarray
    shapes: np.ndarray
    masks: np.ndarray | None
    labels: np.ndarray | None
    names: list[str]
    scans: np.ndarray
    groups: np.ndarray
    split: np.ndarray
    spacing: np.ndarray
    hashes: np.ndarray
    notes: tuple[str, ...]
    source: str
    options: DataOptions
    decoded: Decoded = field(kw_only=True)
    sample_groups: SampleGroups = field(kw_only=True)
    patient_source: str | None = field(default=None, kw_only=True)
    ignored_files: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    skipped_files: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __len__(self) -> int:
        return len(self.offsets)

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={len(self.indices(name))}" for name in ("train", "val", "test"))
        return f"Dataset({self.source!r}, {self.schema.task}, {counts})"

    @property
    def perceptual_hashes(self) -> np.ndarray:
        """[N, bytes] uint8, for finding near-duplicates in other data."""
        return self.decoded.index["perceptual_hashes"]

    @cached_property
    def near_copies(self) -> dict[str, int]:
        """For "val" and "test", how many images have a near-duplicate in train."""
        has_duplicate = self.sample_groups.find_duplicates_of(self.indices("train"))
        return {name: int(has_duplicate[self.indices(name)].sum()) for name in ("val", "test")}

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, the labels and the split, but not with the data's location."""
        truth = self.decoded.index["mask_hashes"] if self.labels is None else self.labels
        digest = hashlib.sha256(repr((self.schema.classes, self.schema.multilabel)).encode())
        for array in (self.hashes, truth, self.split, self.groups):
            digest.update(array.tobytes())
        return digest.hexdigest()[:32]

    def image(self, row: int) -> np.ndarray:
        """[h, w, C]."""
        return self.pixels[self._get_pixel_range(row)].reshape(*self.shapes[row], -1)

    def mask(self, row: int) -> np.ndarray:
        """[h, w] class indices."""
        if self.masks is None:
            raise ValueError("A classification data set has no masks.")
        return self.masks[self._get_pixel_range(row)].reshape(self.shapes[row])

    def native_mask(self, row: int) -> np.ndarray:
        """[H, W] class indices of the slice that the row was taken from, on the sample's own grid."""
        if self.masks is None:
            return self.mask(row)
        return self._read_native_mask(self.decoded.index["source_slices"][row])

    def iterate_native_masks(self, row: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields (index in its volume, [H, W] class indices) of each native slice that `row` predicts.

        That is exactly one slice, unless --spacing resampled the slice axis.
        """
        index = self.decoded.index
        for native_slice in range(*np.searchsorted(index["native_rows"], (row, row + 1))):
            yield int(index["native_indices"][native_slice]), self._read_native_mask(native_slice)

    def _read_native_mask(self, native_slice: int) -> np.ndarray:
        index = self.decoded.index
        ends, row = index["native_ends"], index["native_rows"][native_slice]
        compressed = self.decoded.blobs["native"][ends[native_slice - 1] if native_slice else 0 : ends[native_slice]]
        if not len(compressed):
            return self.mask(row)
        return np.frombuffer(zlib.decompress(compressed.data), np.uint8).reshape(index["native_shapes"][row])

    def indices(self, split: str) -> np.ndarray:
        """The rows of a split."""
        return np.flatnonzero(self.split == split)

    def folds(self, k: int) -> list[Dataset]:
        """Splits train and val anew, k times, by group. Test rows stay test rows, and are in neither."""
        pool = np.flatnonzero(np.isin(self.split, ("train", "val")))
        if not 2 <= k <= len(pool):
            raise UserError(f"--folds={k} is out of range. With this data, use 2 to {len(pool)}.")
        strata = get_strata(self.labels, self.decoded)
        parts, blocks = partition(pool, self.sample_groups, strata, [1 / k] * k, self.options.split_seed)
        notes = () if blocks is None else (f"Too few patients for {k} folds: they are blocks of slices.",)
        folds = []
        for fold in range(k):
            split = self.split.copy()
            split[pool] = np.where(parts == fold, "val", np.where(parts < 0, "unused", "train"))
            folds.append(replace(self, split=split, notes=self.notes + notes).fit_normalization())
        return folds

    def fit_normalization(self) -> Dataset:
        """The same data, with the fixed normalization fitted on its training rows."""
        rows = np.random.default_rng(0).permutation(self.indices("train"))[:_MAX_FITTED_IMAGES]
        return replace(self, schema=fit_normalization(self.schema, map(self.image, np.sort(rows))))

    def split_rows(self) -> list[tuple[str, str]]:
        """(image, split) for each file; for each slice where a volume was cut into blocks."""
        starts = np.flatnonzero(np.diff(self.scans, prepend=-1)).tolist()
        splits, rows = self.split.tolist(), []
        for start, end in zip(starts, [*starts[1:], len(self)], strict=True):
            if end - start > 1 and len(set(splits[start:end])) == 1:
                rows.append((self.names[start].rpartition("#")[0], splits[start]))
            else:
                rows += zip(self.names[start:end], splits[start:end], strict=True)
        return rows

    def summary(self) -> dict[str, Any]:
        """What `medsearch inspect --json` prints."""
        return summarize_dataset(self)

    def _get_pixel_range(self, row: int) -> slice:
        return slice(self.offsets[row], self.offsets[row] + self.shapes[row].prod())


def get_strata(labels: np.ndarray | None, decoded: Decoded) -> np.ndarray:
    """[N, K] bool: the classes, other than background, that each row holds."""
    return decoded.index["class_pixels"][:, 1:] > 0 if labels is None else labels == 1
