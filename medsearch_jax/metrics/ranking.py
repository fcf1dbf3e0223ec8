"""Ranking metrics, vectorized over the bootstrap's sample weights."""

from collections.abc import Callable

import numpy as np

from medsearch_jax.metrics.counts import safe_divide

HISTOGRAM_BIN_COUNT = 4096
_MAX_LOGIT = 20.0


def auc(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns the exact ROC AUC of [n] boolean labels and [n] scores, or None without a positive and a negative.

    >>> auc(np.array([False, False, True, True]), np.array([0.1, 0.4, 0.4, 0.8]))
    0.875
    """
    area = float(compute_weighted_auc(truth, scores, np.ones(len(truth))))
    return None if np.isnan(area) else area


def compute_weighted_auc(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the ROC AUC for each row of [..., n] sample weights; NaN where positives or negatives have no weight."""
    positives, negatives = _sort_by_label(truth, scores)
    cumulative_negatives = _accumulate(weights[..., negatives])
    below, at_or_below = (
        cumulative_negatives[..., np.searchsorted(scores[negatives], scores[positives], side)]
        for side in ("left", "right")
    )
    positive_weights = weights[..., positives]
    pair_weight = positive_weights.sum(-1) * cumulative_negatives[..., -1]
    return safe_divide((positive_weights * (below + at_or_below)).sum(-1), 2 * pair_weight)


def compute_average_precision(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the average precision for each row of [..., n] sample weights; NaN where positives have no weight."""
    positives, negatives = _sort_by_label(truth, -scores)
    tp, fp = (
        _accumulate(weights[..., indices])[..., np.searchsorted(-scores[indices], -scores[positives], "right")]
        for indices in (positives, negatives)
    )
    positive_weights = weights[..., positives]
    return safe_divide((positive_weights * np.nan_to_num(safe_divide(tp, tp + fp))).sum(-1), positive_weights.sum(-1))


def _sort_by_label(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the positives and of the negatives, each by increasing score."""
    order = np.argsort(scores)
    is_positive = np.asarray(truth, bool)[order]
    return order[is_positive], order[~is_positive]


def _accumulate(weights: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(weights, axis=-1, include_initial=True)


def compute_logit_histogram(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Returns [2, HISTOGRAM_BIN_COUNT] counts of negatives and positives, in bins of equal logit width.

    Histograms are additive, so they give the AUC of any number of pixels in constant memory. Logit bins
    separate the many pixels whose probability is close to 0 or 1.
    """
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities / np.maximum(1 - probabilities, 0))
    shifted_logits = np.nan_to_num(logits, copy=False).clip(-_MAX_LOGIT, _MAX_LOGIT) + _MAX_LOGIT
    bin_indices = (shifted_logits * ((HISTOGRAM_BIN_COUNT - 1) / (2 * _MAX_LOGIT))).astype(np.intp)
    flat_indices = (bin_indices + HISTOGRAM_BIN_COUNT * truth).ravel()
    return np.bincount(flat_indices, minlength=2 * HISTOGRAM_BIN_COUNT).reshape(2, -1)


def make_histogram_auc_fn(histograms: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From [groups, 2, bins] histograms, returns a function from [..., groups] weights to the pooled AUC.

    Concordant pairs are counted once for each pair of groups, so a call's cost is independent of the number of
    bins. The AUC is NaN where positives or negatives have no weight.
    """
    negatives, positives = np.asarray(histograms, np.float64).swapaxes(0, 1)
    concordant_pairs = positives @ (negatives.cumsum(-1) - negatives / 2).T
    totals = histograms.sum(-1)
    return lambda weights: safe_divide((weights @ concordant_pairs * weights).sum(-1), (weights @ totals).prod(-1))
