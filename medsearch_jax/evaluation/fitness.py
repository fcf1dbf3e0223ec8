"""The validation score that ranks trials.

A score comes as one value for each image, whose mean is the score and whose spread is its sampling
noise. Two trials' values pair up by image, which tells a real difference from noise.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from medsearch_jax.data.masks import IGNORE_INDEX

FULL_WEIGHT_CASE_COUNT = 10
SMOOTH_AUC_TEMPERATURE = 0.25
EPSILON = 1e-7


def count_overlaps(fitness: str, probabilities: Array, masks: Array) -> Array:
    """Reduces predictions to the counts that `score_segmentation` takes. It is pure, and runs on the device.

    Args:
      fitness: with `smooth`, a pixel is divided among the classes by its sharpened probabilities. That is close to
        Dice, but also ranks networks that predict no foreground yet. Otherwise it goes to the likeliest class.
      probabilities: `[batch, *spatial, class_count]`.
      masks: `[batch, *spatial]` class indices, or `IGNORE_INDEX`.

    Returns:
      `[batch, 3, class_count]`: the intersection, the predicted count and the true count. NaN if a probability is.
    """
    batch_size, class_count = len(masks), probabilities.shape[-1]
    probabilities = jnp.moveaxis(probabilities, -1, 1).reshape(batch_size, class_count, -1)
    masks, classes = masks.reshape(batch_size, 1, -1), np.arange(class_count)[:, None]
    weights = probabilities**4 if fitness == "smooth" else probabilities.argmax(1, keepdims=True) == classes
    weights = jnp.where(jnp.isnan(probabilities), jnp.nan, weights / weights.sum(1, keepdims=True))
    predicted, true = jnp.where(masks == IGNORE_INDEX, 0, weights), (masks == classes).astype(jnp.float32)
    return jnp.stack([(predicted * true).sum(-1), predicted.sum(-1), true.sum(-1)], axis=1)


def score_segmentation(fitness: str, counts: np.ndarray) -> np.ndarray:
    """`[image_count]` values from the `[image_count, 3, class_count]` counts of `count_overlaps`.

    Their mean is pixel accuracy, or Dice pooled over the images and averaged over the foreground classes in them.
    Where all masks are empty, the background is scored.
    """
    intersections, predicted_counts, true_counts = counts.swapaxes(0, 1)
    if fitness == "accuracy":
        return _linearize_ratio(intersections.sum(1, keepdims=True), true_counts.sum(1, keepdims=True))
    present_classes = np.flatnonzero(true_counts.sum(0)[1:]) + 1
    classes = present_classes if len(present_classes) else [0]
    return _linearize_ratio(2 * intersections[:, classes], (predicted_counts + true_counts)[:, classes])


def _linearize_ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Each image's linear contribution to the mean over columns of sum(numerators) / sum(denominators)."""
    numerators, denominators = numerators.astype(np.float64) + EPSILON, denominators.astype(np.float64) + EPSILON
    ratio = numerators.sum(0) / denominators.sum(0)
    return (ratio + (numerators - ratio * denominators) / denominators.mean(0)).mean(1)


def score_classification(
    fitness: str, probabilities: np.ndarray, labels: np.ndarray, prevalence: np.ndarray
) -> np.ndarray:
    """Accuracy or AUC from `[image_count, logit_count]` probabilities and labels, as `[image_count]` values.

    `smooth` is an AUC in which a narrowly ordered pair counts only in part, and in which classes with
    under ten cases on a side weigh less. Where no class has both sides, it is the labels' likelihood.
    """
    is_known = labels >= 0
    if fitness == "accuracy":
        exclusive = labels.shape[1] > 1 and np.allclose(probabilities.sum(1), 1)
        if exclusive:
            return (probabilities.argmax(1) == labels.argmax(1)).astype(np.float64)
        return _linearize_ratio(
            ((probabilities >= 0.5) == labels).sum(1, keepdims=True), is_known.sum(1, keepdims=True)
        )
    cases = np.minimum((labels == 1).sum(0), (labels == 0).sum(0))
    if not cases.any():
        likelihood = np.where(labels == 1, probabilities, 1 - probabilities) * is_known
        return _linearize_ratio(likelihood.sum(1, keepdims=True), is_known.sum(1, keepdims=True))
    weights = {"smooth": np.minimum(cases, FULL_WEIGHT_CASE_COUNT), "auc": 1, "auc_weighted": prevalence}[fitness] * (
        cases > 0
    )
    p = np.clip(probabilities.astype(np.float64), 1e-30, 1 - EPSILON)
    logits = np.log(p / (1 - p))
    columns = [_compute_auc_components(logits[:, k], labels[:, k], fitness == "smooth") for k in np.flatnonzero(cases)]
    return np.average(columns, axis=0, weights=weights[cases > 0])


def _compute_auc_components(logits: np.ndarray, labels: np.ndarray, smooth: bool) -> np.ndarray:
    """DeLong's components of one class's AUC."""
    positive, negative = labels == 1, labels == 0
    margins = logits[positive, None] - logits[negative]
    wins = (
        1 + (np.tanh(margins / (SMOOTH_AUC_TEMPERATURE * logits.std() + EPSILON)) if smooth else np.sign(margins))
    ) / 2
    values = np.full(len(labels), wins.mean())
    values[positive] += (wins.mean(1) - wins.mean()) / positive.mean()
    values[negative] += (wins.mean(0) - wins.mean()) / negative.mean()
    return values
