"""ROC and calibration curves."""

from typing import NamedTuple

import numpy as np

from medsearch_jax.metrics.counts import safe_divide


class RocCurve(NamedTuple):
    """The rates when every score of at least `thresholds[i]` is positive. Thresholds decrease from infinity."""

    thresholds: np.ndarray
    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray


class CalibrationCurve(NamedTuple):
    """For each non-empty probability bin: its mean probability, its fraction of positives and its size."""

    mean_probability: np.ndarray
    positive_fraction: np.ndarray
    sample_count: np.ndarray


def compute_roc_curve(truth: np.ndarray, scores: np.ndarray) -> RocCurve | None:
    """Returns the curve of [n] boolean labels and [n] scores, or None without both a positive and a negative."""
    if truth.all() or not truth.any():
        return None
    unique_scores, ranks = np.unique(scores, return_inverse=True)
    histograms = (np.bincount(ranks[truth == label], minlength=len(unique_scores) + 1) for label in (False, True))
    rates = (histogram[::-1].cumsum() / histogram.sum() for histogram in histograms)
    return RocCurve(np.concatenate([[np.inf], unique_scores[::-1]], dtype=np.float64), *rates)


def compute_calibration_curve(truth: np.ndarray, probabilities: np.ndarray, bin_count: int = 10) -> CalibrationCurve:
    """Returns the reliability curve of [n] boolean labels and [n] probabilities, in bins of equal width."""
    bin_indices = np.searchsorted(np.linspace(0, 1, bin_count + 1)[1:-1], probabilities)
    sample_counts = np.bincount(bin_indices)
    is_used = sample_counts > 0
    mean_probability, positive_fraction = (
        np.bincount(bin_indices, values)[is_used] / sample_counts[is_used] for values in (probabilities, truth)
    )
    return CalibrationCurve(mean_probability, positive_fraction, sample_counts[is_used])


def compute_calibration_error(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Returns the expected calibration error over the bins of `compute_calibration_curve`, or NaN without samples."""
    curve = compute_calibration_curve(truth, probabilities)
    return float(safe_divide(np.abs(curve.mean_probability - curve.positive_fraction) @ curve.sample_count, len(truth)))
