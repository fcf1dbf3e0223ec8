"""Intensity statistics of one sample, and their range over a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medsearch_jax.data.formats.sample import Sample, has_hounsfield_histogram

MAX_HOUNSFIELD = 10_000
FAT_HOUNSFIELD = -50
_QUANTILE_SAMPLE_SIZE = 4000


class IntensityStats(NamedTuple):
    """The intensities of one sample.

    Attributes:
        units: as in `Sample`.
        floor, ceiling: estimates of the 0.5th and 99.5th percentile; for 8 bits, 0 and 255.
        hounsfield_channels: in a sample of several modalities, the channels that have the histogram of CT.
        can_be_hounsfield: whether the sample is CT, or has values that CT without any air would have.
    """

    name: str
    units: str
    dtype: np.dtype
    channel_count: int
    minimum: float
    maximum: float
    floor: float
    ceiling: float
    hounsfield_channels: tuple[int, ...]
    can_be_hounsfield: bool


def measure_intensities(name: str, sample: Sample) -> IntensityStats:
    """Computes the statistics of the sample called `name`."""
    pixels, units = sample.pixels, sample.units
    channel_count = pixels.shape[-1]
    minimum, maximum, floor, ceiling = float(pixels.min()), float(pixels.max()), 0.0, 255.0
    if pixels.dtype != np.uint8:
        values = np.sort(pixels.reshape(-1)[:: pixels.size // _QUANTILE_SAMPLE_SIZE | 1])
        floor, ceiling = float(values[len(values) // 200]), float(values[-1 - len(values) // 200])
    candidates = range(channel_count if channel_count > 1 and units == "relative" else 0)
    ct_channels = tuple(c for c in candidates if has_hounsfield_histogram(pixels[..., c]))
    can_be_ct = units == "hounsfield" or (not sample.modality and floor < FAT_HOUNSFIELD and maximum <= MAX_HOUNSFIELD)
    return IntensityStats(
        name, units, pixels.dtype, channel_count, minimum, maximum, floor, ceiling, ct_channels, can_be_ct
    )


@dataclass(frozen=True)
class InputProfile:
    """What a model's data was like, for detecting inputs of another kind. Each range is (lowest, highest).

    Attributes:
        value_range: of all values.
        floor_range, ceiling_range: of the samples' `IntensityStats.floor` and `ceiling`.
        side_range: of the images' longer sides on the training grid.
        has_8_bit, has_grey, has_non_hounsfield: whether any sample was uint8, had one channel, could not be CT.
    """

    value_range: tuple[float, float]
    floor_range: tuple[float, float]
    ceiling_range: tuple[float, float]
    side_range: tuple[float, float]
    has_8_bit: bool
    has_grey: bool
    has_non_hounsfield: bool


def build_input_profile(statistics: Sequence[IntensityStats], longer_sides: Sequence[int]) -> InputProfile:
    """Summarizes a data set. Constant images say nothing about a scale, and are never refused."""
    statistics = [stats for stats in statistics if stats.minimum < stats.maximum] or statistics
    floors, ceilings = [stats.floor for stats in statistics], [stats.ceiling for stats in statistics]
    return InputProfile(
        value_range=(min(stats.minimum for stats in statistics), max(stats.maximum for stats in statistics)),
        floor_range=(min(floors), max(floors)),
        ceiling_range=(min(ceilings), max(ceilings)),
        side_range=(min(longer_sides), max(longer_sides)),
        has_8_bit=any(stats.dtype == np.uint8 for stats in statistics),
        has_grey=any(stats.channel_count == 1 for stats in statistics),
        has_non_hounsfield=not all(stats.can_be_hounsfield for stats in statistics),
    )
