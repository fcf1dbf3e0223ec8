"""Evidence that the values in masks are not classes: blurred edges, and numbered objects."""

from collections.abc import Iterator, Sequence

import numpy as np

from medsearch_jax.data.masks.codes import decode_colours, encode_colours
from medsearch_jax.data.masks.raw import RawMask, ValueCounts

_MAX_SAMPLED_MASKS = 32
_MAX_SAMPLED_PIXELS = 200_000_000
_MAX_ORGAN_COUNT = 32
_PEAK_RADIUS = 0.12  # As a fraction of the range of values. Closer values are one class and its noise.
_MIN_TRANSITION_FRACTION = 0.3


def find_blur_peaks(counts: ValueCounts, masks: Sequence[RawMask]) -> np.ndarray | None:
    """Returns the codes that were drawn, if all others are edge blur from JPEG or resizing; else None.

    Drawn values fill areas. Blur has no interior, and in a lossless file lies between a darker and a brighter
    neighbour, which a thin class does not.
    """
    codes, is_lossy = counts.codes, any(mask.is_lossy for mask in masks)
    colours = decode_colours(codes)
    value_range = np.ptp(colours, axis=0).max()
    if (codes == np.rint(codes)).all() and (len(codes) < 4 or value_range < 50):
        return None
    if not value_range or (np.mean(counts.solid < 0.1 * counts.total) < 0.4 and not is_lossy):
        return None
    peaks = _find_peak_indices(counts, colours / value_range)
    distances = np.min([np.abs(colours - colours[peak]).max(1) for peak in peaks], axis=0)
    is_near_peak = distances <= value_range * _PEAK_RADIUS
    if counts.total[is_near_peak].sum() < 0.5 * counts.total.sum():  # Blur is the smaller part of a mask.
        return None
    if is_lossy:  # JPEG leaves black and white slightly off.
        drawn = np.where(colours[peaks] < 8, 0, np.where(colours[peaks] > 247, 255, colours[peaks]))
        return np.unique(encode_colours(drawn)).astype(np.float64)
    is_blur = _compute_transition_fraction(masks, codes[~is_near_peak]) >= _MIN_TRANSITION_FRACTION
    return np.sort(codes[peaks]) if is_blur else None


def _find_peak_indices(counts: ValueCounts, colours: np.ndarray) -> list[int]:
    """The values around which smooth pixels concentrate. `colours` is scaled to a range of 1."""
    peaks = [int(counts.total.argmax())]
    first_distances = np.abs(colours - colours[peaks[0]]).max(1)
    is_remaining, smooth = first_distances > _PEAK_RADIUS, counts.smooth
    min_count = 0.002 * smooth[is_remaining].sum()
    while (smooth * is_remaining).sum() > min_count:
        peak = int((smooth * is_remaining).argmax())
        distances = np.abs(colours - colours[peak]).max(1)
        is_near = distances <= _PEAK_RADIUS
        # A wide ramp is smooth too, but is spread evenly over its values.
        threshold = max(min_count, 0.6 * smooth[is_near].sum(), 0.1 * counts.total[is_near].sum())
        if smooth[distances <= _PEAK_RADIUS / 3].sum() > threshold:
            peaks.append(peak)
        is_remaining &= ~is_near
    if len(peaks) == 1:  # Lines that are too thin to have an interior.
        peaks.append(int(first_distances.argmax()))
    return peaks


def _compute_transition_fraction(masks: Sequence[RawMask], codes: np.ndarray) -> float:
    """The fraction of the pixels with one of `codes` that lie strictly between two opposite neighbours."""
    transition_count = pixel_count = 0
    for mask, indices in _sample_masks([mask for mask in masks if np.isin(mask.codes, codes).any()]):
        is_selected = np.append(np.isin(mask.codes, codes), False)
        brightness = np.append(decode_colours(mask.codes).sum(1), np.nan).astype(np.float32)
        for image in indices:
            rows, columns = np.nonzero(is_selected[image[1:-1, 1:-1]])
            centre = brightness[image[rows + 1, columns + 1]]
            above, below = (brightness[image[rows + step, columns + 1]] - centre for step in (0, 2))
            left, right = (brightness[image[rows + 1, columns + step]] - centre for step in (0, 2))
            transition_count += int(np.count_nonzero((above * below < 0) | (left * right < 0)))
            pixel_count += len(rows)
    return transition_count / pixel_count if pixel_count else 1.0


def _sample_masks(masks: Sequence[RawMask]) -> Iterator[tuple[RawMask, np.ndarray]]:
    """A bounded, evenly spread selection of masks, each with its decompressed indices."""
    pixel_count = 0
    for mask in masks[:: max(1, len(masks) // _MAX_SAMPLED_MASKS)]:
        yield mask, (indices := mask.decompress_indices())
        if (pixel_count := pixel_count + 5 * indices.size) > _MAX_SAMPLED_PIXELS:
            return


def has_consecutive_ids(masks: Sequence[RawMask], ids: np.ndarray) -> bool:
    """Whether each mask holds the first few of `ids`, and their number varies."""
    id_lists = [mask_ids for mask in masks if len(mask_ids := mask.codes[np.isin(mask.codes, ids)])]
    if len({len(mask_ids) for mask_ids in id_lists}) < 2:
        return False
    return bool(np.mean([np.array_equal(mask_ids, ids[: len(mask_ids)]) for mask_ids in id_lists]) >= 0.9)


def has_instance_ids(masks: Sequence[RawMask], ids: np.ndarray) -> bool:
    """Whether `ids` behave as the numbers of objects do.

    An object is one connected component, and its number is as high as there are objects, or is unique to it, or
    is unrelated to its position. An organ is one component too, but keeps its number and its position.
    """
    file_counts = np.unique(np.concatenate([mask.codes for mask in masks]), return_counts=True)[1]
    is_unique = len(masks) > 2 and np.median(file_counts) == 1
    is_numbered = len(ids) > _MAX_ORGAN_COUNT or is_unique or has_consecutive_ids(masks, ids)
    if not is_numbered and len(ids) < 5:
        return False
    from scipy import ndimage

    component_counts, codes, centres = [], [], []
    for mask, indices in _sample_masks(masks):
        for index in np.flatnonzero(np.isin(mask.codes, ids))[:5]:
            region = indices == index
            component_counts.append(ndimage.label(region, np.ones((3, 3, 3)))[1])
            codes.append(mask.codes[index])
            centres.append(np.argwhere(region).mean(0)[1:] / region.shape[1:])
    if not codes or np.mean(np.array(component_counts) == 1) < 0.8:
        return False
    deviations = np.mean([np.array(centres)[np.array(codes) == code].std(0) for code in set(codes)], axis=0)
    return bool(is_numbered or deviations.max() > 0.15)
