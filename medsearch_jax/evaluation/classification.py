"""Scores a classifier's predictions against the labels."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from medsearch_jax import metrics
from medsearch_jax.data import Dataset, Examples
from medsearch_jax.errors import UserError
from medsearch_jax.evaluation import thumbnails
from medsearch_jax.evaluation.estimates import Groups, estimate_metrics, mark_per_class
from medsearch_jax.model.trained import Model

# Each reported rate's name in `metrics.compute_rates`.
_RATE_NAMES = {
    "precision": "precision",
    "recall": "recall",
    "specificity": "specificity",
    "accuracy": "accuracy",
    "f1": "dice",
}
_MAX_ROC_POINTS = 200


class ClassificationScorer:
    """Predicts some rows of a data set once, or for a 3D model their volumes. Labels of -1 are excluded everywhere."""

    def __init__(self, model: Model, dataset: Dataset, rows: np.ndarray) -> None:
        assert dataset.labels is not None
        self._examples = Examples(dataset, model.genome.spatial_rank)
        rows = np.unique(self._examples.first_rows[rows])
        self._model, self._dataset, self._rows, self._classes = model, dataset, rows, model.schema.classes
        self._truth, self._is_labeled = dataset.labels[rows] == 1, dataset.labels[rows] >= 0
        self._probabilities = np.stack(list(model.probabilities(map(self._examples.get_image, rows))))
        if (invalid_rows := rows[np.isnan(self._probabilities).any(1)]).size:
            raise UserError(
                f"The model's prediction for {dataset.names[invalid_rows[0]]} is NaN, so it cannot be scored. "
                "Train again, in a new --workdir and with a lower --learning_rate."
            )
        decisions = model.decode_probabilities(self._probabilities)
        self._multilabel = model.task.multilabel
        self._predicted = decisions if self._multilabel else decisions[:, None] == np.arange(len(self._classes))
        # A binary classifier's metrics are those of its positive class.
        self._first_class = int(len(self._classes) == 2 and not self._multilabel)

    def _count_outcomes(self) -> np.ndarray:
        """Returns [rows, classes, 4], in the order of `metrics.count_outcomes`."""
        truth, predicted = self._truth, self._predicted
        cells = [truth & predicted, ~truth & predicted, truth & ~predicted, ~truth & ~predicted]
        return np.stack(cells, -1) & self._is_labeled[..., None]

    def _get_labeled_columns(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each class's labels and probabilities, for the rows that have a label for it."""
        columns = zip(self._truth.T, self._probabilities.T.astype(np.float64), self._is_labeled.T, strict=True)
        return [(truth[is_labeled], scores[is_labeled]) for truth, scores, is_labeled in columns]

    def compute_metrics(self) -> dict[str, Any]:
        """Returns the metrics by name, as docs/report.md lists them."""
        groups, columns = Groups(self._dataset.groups[self._rows]), self._get_labeled_columns()
        group_outcomes = groups.sum_by_group(self._count_outcomes())
        group_errors = groups.sum_by_group((self._probabilities - self._truth) ** 2 * self._is_labeled)

        def compute_resampled_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
            outcomes = np.tensordot(weights, group_outcomes, 1)
            auc, average_precision = np.zeros((2, len(weights), len(columns)))
            for index, (truth, scores) in enumerate(columns):
                row_weights = weights[:, groups.indices[self._is_labeled[:, index]]]
                auc[:, index] = metrics.compute_weighted_auc(truth, scores, row_weights)
                average_precision[:, index] = metrics.compute_average_precision(truth, scores, row_weights)
            brier = metrics.safe_divide(weights @ group_errors, outcomes.sum(-1))
            return self._average_classes(outcomes, {"auc": auc, "average_precision": average_precision, "brier": brier})

        support = dict(zip(self._classes, self._truth.sum(0), strict=True))
        result = estimate_metrics([(compute_resampled_metrics, groups.count)], support)
        # Resampling inflates the calibration error, so it gets no interval.
        calibration_errors = np.array([metrics.compute_calibration_error(*column) for column in columns])
        for name, error in zip(self._classes, calibration_errors, strict=True):
            result["per_class"][name]["calibration_error"] = error
        for name, threshold in zip(self._classes[self._first_class :], self._model.thresholds, strict=False):
            result["per_class"][name]["threshold"] = threshold
        return result | {
            "calibration_error": metrics.compute_class_mean(calibration_errors[self._first_class :]),
            "positive_class": self._classes[-1] if len(self._classes) - self._first_class == 1 else None,
            "count": len(self._rows),
            "volumes": len(self._rows) if self._examples.spatial_rank == 3 else None,
            "groups": groups.count,
        }

    def _average_classes(self, outcomes: np.ndarray, per_class: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Adds the rates of [resamples, classes, 4] outcomes to [resamples, classes] metrics, and averages all."""
        first, rates = self._first_class, metrics.compute_rates(outcomes)
        one_versus_rest = np.stack([outcomes, outcomes[..., ::-1]], axis=-2)
        per_class = per_class | {
            "balanced_accuracy": (rates["recall"] + rates["specificity"]) / 2,
            "mcc": metrics.compute_matthews_correlation(one_versus_rest),
        }
        overall = {name: metrics.compute_class_mean(values[:, first:]) for name, values in per_class.items()}
        macro_rates = metrics.compute_macro_averages(outcomes[:, first:])
        overall |= {name: macro_rates[rate] for name, rate in _RATE_NAMES.items()}
        positive_counts = outcomes[..., 0] + outcomes[..., 2]
        prevalence = metrics.safe_divide(positive_counts, outcomes.sum(-1))
        overall["auc_weighted"] = metrics.compute_class_mean(per_class["auc"][:, first:], prevalence[:, first:])
        if not self._multilabel:
            overall["accuracy"] = metrics.safe_divide(outcomes[..., 0].sum(-1), positive_counts.sum(-1))
            overall["balanced_accuracy"] = metrics.compute_class_mean(rates["recall"])
            overall["mcc"] = metrics.compute_matthews_correlation(outcomes)
            overall["brier"] = per_class["brier"][:, first:].sum(-1)
        return overall | mark_per_class(per_class | {name: rates[rate] for name, rate in _RATE_NAMES.items()})

    def list_cases(self, is_near_duplicate: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yields the rows of cases.csv, one for each image and class, given a flag for each row of the data set."""
        for index, row in enumerate(self._rows):
            for class_index in range(self._first_class, len(self._classes)):
                cell = index, class_index
                yield {
                    "case": self._get_name(row),
                    "class": self._classes[class_index],
                    "near_copy": int(is_near_duplicate[row]),
                    "label": int(self._truth[cell]) if self._is_labeled[cell] else None,
                    "predicted": int(self._predicted[cell]),
                    "probability": self._probabilities[cell],
                }

    def compute_breakdown(self) -> dict[str, Any]:
        """Returns ROC and calibration `curves`, and the `confusion` matrix or, if multi-label, the `outcomes`."""
        curves = {}
        columns = list(zip(self._classes, self._get_labeled_columns(), strict=True))
        for name, (truth, scores) in columns[self._first_class :]:
            if roc := metrics.compute_roc_curve(truth, scores):
                points = np.column_stack(roc[1:])
                indices = np.unique(np.searchsorted(points.sum(1), np.linspace(0, 2, _MAX_ROC_POINTS)))
                calibration = np.column_stack(metrics.compute_calibration_curve(truth, scores))
                curves[name] = {"roc": points[indices].round(4), "calibration": calibration.round(4)}
        if self._multilabel:
            return {"curves": curves, "outcomes": self._count_outcomes().sum(0)}
        matrix = metrics.compute_confusion_matrix(self._truth.argmax(1), self._predicted.argmax(1), len(self._classes))
        return {"curves": curves, "confusion": matrix}

    def render_worst_cases(self, count: int) -> list[dict[str, Any]]:
        """Returns thumbnails of the `count` images where the model gives a label the lowest probability."""
        likelihoods = np.where(self._truth, self._probabilities, 1 - self._probabilities)
        likelihoods[~(self._is_labeled if self._multilabel else self._truth)] = np.inf
        minima = likelihoods.min(1)
        indices = [index for index in np.argsort(minima, kind="stable")[:count] if np.isfinite(minima[index])]
        return [self._render_case(index, likelihoods[index].argmin()) for index in indices]

    def _render_case(self, index: int, class_index: int) -> dict[str, Any]:
        row = self._rows[index]
        return {
            "name": self._get_name(row),
            "label": self._classes[class_index],
            "present": self._truth[index, class_index],
            "probability": self._probabilities[index, class_index],
            "predicted": [self._classes[k] for k in np.flatnonzero(self._predicted[index])],
            "image": thumbnails.encode_image(self._dataset, statistics.median_low(self._examples.get_row_range(row))),
        }

    def _get_name(self, row: int) -> str:
        name = self._dataset.names[row]
        return name.rpartition("#")[0] if len(self._examples.get_row_range(row)) > 1 else name
