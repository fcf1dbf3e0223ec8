"""What a source holds, before any pixel is decoded."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from medsearch_jax.data.formats.readers import list_source_files, read_image
from medsearch_jax.data.formats.sample import Sample, canonicalize_pixels, check_size
from medsearch_jax.data.sources.run_length import RunLengthMask
from medsearch_jax.errors import UserError

_MAX_LISTED_PROBLEMS = 50


@dataclass(frozen=True, slots=True)
class SampleRef:
    """One image or volume.

    Attributes:
        name: what the user calls it; for a file, its path relative to the manifest or directory.
        image: a path (or DICOM series) for each channel, or a function that returns the sample.
        masks: paths of masks or run-length masks, or a function that returns the mask. Several are merged.
        patient: "" if unknown.
        split: "" if the data gives none.
        mask_labels: if not empty, each of `masks` is binary and marks this index of `SampleIndex.classes`.
    """

    name: str
    image: tuple[str, ...] | Callable[[], Sample]
    masks: tuple[str | RunLengthMask, ...] | Callable[[], Sample] = ()
    patient: str = ""
    split: str = ""
    mask_labels: tuple[int, ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        """Every file that the entry reads."""
        parts = (part for part in (self.image, self.masks) if not callable(part))
        return tuple(
            file for part in parts for path in part if isinstance(path, str) for file in list_source_files(path)
        )

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Everything that decoding depends on, other than the content of `files`."""
        encoded = () if callable(self.masks) else tuple(mask for mask in self.masks if not isinstance(mask, str))
        return self.name, self.mask_labels, encoded

    def read(self) -> Sample:
        """Decodes the image."""
        if not callable(self.image):
            return read_image(self.image)
        scan = self.image()
        check_size(*scan.pixels.shape)
        return canonicalize_pixels(scan)


@dataclass(frozen=True, eq=False)
class PatientCandidate:
    """A column or a part of the file names that repeats like a patient id, but is not named like one.

    Attributes:
        description: what it is, as a noun phrase.
        flag: the flag that would make it the patient id.
        values: one for each entry; "" where it has none.
    """

    description: str
    flag: str
    values: Sequence[str]


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """A source's entries and their labels.

    Attributes:
        labels: [entries, classes] int8, or None if the entries have masks.
        classes: the labels' names. For masks, the class names if the source gives any, background first.
        containers: files that hold many entries' pixels, which the cache must watch.
        label_column: the manifest column that names the classes, if one does.
        mask_values: the mask value of each of `classes`, if the source declares them; by default 0, 1, ...
        ignore_value: the mask value of unannotated pixels, if the source declares one.
        channel_names: the modality of each channel ("CT", "T2"), if the source declares them.
        patient_source: what identifies the patients, as a noun phrase; None if nothing does.
        patient_candidate: what may identify them, if nothing is known to.
        ignored_files: the number of files that are not read, by reason.
        skipped_files: (name, reason) of the entries that `--skip_invalid` removed.
    """

    entries: Sequence[SampleRef]
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    multilabel: bool = False
    notes: tuple[str, ...] = ()
    containers: tuple[str, ...] = ()
    label_column: str = ""
    mask_values: tuple[float, ...] = ()
    ignore_value: float | None = None
    channel_names: tuple[str, ...] = ()
    patient_source: str | None = None
    patient_candidate: PatientCandidate | None = None
    ignored_files: Mapping[str, int] = field(default_factory=dict)
    skipped_files: tuple[tuple[str, str], ...] = ()

    def select_rows(self, rows: Sequence[int]) -> SampleIndex:
        """Returns the index of only the entries `rows`."""
        labels = None if self.labels is None else self.labels[list(rows)]
        return replace(self, entries=[self.entries[row] for row in rows], labels=labels)

    def add_notes(self, *notes: str) -> SampleIndex:
        """Returns the index with more notes."""
        return replace(self, notes=(*self.notes, *notes))

    def add_ignored_files(self, counts: Mapping[str, int]) -> SampleIndex:
        """Returns the index with `counts` added to `ignored_files`. A negative count takes files back."""
        total = Counter(self.ignored_files)
        total.update(counts)
        return replace(self, ignored_files=+total)

    def assign_patients(self, patients: Sequence[str], source: str) -> SampleIndex:
        """Returns the index with a patient for each entry, and their `patient_source`."""
        entries = [replace(entry, patient=patient) for entry, patient in zip(self.entries, patients, strict=True)]
        return replace(self, entries=entries, patient_source=source)

    def assign_splits(self, splits: Sequence[str]) -> SampleIndex:
        """Returns the index with a split for each entry."""
        entries = [replace(entry, split=split) for entry, split in zip(self.entries, splits, strict=True)]
        return replace(self, entries=entries)


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Returns up to `count` of `items`, evenly spaced."""
    return list(items[:: max(1, len(items) // count)][:count])


def raise_validation_errors(source: str, problems: Sequence[str]) -> None:
    """Raises one error for all problems, if there are any."""
    if len(problems) == 1:
        raise UserError(f"{source}: {problems[0]}.")
    if problems:
        lines = [f"  {problem}" for problem in problems[:_MAX_LISTED_PROBLEMS]]
        if len(problems) > _MAX_LISTED_PROBLEMS:
            lines.append(f"  and {len(problems) - _MAX_LISTED_PROBLEMS} more")
        raise UserError("\n".join([f"{source} has {len(problems)} problems:", *lines]))


def skip_or_raise(source: str, problems: Sequence[tuple[str, str]], skip_invalid: bool) -> tuple[tuple[str, str], ...]:
    """Returns the (name, reason) of invalid samples under `--skip_invalid`, and raises for them without it."""
    try:
        raise_validation_errors(source, [] if skip_invalid else [f"{name}: {reason}" for name, reason in problems])
    except UserError as error:
        raise UserError(f"{error}\nPass --skip_invalid to continue without these.") from None
    return tuple(problems)
