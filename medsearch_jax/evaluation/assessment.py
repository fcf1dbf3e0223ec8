"""The metrics, cases and thumbnails of a model on a data set, as JSON values."""

import math
from typing import Any

import numpy as np

from medsearch_jax.data import Dataset, Examples
from medsearch_jax.errors import UserError
from medsearch_jax.evaluation.classification import ClassificationScorer
from medsearch_jax.evaluation.estimates import to_json_value
from medsearch_jax.evaluation.latency import measure_latency
from medsearch_jax.evaluation.segmentation import SegmentationScorer
from medsearch_jax.model.trained import Model

DEFAULT_SURFACE_TOLERANCE = 2.0
WORST_CASE_COUNT = 6
# The worst training cases come from a random sample within these limits.
MAX_SAMPLE_PIXELS = 2**25
MAX_SAMPLE_FLOPS = 2e11
MAX_SAMPLE_MASKS = 1024
MIN_SAMPLE_ROWS = 16

type Scorer = SegmentationScorer | ClassificationScorer


def make_scorer(
    model: Model, dataset: Dataset, rows: np.ndarray, surface_tolerance: float | None = DEFAULT_SURFACE_TOLERANCE
) -> Scorer:
    """Predicts the `rows` of `dataset`, and returns the scorer for the model's task."""
    rows = np.sort(np.asarray(rows, np.intp))
    if not len(rows):
        raise UserError(f"{dataset.source} has no images to score. Give it some.")
    if model.task.segmentation:
        return SegmentationScorer(model, dataset, rows, surface_tolerance)
    return ClassificationScorer(model, dataset, rows)


def compute_metrics(
    model: Model, dataset: Dataset, rows: np.ndarray, surface_tolerance: float = DEFAULT_SURFACE_TOLERANCE
) -> dict[str, Any]:
    """Scores a model.

    Args:
      model: the model.
      dataset: data with the model's preprocessing.
      rows: [n] indices into `dataset`.
      surface_tolerance: for surface Dice, in mm, or in pixels where the spacing is unknown.

    Returns:
      The metrics of docs/report.md, with 95% intervals and by class. An undefined value is None.
    """
    return to_json_value(make_scorer(model, dataset, rows, surface_tolerance).compute_metrics())


def resolve_blank_slices(dataset: Dataset, is_duplicate: np.ndarray) -> np.ndarray:
    """Returns the [rows] flags with a volume's blank slices set only if all its other slices are duplicates.

    Blank slices are identical in unrelated volumes, so they are no evidence of a leak.
    """
    scans, is_blank = dataset.scans, dataset.decoded.index["blank"]
    is_duplicate_scan = np.bincount(scans, ~is_blank & ~is_duplicate) == 0
    return np.where(is_blank & (np.bincount(scans, ~is_blank) > 0)[scans], is_duplicate_scan[scans], is_duplicate)


def resolve_duplicates(model: Model, dataset: Dataset, is_duplicate: np.ndarray) -> np.ndarray:
    """Applies `resolve_blank_slices`. For a 3D classifier, a volume is flagged whole if over half of its slices are."""
    is_duplicate, scans = resolve_blank_slices(dataset, is_duplicate), dataset.scans
    if model.task.segmentation or model.genome.spatial_rank == 2:
        return is_duplicate
    return (2 * np.bincount(scans, is_duplicate) > np.bincount(scans))[scans]


def compute_metrics_without_duplicates(
    model: Model, dataset: Dataset, rows: np.ndarray, is_duplicate: np.ndarray, full_metrics: dict[str, Any]
) -> dict[str, Any] | None:
    """Returns the metrics on those `rows` that are not flagged in the data set's `is_duplicate`, or None if all are.

    `full_metrics` are the metrics on all of `rows`, and are returned if none is flagged.
    """
    unique_rows = rows[~is_duplicate[rows]]
    if len(unique_rows) == len(rows):
        return full_metrics
    surface_tolerance = full_metrics.get("surface_tolerance", DEFAULT_SURFACE_TOLERANCE)
    return compute_metrics(model, dataset, unique_rows, surface_tolerance) if len(unique_rows) else None


def evaluate_model(model: Model, dataset: Dataset, *, test: bool) -> dict[str, Any]:
    """Predicts the validation rows, a sample of the training rows and, if `test`, the test rows.

    Returns:
      `val`, `test` and `test_without_near_copies`, as `compute_metrics` gives them or None; `cases`, the rows of
      cases.csv; `breakdown`, the curves or cases of the test rows, or without those of the validation rows; the
      `worst` cases of each split; and `latency`.
    """
    train_rows = dataset.indices("train")
    split_rows = {split: dataset.indices(split) for split in (("val", "test") if test else ("val",))}
    scorers = {split: make_scorer(model, dataset, rows) for split, rows in split_rows.items() if len(rows)}
    metrics = {split: to_json_value(scorer.compute_metrics()) for split, scorer in scorers.items()}
    is_duplicate = resolve_duplicates(model, dataset, dataset.sample_groups.find_duplicates_of(train_rows))
    if "test" in metrics:
        metrics["test_without_near_copies"] = compute_metrics_without_duplicates(
            model, dataset, split_rows["test"], is_duplicate, metrics["test"]
        )
    examples = Examples(dataset, model.genome.spatial_rank)
    sample_rows = _sample_train_rows(model, examples)
    worst_scorers = scorers | {"train": make_scorer(model, dataset, sample_rows, surface_tolerance=None)}
    worst = {split: scorer.render_worst_cases(WORST_CASE_COUNT) for split, scorer in worst_scorers.items()}
    typical_row = sample_rows[np.abs(examples.shapes[sample_rows] - model.size).sum(1).argmin()]
    main_split = "test" if "test" in scorers else "val"
    details = {split: metrics.get(split) for split in ("val", "test", "test_without_near_copies")} | {
        "cases": [case | {"split": split} for split in scorers for case in scorers[split].list_cases(is_duplicate)],
        "breakdown": {"split": main_split} | scorers[main_split].compute_breakdown() if scorers else None,
        "worst": worst | {"searched": len(sample_rows), "training_images": len(train_rows)},
        "latency": measure_latency(model, examples.get_image(typical_row)),
    }
    return to_json_value(details)


def _sample_train_rows(model: Model, examples: Examples) -> np.ndarray:
    """Returns all rows of a random sample of the training examples."""
    first_rows = np.random.default_rng(0).permutation(examples.get_rows("train"))
    max_pixels = min(MAX_SAMPLE_PIXELS, MAX_SAMPLE_FLOPS / model.flops * math.prod(model.size))
    if model.task.segmentation:
        max_pixels = min(max_pixels, MAX_SAMPLE_MASKS * math.prod(model.size[-2:]))
    count = np.searchsorted(examples.shapes[first_rows].prod(1, dtype=np.int64).cumsum(), max_pixels, "right")
    min_count = math.ceil(MIN_SAMPLE_ROWS / math.prod(model.size[:-2]))
    return np.concatenate([examples.get_row_range(row) for row in first_rows[: max(min_count, int(count))]])
