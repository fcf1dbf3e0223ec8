"""Point estimates with bootstrap intervals, in the layout of result.json."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from medsearch_jax.metrics import compute_bootstrap_intervals
from medsearch_jax.metrics.intervals import MetricFn

_PER_CLASS_PREFIX = "per_class/"


class Groups:
    """Samples that are resampled together, such as one patient's images.

    Attributes:
      indices: [samples], each sample's group, from 0.
      count: the number of groups.
    """

    def __init__(self, ids: np.ndarray) -> None:
        unique_ids, self.indices = np.unique(ids, return_inverse=True)
        self.count = len(unique_ids)

    def sum_by_group(self, values: np.ndarray) -> np.ndarray:
        """Returns the [groups, ...] sums of [samples, ...] values."""
        sums = np.zeros((self.count, *values.shape[1:]))
        np.add.at(sums, self.indices, values)
        return sums


def mark_per_class(values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames a `MetricFn`'s [resamples, classes] values so that `estimate_metrics` puts them under `per_class`."""
    return {_PER_CLASS_PREFIX + name: value for name, value in values.items()}


def estimate_metrics(metric_fns: Iterable[tuple[MetricFn, int]], support: Mapping[str, int]) -> dict[str, Any]:
    """Evaluates metrics on the data and on its bootstrap resamples.

    Args:
      metric_fns: each function, with the number of groups that it takes weights for.
      support: the number of images that contain each class, by class name.

    Returns:
      Each metric by name, with `intervals` and `per_class`.
    """
    overall: dict[str, Any] = {"intervals": {}}
    per_class: dict[str, dict[str, Any]] = {name: {"support": n, "intervals": {}} for name, n in support.items()}
    for metric_fn, group_count in metric_fns:
        intervals = compute_bootstrap_intervals(metric_fn, group_count) or {}
        for key, (value,) in metric_fn(np.ones((1, group_count))).items():
            name, interval = key.removeprefix(_PER_CLASS_PREFIX), intervals.get(key)
            if name == key:
                _set_estimate(overall, name, value, interval)
                continue
            for index, class_metrics in enumerate(per_class.values()):
                _set_estimate(class_metrics, name, value[index], None if interval is None else interval[index])
    overall["intervals"] = overall.pop("intervals")  # After the metrics, for readers of the JSON.
    return overall | {"per_class": per_class}


def _set_estimate(metrics: dict[str, Any], name: str, value: Any, interval: np.ndarray | None) -> None:
    metrics[name] = value
    metrics["intervals"][name] = None if interval is None or np.isnan(interval).any() else interval


def to_json_value(value: Any) -> Any:
    """Converts a nested value to JSON's types, with None for every number that is not finite.

    >>> to_json_value({"dice": np.array([0.5, np.nan])})
    {'dice': [0.5, None]}
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value
