"""Detects inputs on which a model's predictions would be meaningless."""

import math
from typing import TYPE_CHECKING

import numpy as np

from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.preprocessing.statistics import (
    FAT_HOUNSFIELD,
    InputProfile,
    IntensityStats,
    measure_intensities,
)

if TYPE_CHECKING:
    from medsearch_jax.data.preprocessing.pipeline import Preprocessing

MAX_SPACING_RATIO = 16
_MAX_SIDE_RATIO = 1.3


def find_mismatch(preprocessing: Preprocessing, sample: Sample) -> str | None:
    """Returns how a standardized sample differs from the model's data, or None if the model can handle it."""
    return _find_geometry_mismatch(preprocessing, sample) or _find_intensity_mismatch(preprocessing, sample)


def _find_geometry_mismatch(preprocessing: Preprocessing, sample: Sample) -> str | None:
    geometry, plane, spacing = sample.geometry, preprocessing.slice_plane, preprocessing.spacing
    if plane and geometry and geometry.frame_origins is not None and geometry.plane != plane:
        return f"its slices are {geometry.plane} and unevenly spaced, but the model learned from {plane} slices"
    if spacing is None:
        return None
    expected = f"the model learned from pixels of {spacing[1]:g}x{spacing[0]:g} mm"
    if not math.isnan(sum(sample.spacing[1:])):
        ratios = np.divide(sample.spacing[1:], spacing)
        if np.maximum(ratios, 1 / ratios).max() > MAX_SPACING_RATIO:
            return f"its header gives pixels of {sample.spacing[2]:g}x{sample.spacing[1]:g} mm, but {expected}"
    elif profile := preprocessing.input_profile:
        (shortest, longest), side = profile.side_range, max(sample.pixels.shape[1:3])
        if not shortest / _MAX_SIDE_RATIO <= side <= longest * _MAX_SIDE_RATIO:
            return (
                f"it has no pixel spacing and a longer side of {side} pixels, but {expected} and longer sides of "
                f"{shortest:g} to {longest:g} pixels"
            )
    return None


def _find_intensity_mismatch(preprocessing: Preprocessing, sample: Sample) -> str | None:
    pixels, profile = sample.pixels, preprocessing.input_profile
    is_grey_for_colour = pixels.shape[-1] == 1 and preprocessing.channels == 3 and profile and not profile.has_grey
    if is_grey_for_colour and pixels.min() < pixels.max():
        return "it is grey, but the model learned from colour images"
    if preprocessing.intensity == "8bit" and pixels.dtype == np.uint8:
        return None
    if preprocessing.intensity == "per_scan" and not preprocessing.hounsfield_channels:
        return None
    stats = measure_intensities("", sample)
    is_lone_slice = len(pixels) == 1 and preprocessing.normalization_scope != "slice"
    if preprocessing.intensity == "8bit":
        expected = "8-bit images (0 to 255)"
        is_match = stats.units != "hounsfield" and stats.minimum >= 0 and 1 < stats.maximum <= 255
    elif preprocessing.intensity == "per_scan":
        expected = f"Hounsfield units in channel {preprocessing.hounsfield_channels[0]}"
        is_match = profile is None or profile.floor_range[1] >= FAT_HOUNSFIELD or stats.minimum < 0
    elif preprocessing.intensity == "hounsfield":
        expected = "CT in Hounsfield units"
        if profile is None:
            is_match = stats.units != "relative" and stats.minimum < 0 and stats.maximum - stats.minimum > 50
        else:
            is_match = profile.has_non_hounsfield and _is_within_profile(stats, profile, is_lone_slice)
        is_match = is_match or stats.can_be_hounsfield
    elif profile is None:
        low, high = min(preprocessing.low), max(preprocessing.high)
        expected, is_match = f"values from {low:g} to {high:g}", _is_near_clip_range(stats, low, high)
    else:
        expected = "values from {:g} to {:g}".format(*profile.value_range)
        is_match = _is_within_profile(stats, profile, is_lone_slice)
    if is_match or stats.minimum == stats.maximum:
        return None
    return (
        f"its {pixels.dtype} values run from {stats.minimum:g} to {stats.maximum:g}, but the model learned from "
        f"{expected}"
    )


def _is_within_profile(stats: IntensityStats, profile: InputProfile, is_lone_slice: bool) -> bool:
    """Holds for every sample that `profile` was built from, and fails for a scale that differs about twofold."""
    (minimum, maximum), (lowest_floor, highest_floor) = profile.value_range, profile.floor_range
    lowest_ceiling, highest_ceiling = profile.ceiling_range
    width, margin = highest_ceiling - lowest_floor, (maximum - minimum) / 4
    if stats.dtype == np.uint8:
        return profile.has_8_bit or (minimum >= 0 and 64 < maximum <= 255)
    if stats.units == "hounsfield" and minimum >= FAT_HOUNSFIELD:
        return False
    if stats.ceiling > max(maximum + margin, highest_ceiling + width):
        return False
    if stats.floor < min(minimum - margin, lowest_floor - width / 2):
        return False
    if is_lone_slice:  # One slice of a volume may hold nothing but background.
        return stats.maximum - stats.minimum > width / 1000
    is_too_dark = stats.maximum < (lowest_floor + lowest_ceiling) / 2
    return not is_too_dark and stats.minimum <= highest_floor + 0.4 * width


def _is_near_clip_range(stats: IntensityStats, low: float, high: float) -> bool:
    """The check for models of format version 1, which store only their clipping range."""
    is_other_depth = stats.dtype == np.uint8 and high > 1000
    is_overlapping = stats.minimum < high and stats.maximum > low and stats.ceiling < low + 8 * (high - low)
    return 1 / 200 < (stats.maximum - stats.minimum) / (high - low) < 50 and is_overlapping and not is_other_depth
