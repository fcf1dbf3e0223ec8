"""Metrics derived from the confusion matrix."""

import numpy as np
from numpy.typing import ArrayLike


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Returns numerator / denominator, and NaN where the denominator is zero."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) > 0, denominator, np.nan)


def compute_confusion_matrix(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Returns [classes, classes] counts of each true class (row) and predicted class (column).

    Elements whose true class is `class_count` or above, as an ignore index is, are not counted.

    >>> compute_confusion_matrix(np.array([0, 1, 1, 255]), np.array([0, 0, 1, 1]), 2).tolist()
    [[1, 0], [1, 1]]
    """
    cell_indices = truth.astype(np.intp).ravel() * class_count + predicted.ravel()
    return np.bincount(cell_indices, minlength=class_count**2)[: class_count**2].reshape(class_count, class_count)


def count_outcomes(confusion_matrix: np.ndarray) -> np.ndarray:
    """Returns [classes, 4]: each class's true positives, false positives, false negatives and true negatives."""
    tp = np.diagonal(confusion_matrix)
    fp, fn = confusion_matrix.sum(0) - tp, confusion_matrix.sum(1) - tp
    return np.stack([tp, fp, fn, confusion_matrix.sum() - tp - fp - fn], axis=-1)


def compute_rates(outcomes: np.ndarray) -> dict[str, np.ndarray]:
    """Returns Dice, IoU, precision, recall, specificity and accuracy, each [...], of [..., 4] outcome counts.

    A rate whose denominator is zero is NaN, with one exception: a class that is present and never
    predicted has precision 0, so that omitting a class cannot raise a macro average.

    >>> float(compute_rates(np.array([3, 1, 1, 5]))["dice"])
    0.75
    """
    tp, fp, fn, tn = np.moveaxis(outcomes, -1, 0)
    return {
        "dice": safe_divide(2 * tp, 2 * tp + fp + fn),
        "iou": safe_divide(tp, tp + fp + fn),
        "precision": safe_divide(tp, np.where(tp + fp > 0, tp + fp, fn)),
        "recall": safe_divide(tp, tp + fn),
        "specificity": safe_divide(tn, tn + fp),
        "accuracy": safe_divide(tp + tn, tp + fp + fn + tn),
    }


def compute_macro_averages(outcomes: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each rate's mean over the classes of [..., classes, 4] outcome counts.

    Precision is averaged over the same classes as recall, those present in the truth, unless none is.
    """
    rates = compute_rates(outcomes)
    is_present = ~np.isnan(rates["recall"])
    precision_weights = is_present | ~is_present.any(-1, keepdims=True)
    return {
        name: compute_class_mean(values, precision_weights if name == "precision" else 1.0)
        for name, values in rates.items()
    }


def compute_matthews_correlation(outcomes: np.ndarray) -> np.ndarray:
    """Returns the Matthews correlation, [...], of the [..., classes, 4] outcome counts of exclusive classes.

    It is NaN where the truth or the prediction has only one class.
    """
    tp, fp, fn, _ = np.moveaxis(np.asarray(outcomes, np.float64), -1, 0)
    true_counts, predicted_counts = tp + fn, tp + fp
    total = true_counts.sum(-1)
    covariance = tp.sum(-1) * total - (true_counts * predicted_counts).sum(-1)
    true_variance, predicted_variance = (total**2 - (counts**2).sum(-1) for counts in (true_counts, predicted_counts))
    return safe_divide(covariance, np.sqrt(true_variance * predicted_variance))


def compute_class_mean(values: np.ndarray, weights: ArrayLike = 1.0) -> np.ndarray:
    """Returns the weighted mean over the last axis of the values that are not NaN, or NaN if all are.

    >>> float(compute_class_mean(np.array([0.5, np.nan, 1.0]), [3, 9, 1]))
    0.625
    """
    masked_weights = np.where(np.isnan(values), 0.0, weights)
    return safe_divide((np.nan_to_num(values) * masked_weights).sum(-1), masked_weights.sum(-1))
