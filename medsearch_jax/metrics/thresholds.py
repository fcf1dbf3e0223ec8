"""Decision thresholds of binary and multi-label classifiers."""

import numpy as np

from medsearch_jax.metrics.curves import compute_roc_curve

MIN_EXAMPLE_COUNT = 10


def choose_thresholds(labels: np.ndarray, probabilities: np.ndarray, prevalence: np.ndarray) -> tuple[float, ...]:
    """Returns for each class the threshold with the highest recall plus specificity (Youden's J).

    The threshold lies midway between two adjacent scores; among ties, the middle one is taken. With fewer than ten
    positives or ten negatives, or where J is never positive, it is the class's prevalence, at which a calibrated
    probability has its highest J.

    Args:
      labels: [n, classes] validation labels of 1, 0 and -1 (ignore).
      probabilities: [n, classes].
      prevalence: [classes], each class's fraction of the training images.

    >>> labels = np.repeat([[0, 0], [1, 0]], 10, axis=0)
    >>> choose_thresholds(labels, 0.25 + labels / 4, np.array([0.5, 0.02]))
    (0.375, 0.02)
    """
    return tuple(
        _choose_threshold(column[column >= 0] == 1, scores[column >= 0], float(fraction))
        for column, scores, fraction in zip(labels.T, probabilities.T, prevalence, strict=True)
    )


def _choose_threshold(truth: np.ndarray, scores: np.ndarray, prevalence: float) -> float:
    curve = compute_roc_curve(truth, scores)
    if curve is not None and min(truth.sum(), (~truth).sum()) >= MIN_EXAMPLE_COUNT:
        youden_j = (curve.true_positive_rate - curve.false_positive_rate).round(12)
        if youden_j.max() > 0:
            ties = np.flatnonzero(youden_j == youden_j.max())
            best_index = ties[len(ties) // 2]
            upper, lower = curve.thresholds[best_index : best_index + 2]
            midpoint = (upper + lower) / 2
            # Between adjacent float32 values, the midpoint may round to the lower one.
            return float(midpoint if np.float32(midpoint) > lower else upper)
    # A threshold of zero would make every image positive for a class that is absent from training.
    return prevalence if prevalence > 0 else 0.5
