"""A mask as a table of its values, whose meaning is decided once all masks are known."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from medsearch_jax.data.masks.codes import COLOUR_OFFSET, decode_colours

_SMOOTH_TOLERANCE = 0.04  # As a fraction of the range of a mask's values.


@dataclass(frozen=True, eq=False, slots=True)
class ValueCounts:
    """The values of one mask or of many, without the ignore value.

    Attributes:
        codes: [values] float64, ascending.
        table: [4, values] pixel counts: all, solid, smooth and border.
    """

    codes: np.ndarray
    table: np.ndarray

    @property
    def total(self) -> np.ndarray:
        """All pixels of each value."""
        return self.table[0]

    @property
    def solid(self) -> np.ndarray:
        """The pixels whose four neighbours have the same value."""
        return self.table[1]

    @property
    def smooth(self) -> np.ndarray:
        """The pixels whose four neighbours have nearly the same value."""
        return self.table[2]

    @property
    def border(self) -> np.ndarray:
        """The pixels in the outermost rows and columns of a slice."""
        return self.table[3]

    def merge_values(self, groups: np.ndarray, codes: np.ndarray) -> ValueCounts:
        """Sums the counts by `groups`, which holds an index into the new `codes` for each value."""
        return ValueCounts(codes, np.stack([np.bincount(groups, row, len(codes)) for row in self.table]))


@dataclass(frozen=True, eq=False, slots=True)
class RawMask(ValueCounts):
    """One mask before its values have a meaning.

    Attributes:
        shape: (slices, height, width).
        palette_indices: each value's palette index, if the file has a palette.
        compressed_indices: each pixel's index into `codes`; `len(codes)` for an ignored pixel.
        is_lossy: whether the file's compression alters values.
        is_inverted: whether viewers show the file's lowest value as white.
    """

    shape: tuple[int, ...]
    palette_indices: np.ndarray | None
    compressed_indices: bytes
    is_lossy: bool
    is_inverted: bool

    def decompress_indices(self) -> np.ndarray:
        """Returns [slices, height, width] indices into `codes`."""
        dtype = np.min_scalar_type(len(self.codes))
        return np.frombuffer(zlib.decompress(self.compressed_indices), dtype).reshape(self.shape)


def count_values(values: np.ndarray, value_count: int) -> np.ndarray:
    """Counts each of 0 ... value_count - 1. For a few values, comparing is faster than `np.bincount`."""
    if value_count <= 8:
        return np.array([np.count_nonzero(values == value) for value in range(value_count)], np.int64)
    return np.bincount(values.reshape(-1), minlength=value_count)[:value_count]


def apply_lookup_table(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `table[indices]` as uint8. `bytes.translate` avoids NumPy's conversion of the indices to 64 bits."""
    table = table.astype(np.uint8, copy=False)
    if indices.dtype != np.uint8:
        return np.stack([table.take(image) for image in indices])
    return np.frombuffer(indices.tobytes().translate(table.tobytes().ljust(256)), np.uint8).reshape(indices.shape)


def tabulate_mask(
    pixels: np.ndarray, palette: Mapping[float, int], ignore_value: float | None, is_lossy: bool, is_inverted: bool
) -> RawMask:
    """Tabulates [slices, height, width] codes. `palette` maps codes to palette indices, if the file has them."""
    codes, totals, indices = _index_values(pixels)
    if ignore_value is not None:
        is_kept = np.array([ignore_value not in (code, palette.get(code)) for code in codes.tolist()])
        codes, totals = codes[is_kept], totals[is_kept]
        indices = np.where(is_kept, np.cumsum(is_kept) - 1, len(codes)).astype(indices.dtype)[indices]
    indices = indices.astype(np.min_scalar_type(len(codes)), copy=False)
    table = np.zeros((4, len(codes)), np.int64)
    table[0] = totals
    if len(codes):
        table[1:3] = _count_interior_pixels(indices, codes)
        table[3] = count_values(
            np.concatenate([indices[:, [0, -1]].ravel(), indices[..., [0, -1]].ravel()]), len(codes)
        )
    has_palette = palette and all(code in palette for code in codes.tolist())
    palette_indices = np.array([palette[code] for code in codes.tolist()]) if has_palette else None
    compressed = zlib.compress(indices.tobytes(), 1)
    return RawMask(codes, table, pixels.shape, palette_indices, compressed, is_lossy, is_inverted)


def _index_values(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct codes, their pixel counts, and each pixel's index into them."""
    if pixels.dtype == np.uint8:
        histogram = np.sum([Image.fromarray(image).histogram() for image in pixels], axis=0)
        codes, indices = np.flatnonzero(histogram), apply_lookup_table(np.cumsum(histogram > 0) - 1, pixels)
        return codes.astype(np.float64), histogram[codes], indices
    codes, totals = np.unique(pixels, return_counts=True)
    indices = np.stack([np.searchsorted(codes, image).astype(np.min_scalar_type(len(codes))) for image in pixels])
    return codes.astype(np.float64), totals, indices


def _count_interior_pixels(indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """[2, values]: the solid and the smooth pixels."""
    colours, tolerance = None, 0.0
    if len(codes) > 2:
        colours = decode_colours(codes).astype(np.float32)[:, : 3 if codes[-1] >= COLOUR_OFFSET else 1]
        tolerance = _SMOOTH_TOLERANCE * float(np.ptp(colours, axis=0).max())
        if colours.shape[1] == 1 and np.diff(codes).min() > tolerance:
            colours = None  # No two values are nearly the same.
    counts = np.zeros((2, len(codes)), np.int64)
    for image in indices:
        centre = image[1:-1, 1:-1]
        interior_counts = count_values(centre[_find_interior(image, np.equal)], len(codes))
        counts[0] += interior_counts
        if colours is not None:
            image_colours = colours.take(image, axis=0, mode="clip")
            is_smooth = _find_interior(image_colours, lambda a, b: (np.abs(a - b) <= tolerance).all(-1))
            interior_counts = count_values(centre[is_smooth], len(codes))
        counts[1] += interior_counts
    return counts


def _find_interior(image: np.ndarray, is_similar: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """[height - 2, width - 2] bool: which pixels are similar to their four neighbours."""
    vertical, horizontal = is_similar(image[:-1, 1:-1], image[1:, 1:-1]), is_similar(image[1:-1, :-1], image[1:-1, 1:])
    return vertical[:-1] & vertical[1:] & horizontal[:, :-1] & horizontal[:, 1:]
