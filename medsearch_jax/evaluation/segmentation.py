"""Scores predicted masks against the true ones, on each input's own grid."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from medsearch_jax import metrics
from medsearch_jax.data import Dataset
from medsearch_jax.data.preprocessing.pixels import resize_nearest
from medsearch_jax.evaluation import thumbnails
from medsearch_jax.evaluation.estimates import Groups, estimate_metrics, mark_per_class
from medsearch_jax.evaluation.orthogonal_views import render_orthogonal_views
from medsearch_jax.evaluation.segmentation_statistics import SegmentationStatistics
from medsearch_jax.metrics.intervals import MetricFn
from medsearch_jax.model.trained import Model

_EXAMPLE_QUANTILES = {"best": 0.0, "upper quartile": 0.25, "median": 0.5, "lower quartile": 0.75}
_OBJECT_COUNT_NAMES = ("objects_found", "objects_missed", "objects_false")
_CUBIC_MM_PER_ML = 1000


class SegmentationScorer:
    """Predicts some rows of a data set once, and scores the predictions.

    The arguments are those of `SegmentationStatistics`. Without `surface_tolerance`, only `render_worst_cases` works.
    """

    def __init__(self, model: Model, dataset: Dataset, rows: np.ndarray, surface_tolerance: float | None) -> None:
        self._dataset, self._rows, self._classes = dataset, rows, model.schema.classes[1:]
        self._surface_tolerance = surface_tolerance
        self._statistics = statistics = SegmentationStatistics(model, dataset, rows, surface_tolerance)
        self._case_outcomes = statistics.cases.sum_by_group(statistics.outcomes)
        self._case_dice = metrics.compute_rates(self._case_outcomes)["dice"]
        self._surface_metrics = dict(
            zip(metrics.SurfaceMetrics._fields, np.moveaxis(statistics.surface_metrics, -1, 0), strict=True)
        )

    def compute_metrics(self) -> dict[str, Any]:
        """Returns the metrics by name, as docs/report.md lists them."""
        statistics, groups = self._statistics, self._statistics.groups
        outcomes, pixel_counts = groups.sum_by_group(statistics.outcomes), groups.sum_by_group(statistics.pixel_counts)
        auc_fns = [metrics.make_histogram_auc_fn(histograms) for histograms in statistics.histograms.swapaxes(0, 1)]

        def compute_pooled_rates(weights: np.ndarray) -> dict[str, np.ndarray]:
            totals = np.tensordot(weights, outcomes, 1)
            accuracy = {"accuracy": metrics.safe_divide(*(weights @ pixel_counts).T)}
            return metrics.compute_macro_averages(totals) | accuracy | mark_per_class(metrics.compute_rates(totals))

        def compute_auc(weights: np.ndarray) -> dict[str, np.ndarray]:
            per_class = np.stack([auc_fn(weights) for auc_fn in auc_fns], -1)
            return {"auc": metrics.compute_class_mean(per_class)} | mark_per_class({"auc": per_class})

        has_volumes = bool((statistics.slice_counts > 1).any())
        case_groups = Groups(groups.indices[[members[0] for members in statistics.case_members]])
        case_metrics = ({"dice_per_volume": self._case_dice} if has_volumes else {}) | self._surface_metrics
        metric_fns = [
            (compute_pooled_rates, groups.count),
            (compute_auc, len(statistics.histograms)),
            _make_mean_fn("dice_per_image", metrics.compute_rates(statistics.outcomes)["dice"], groups),
            *(_make_mean_fn(name, values, case_groups) for name, values in case_metrics.items()),
        ]
        support = (statistics.outcomes[..., 0] + statistics.outcomes[..., 2] > 0).sum(0)
        result = estimate_metrics(metric_fns, dict(zip(self._classes, support, strict=True)))
        for name, counts in zip(self._classes, statistics.object_counts.sum(0), strict=True):
            result["per_class"][name].update(zip(_OBJECT_COUNT_NAMES, counts, strict=True))
        return result | {
            **dict(zip(_OBJECT_COUNT_NAMES, statistics.object_counts.sum((0, 1)), strict=True)),
            "surface_tolerance": self._surface_tolerance,
            "hd95_unit": statistics.distance_unit,
            "hd95_missing": (np.isnan(self._surface_metrics["hd95"]) & ~np.isnan(self._case_dice)).sum(),
            "positive_class": self._classes[0] if len(self._classes) == 1 else None,
            "count": len(self._rows),
            "volumes": statistics.cases.count if has_volumes else None,
            "groups": groups.count,
        }

    def list_cases(self, is_near_duplicate: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yields the rows of cases.csv, one for each case and class, given a flag for each row of the data set."""
        statistics = self._statistics
        for case, members in enumerate(statistics.case_members):
            rows, is_volume = self._rows[members], statistics.slice_counts[members[0]] > 1
            voxel_ml = self._dataset.spacing[rows[0]].prod() / _CUBIC_MM_PER_ML if is_volume else np.nan
            for class_index, (tp, fp, fn, _) in enumerate(self._case_outcomes[case].astype(np.int64)):
                yield {
                    "case": self._get_case_name(case),
                    "class": self._classes[class_index],
                    "near_copy": int(is_near_duplicate[rows].any()),
                    "dice": self._case_dice[case, class_index],
                    **{name: values[case, class_index] for name, values in self._surface_metrics.items()},
                    "distance_unit": statistics.distance_unit,
                    "true_pixels": tp + fn,
                    "predicted_pixels": tp + fp,
                    "true_ml": (tp + fn) * voxel_ml,
                    "predicted_ml": (tp + fp) * voxel_ml,
                    **dict(zip(_OBJECT_COUNT_NAMES, statistics.object_counts[case, class_index], strict=True)),
                }

    def compute_breakdown(self) -> dict[str, Any]:
        """Returns the Dice and HD95 of all `cases`, best first, and `examples` from the best to the lower quartile."""
        dice, hd95 = map(metrics.compute_class_mean, (self._case_dice, self._surface_metrics["hd95"]))
        order = self._rank_cases()
        quantiles = _EXAMPLE_QUANTILES if len(order) > 1 else {}
        ranks = {order[round(quantile * (len(order) - 1))]: name for name, quantile in quantiles.items()}
        return {
            "cases": [{"name": self._get_case_name(case), "dice": dice[case], "hd95": hd95[case]} for case in order],
            "examples": [self._render_example(case) | {"rank": rank} for case, rank in ranks.items()],
        }

    def render_worst_cases(self, count: int) -> list[dict[str, Any]]:
        """Returns `count` thumbnails of the cases with the lowest Dice; of a volume, the slices with most errors."""
        cases = self._rank_cases()[::-1][:count]
        correct_counts, total_counts = self._statistics.pixel_counts.T
        indices: list[int] = []
        for case in cases:
            members = self._statistics.case_members[case]
            order = np.argsort(correct_counts[members] - total_counts[members], kind="stable")
            indices += members[order[: -(-count // len(cases))]].tolist()
        return [self._render_slice(index) for index in indices[:count]]

    def _rank_cases(self) -> list[int]:
        """Returns the cases that have a Dice, best first."""
        dice = metrics.compute_class_mean(self._case_dice)
        return [case for case in np.argsort(-dice, kind="stable").tolist() if not np.isnan(dice[case])]

    def _get_case_name(self, case: int) -> str:
        index = self._statistics.case_members[case][0]
        name = self._dataset.names[self._rows[index]]
        return name.rpartition("#")[0] if self._statistics.slice_counts[index] > 1 else name

    def _find_largest_slice(self, case: int) -> int:
        """Returns the index of the case's slice with the most true or predicted foreground."""
        members = self._statistics.case_members[case]
        return int(members[self._statistics.outcomes[members, :, :3].sum((1, 2)).argmax()])

    def _render_example(self, case: int) -> dict[str, Any]:
        """Returns the case's largest slice, and for a volume also the two `views` across its slices."""
        statistics, schema = self._statistics, self._dataset.schema
        example, members = self._render_slice(self._find_largest_slice(case)), statistics.case_members[case]
        indices = list(filter(statistics.has_prediction, members.tolist()))
        if len(indices) == 1:
            return example
        rows = self._rows[indices].tolist()
        slice_spacing = schema.slice_spacing if schema.resample_slices else None
        depth = len(members) * (slice_spacing or np.nan_to_num(self._dataset.spacing[rows[0], 0], nan=1))
        predictions = [statistics.get_predicted_thumbnail(index) for index in indices]
        return example | {"views": render_orthogonal_views(self._dataset, rows, predictions, depth)}

    def _render_slice(self, index: int) -> dict[str, Any]:
        statistics, dataset, row = self._statistics, self._dataset, self._rows[index]
        predicted = statistics.get_predicted_thumbnail(index)
        case_dice = metrics.compute_class_mean(self._case_dice[statistics.cases.indices[index]])
        return {
            "name": dataset.names[row],
            "dice": metrics.compute_class_mean(metrics.compute_rates(statistics.outcomes[index])["dice"]),
            "volume_dice": case_dice if statistics.slice_counts[index] > 1 else None,
            "image": thumbnails.encode_image(dataset, row),
            "truth": thumbnails.encode_mask(resize_nearest(dataset.native_mask(row), predicted.shape)),
            "prediction": thumbnails.encode_mask(predicted),
        }


def _make_mean_fn(name: str, values: np.ndarray, groups: Groups) -> tuple[MetricFn, int]:
    """Returns a function for the mean over samples of [samples, classes] values, and its number of groups."""
    columns = np.column_stack([metrics.compute_class_mean(values), values])
    sums, counts = groups.sum_by_group(np.nan_to_num(columns)), groups.sum_by_group(~np.isnan(columns))

    def compute_means(weights: np.ndarray) -> dict[str, np.ndarray]:
        means = metrics.safe_divide(weights @ sums, weights @ counts)
        return {name: means[:, 0]} | mark_per_class({name: means[:, 1:]})

    return compute_means, groups.count
