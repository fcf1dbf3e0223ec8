"""One pass over predicted masks, reduced to the statistics that all segmentation metrics need."""

import itertools
import zlib
from collections.abc import Iterable

import numpy as np

from medsearch_jax import metrics
from medsearch_jax.data import Dataset
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.data.preprocessing.pixels import resize_nearest
from medsearch_jax.evaluation import thumbnails
from medsearch_jax.evaluation.estimates import Groups
from medsearch_jax.model.trained import Model, SlicePrediction

# Pixel AUC is resampled from a histogram for each class and group. Above this many, groups share histograms.
_MAX_HISTOGRAM_COUNT = 256
_MIN_POOL_COUNT = 32


class SegmentationStatistics:
    """Predicts rows on their input's own grid, and keeps counts and thumbnails but no full-size mask.

    A case is an image, or those slices of one volume that are among the rows. Class axes omit the background.
    Pixels whose truth is `IGNORE_INDEX` are in no count, and are outside the image for surfaces and objects.

    Args:
      model: a segmentation model.
      dataset: the data.
      rows: [rows] sorted indices into `dataset`.
      surface_tolerance: for surface Dice, in `distance_unit`. With None, only `outcomes`, `pixel_counts` and the
        thumbnails are computed.

    Attributes:
      groups: the rows by independent group.
      cases: the rows by case.
      case_members: for each case, its indices into `rows`.
      slice_counts: [rows], the number of slices in the row's whole volume; 1 for an image.
      distance_unit: "mm" if every row's spacing is known, and otherwise "px".
      outcomes: [rows, classes, 4], as `metrics.count_outcomes` orders them.
      pixel_counts: [rows, 2], the correct pixels and all annotated pixels.
      histograms: [pools of groups, classes, 2, bins] of the probabilities.
      surface_metrics: [cases, classes, 3], in the order of `metrics.SurfaceMetrics`.
      object_counts: [cases, classes, 3], the true objects found and missed, and the false predicted objects.
    """

    def __init__(self, model: Model, dataset: Dataset, rows: np.ndarray, surface_tolerance: float | None) -> None:
        self._dataset, self._rows, self._surface_tolerance = dataset, rows, surface_tolerance
        self._class_count = len(model.schema.classes)
        self.groups, self.cases = Groups(dataset.groups[rows]), Groups(dataset.scans[rows])
        self.case_members = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(self.cases.indices)) + 1)
        self.slice_counts = np.bincount(dataset.scans)[dataset.scans[rows]]
        spacing = dataset.spacing[rows].copy()
        spacing[self.slice_counts == 1, 0] = 1
        self.distance_unit = "mm" if (spacing > 0).all() else "px"
        self._spacing = spacing if self.distance_unit == "mm" else np.ones_like(spacing)

        foreground_count, is_detailed = self._class_count - 1, surface_tolerance is not None
        pool_count = min(self.groups.count, max(_MIN_POOL_COUNT, _MAX_HISTOGRAM_COUNT // foreground_count))
        self.histograms = np.zeros((pool_count * is_detailed, foreground_count, 2, metrics.HISTOGRAM_BIN_COUNT))
        self.outcomes = np.zeros((len(rows), foreground_count, 4))
        self.pixel_counts = np.zeros((len(rows), 2))
        self.surface_metrics = np.full((self.cases.count, foreground_count, 3), np.nan)
        self.object_counts = np.zeros((self.cases.count, foreground_count, 3), np.int64)
        self._compressed_thumbnails: dict[int, bytes] = {}

        predictions = model.predict_rows(dataset, rows, self._add_probabilities if is_detailed else None)
        for case, slices in itertools.groupby(predictions, lambda item: self.cases.indices[self._get_index(item.row)]):
            if is_detailed:
                self._add_case(case, slices)
            else:
                for prediction in slices:
                    self._add_counts(prediction)

    def has_prediction(self, index: int) -> bool:
        """Whether `rows[index]` was scored. A resampled slice between two slices of the input is not."""
        return index in self._compressed_thumbnails

    def get_predicted_thumbnail(self, index: int) -> np.ndarray:
        """Returns the predicted class indices of `rows[index]`, at its thumbnail's size."""
        size = thumbnails.get_thumbnail_size(self._dataset, self._rows[index])
        if not self.has_prediction(index):
            return np.zeros(size, np.uint8)
        return np.frombuffer(zlib.decompress(self._compressed_thumbnails[index]), np.uint8).reshape(size)

    def _get_index(self, row: int) -> int:
        return int(np.searchsorted(self._rows, row))

    def _add_probabilities(self, row: int, class_index: int, truth: np.ndarray, probabilities: np.ndarray) -> None:
        if class_index:
            pool = self.groups.indices[self._get_index(row)] % len(self.histograms)
            if not (is_annotated := truth != IGNORE_INDEX).all():
                truth, probabilities = truth[is_annotated], probabilities[is_annotated]
            self.histograms[pool, class_index - 1] += metrics.compute_logit_histogram(
                truth == class_index, probabilities
            )

    def _add_counts(self, prediction: SlicePrediction) -> None:
        index = self._get_index(prediction.row)
        matrix = metrics.compute_confusion_matrix(prediction.truth, prediction.predicted, self._class_count)
        self.outcomes[index] += metrics.count_outcomes(matrix)[1:]
        self.pixel_counts[index] += matrix.trace(), matrix.sum()
        thumbnail = resize_nearest(prediction.predicted, thumbnails.get_thumbnail_size(self._dataset, prediction.row))
        self._compressed_thumbnails[index] = zlib.compress(thumbnail.tobytes(), 1)

    def _add_case(self, case: int, predictions: Iterable[SlicePrediction]) -> None:
        assert self._surface_tolerance is not None
        members = self.case_members[case]
        is_complete_volume = bool(1 < len(members) == self.slice_counts[members[0]])
        true_surface, predicted_surface = (metrics.SurfaceCollector(is_complete_volume) for _ in range(2))
        true_objects, predicted_objects = metrics.ComponentCounter(), metrics.ComponentCounter()
        for prediction in predictions:
            self._add_counts(prediction)
            is_annotated = prediction.truth != IGNORE_INDEX
            truth, predicted = prediction.truth * is_annotated, prediction.predicted * is_annotated
            true_surface.add_slice(truth, prediction.slice_index)
            predicted_surface.add_slice(predicted, prediction.slice_index)
            true_objects.add_slice(truth, predicted, prediction.slice_index)
            predicted_objects.add_slice(predicted, truth, prediction.slice_index)
        for class_index in range(1, self._class_count):
            self.surface_metrics[case, class_index - 1] = metrics.compute_surface_metrics(
                true_surface.get_points(class_index),
                predicted_surface.get_points(class_index),
                self._spacing[members[0]],
                self._surface_tolerance,
            )
        self.object_counts[case, :, :2] = true_objects.count_components(self._class_count)[1:]
        self.object_counts[case, :, 2] = predicted_objects.count_components(self._class_count)[1:, 1]
