"""Chooses how a data set's intensities are treated, and fits the fixed normalization."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.preprocessing.statistics import MAX_HOUNSFIELD, IntensityStats
from medsearch_jax.errors import UserError

_AIR_HOUNSFIELD = -1024.0
_MAX_RANGE_RATIO = 10
_MAX_OUTLIER_RATIO = 100
_PIXELS_PER_IMAGE = 4096


def choose_intensity(
    schema: DataSchema, statistics: Sequence[IntensityStats], option: str, channel_names: Sequence[str], source: str
) -> DataSchema:
    """Sets `intensity` and `hounsfield_channels`. Values stay as they are unless their scale varies between scans.

    Args:
        option: the value of --intensity.
        channel_names: the source's own names of the channels, where "CT" declares one scale for all scans.
    """
    if option == "per_scan":
        return replace(schema, intensity="per_scan", hounsfield_channels=())
    statistics = [stats for stats in statistics if stats.minimum < stats.maximum] or statistics
    ct_scans = [stats for stats in statistics if stats.units == "hounsfield"]
    declared_channels = tuple(index for index, name in enumerate(channel_names) if name.upper() == "CT")
    is_declared_ct = 0 < len(declared_channels) == len(channel_names)
    if ct_scans and option == "auto" and not is_declared_ct:
        _check_all_hounsfield(statistics, ct_scans[0], source)
    if ct_scans or is_declared_ct or option == "fixed" or not (declared_channels or _has_varying_scale(statistics)):
        is_8_bit = all(stats.dtype == np.uint8 for stats in statistics)
        is_ct = ct_scans or (is_declared_ct and any(stats.can_be_hounsfield for stats in statistics))
        intensity = "hounsfield" if is_ct else "8bit" if is_8_bit else "fixed"
        return replace(schema, intensity=intensity, hounsfield_channels=())
    votes = np.bincount([channel for stats in statistics for channel in stats.hounsfield_channels], minlength=1)
    detected_channels = tuple(np.flatnonzero(votes > len(statistics) / 2).tolist())
    return replace(schema, intensity="per_scan", hounsfield_channels=declared_channels or detected_channels)


def _check_all_hounsfield(statistics: Sequence[IntensityStats], ct_scan: IntensityStats, source: str) -> None:
    for stats in statistics:
        if stats.units != "hounsfield" and (stats.minimum >= 0 or stats.maximum > MAX_HOUNSFIELD):
            raise UserError(
                f"{source} mixes CT in Hounsfield units ({ct_scan.name}) with other intensities ({stats.name}). "
                "Keep one kind; or pass --intensity=per_scan to scale each by itself, or --intensity=fixed if all "
                "are in the same units."
            )


def _has_varying_scale(statistics: Sequence[IntensityStats]) -> bool:
    if any(stats.units == "relative" for stats in statistics):
        return True
    if count_8_bit := sum(stats.dtype == np.uint8 for stats in statistics):
        return count_8_bit < len(statistics)
    ranges = [stats.maximum - stats.minimum for stats in statistics]
    smallest, small, median, large, largest = np.percentile(ranges, (0, 5, 50, 95, 100))
    has_outlier = largest > _MAX_OUTLIER_RATIO * median or median > _MAX_OUTLIER_RATIO * smallest
    return bool(large > _MAX_RANGE_RATIO * small or has_outlier)


def fit_normalization(schema: DataSchema, images: Iterable[np.ndarray]) -> DataSchema:
    """Sets `low`, `high`, `mean` and `std` from training images, each [h, w, C]."""
    rng = np.random.default_rng(0)
    flat_images = (image.reshape(-1, schema.channels) for image in images)
    values = np.concatenate([x[rng.integers(len(x), size=_PIXELS_PER_IMAGE)] for x in flat_images]).astype(np.float64)
    if schema.intensity == "8bit":
        low, high = np.zeros(schema.channels), np.full(schema.channels, 255.0)
    else:
        low, high = np.percentile(values, (0.01, 99.99), axis=0)
        high = np.where(high > low, high, np.maximum(values.max(0), low + 1))
        for channel in range(schema.channels) if schema.intensity == "hounsfield" else schema.hounsfield_channels:
            low[channel] = max(low[channel], _AIR_HOUNSFIELD)  # Anything lower is the scanner's padding.
    values = np.clip(values, low, high)
    mean, std = values.mean(0), values.std(0)
    std = np.where(std > 0, std, 1.0)
    return replace(schema, low=_to_floats(low), high=_to_floats(high), mean=_to_floats(mean), std=_to_floats(std))


def _to_floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.7g}") for value in values)
