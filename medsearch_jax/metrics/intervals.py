"""95% confidence intervals from a bootstrap over groups."""

from collections.abc import Callable, Mapping

import numpy as np

MIN_GROUP_COUNT = 10
RESAMPLE_COUNT = 1000
_CHUNK_SIZE = 50

# Maps [resamples, groups] weights, how often each group was sampled, to [resamples, ...] values by metric name.
MetricFn = Callable[[np.ndarray], Mapping[str, np.ndarray]]


def compute_bootstrap_intervals(metric_fn: MetricFn, group_count: int, seed: int = 0) -> dict[str, np.ndarray] | None:
    """Returns each metric's percentile interval as [..., 2], or None with fewer than `MIN_GROUP_COUNT` groups.

    Resamples in which a metric is undefined are omitted, and if all are, its interval is NaN.

    >>> values = np.arange(20.0)
    >>> low, high = compute_bootstrap_intervals(lambda weights: {"mean": weights @ values / 20}, 20)["mean"]
    >>> bool(6 < low < 9.5 < high < 13)
    True
    """
    if group_count < MIN_GROUP_COUNT:
        return None
    rng = np.random.default_rng(seed)
    chunks = []
    for _ in range(RESAMPLE_COUNT // _CHUNK_SIZE):
        resamples = rng.integers(group_count, size=(_CHUNK_SIZE, group_count))
        weights = [np.bincount(resample, minlength=group_count) for resample in resamples]
        chunks.append(metric_fn(np.array(weights, np.float64)))
    return {name: _compute_percentiles(np.concatenate([chunk[name] for chunk in chunks])) for name in chunks[0]}


def _compute_percentiles(values: np.ndarray) -> np.ndarray:
    is_undefined = np.isnan(values).all(0)
    bounds = np.nanpercentile(np.where(is_undefined, 0, values), [2.5, 97.5], axis=0)
    return np.moveaxis(np.where(is_undefined, np.nan, bounds), 0, -1)
