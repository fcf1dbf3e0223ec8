"""Evaluation metrics in NumPy. An undefined value is NaN within an array, and None as a scalar."""

from medsearch_jax.metrics.components import ComponentCounter
from medsearch_jax.metrics.counts import (
    compute_class_mean,
    compute_confusion_matrix,
    compute_macro_averages,
    compute_matthews_correlation,
    compute_rates,
    count_outcomes,
    safe_divide,
)
from medsearch_jax.metrics.curves import compute_calibration_curve, compute_calibration_error, compute_roc_curve
from medsearch_jax.metrics.distance import SurfaceCollector, SurfaceMetrics, compute_surface_metrics
from medsearch_jax.metrics.intervals import MIN_GROUP_COUNT, RESAMPLE_COUNT, compute_bootstrap_intervals
from medsearch_jax.metrics.ranking import (
    HISTOGRAM_BIN_COUNT,
    auc,
    compute_average_precision,
    compute_logit_histogram,
    compute_weighted_auc,
    make_histogram_auc_fn,
)
from medsearch_jax.metrics.thresholds import choose_thresholds

__all__ = [
    "HISTOGRAM_BIN_COUNT",
    "MIN_GROUP_COUNT",
    "RESAMPLE_COUNT",
    "ComponentCounter",
    "SurfaceCollector",
    "SurfaceMetrics",
    "auc",
    "choose_thresholds",
    "compute_average_precision",
    "compute_bootstrap_intervals",
    "compute_calibration_curve",
    "compute_calibration_error",
    "compute_class_mean",
    "compute_confusion_matrix",
    "compute_logit_histogram",
    "compute_macro_averages",
    "compute_matthews_correlation",
    "compute_rates",
    "compute_roc_curve",
    "compute_surface_metrics",
    "compute_weighted_auc",
    "count_outcomes",
    "make_histogram_auc_fn",
    "safe_divide",
]
