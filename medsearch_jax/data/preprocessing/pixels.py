"""Array operations that training and prediction share."""

import numpy as np
from PIL import Image

PERCENTILES = (0.5, 99.5)
LUMA = (0.299, 0.587, 0.114)


def resize(
    array: np.ndarray, shape: tuple[int, int], resampling: Image.Resampling = Image.Resampling.BILINEAR
) -> np.ndarray:
    """Resizes [h, w, C] to `shape` with an antialiasing Pillow filter, one channel at a time.

    uint8 stays uint8; any other type becomes float32, unless the size is unchanged.
    """
    array = np.asarray(array)
    if array.shape[:2] == tuple(shape):
        return array
    if array.dtype != np.uint8:
        array = array.astype(np.float32, copy=False)
    size = int(shape[1]), int(shape[0])
    planes = [Image.fromarray(array[..., c]) for c in range(array.shape[-1])]
    return np.stack([np.asarray(plane.resize(size, resampling)) for plane in planes], -1)


def resize_nearest(mask: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resizes [h, w] for display, by taking the value under each new pixel's centre."""
    if mask.shape == tuple(shape):
        return mask
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, shape, strict=True))
    return mask[rows[:, None], columns]


def resize_mask(mask: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resizes [h, w] class indices without shifting, growing or eroding a class.

    Each new pixel takes the class with the largest bilinear weight among the four pixels around its centre.
    Halving a size makes every straight edge a tie, so ties alternate in a checkerboard.
    """
    if mask.shape == tuple(shape):
        return mask
    row_indices, row_weights = _compute_neighbours(mask.shape[0], shape[0])
    column_indices, column_weights = _compute_neighbours(mask.shape[1], shape[1])
    corners = np.stack([mask[rows][:, columns] for rows in row_indices for columns in column_indices])
    result = corners[0].copy()
    rows, columns = np.nonzero((corners[1:] != result).any(0))
    classes = corners[:, rows, columns]
    weights = (row_weights[:, None, rows] * column_weights[None, :, columns]).reshape(4, -1)
    scores, edge_indices = ((classes[:, None] == classes) * weights).sum(1), np.arange(len(rows))
    scores[3 * ((rows + columns) % 2), edge_indices] += 1e-6
    result[rows, columns] = classes[scores.argmax(0), edge_indices]
    return result


def _compute_neighbours(old_size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    """[2, new_size] indices of the old pixels on either side of each new centre, and their linear weights."""
    centres = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    lower = np.floor(centres).astype(np.intp)
    fractions = centres - lower
    return np.clip([lower, lower + 1], 0, old_size - 1), np.array([1 - fractions, fractions])


def scale_to_longer_side(shape: tuple[int, int], side: int) -> tuple[int, int]:
    """Returns the size with the aspect ratio of `shape` whose longer side is `side`."""
    return max(1, round(shape[0] * side / max(shape))), max(1, round(shape[1] * side / max(shape)))


def convert_to_grey(pixels: np.ndarray) -> np.ndarray:
    """Returns the luma of [..., 3] as [..., 1]; rounded for uint8."""
    grey = pixels @ np.array(LUMA)[:, None]
    return np.rint(grey).astype(np.uint8) if pixels.dtype == np.uint8 else grey.astype(np.float32)


def normalize_percentiles(pixels: np.ndarray, unchanged_channels: tuple[int, ...] = ()) -> np.ndarray:
    """Maps each channel's `PERCENTILES` over all of [..., C] to 0 and 1, without clipping.

    Where the two are equal, the minimum and the maximum are used.
    """
    result = pixels.astype(np.float32)
    for channel in set(range(pixels.shape[-1])) - set(unchanged_channels):
        values = result[..., channel]
        low, high = np.percentile(values, PERCENTILES)
        if low == high:
            low, high = np.float64(values.min()), np.float64(values.max())
        values -= np.float32(low)
        values /= np.float32(high - low or 1)
    return result
