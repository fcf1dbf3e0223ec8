"""The losses. Logits and targets are `[batch, ..., logit_count]`, and negative targets are ignored."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from medsearch_jax.genome import Task

_SATURATED_LOGIT = 1e4


def compute_loss(task: Task, name: str, logits: Array, targets: Array, class_weights: Array) -> Array:
    """The scalar loss.

    Args:
      task: classification always uses cross-entropy.
      name: for segmentation, `dice`, `cross_entropy`, or `mixed` for their sum.
      logits: of any float dtype.
      targets: class fractions.
      class_weights: `[logit_count]`, for classification.
    """
    logits = logits.astype(jnp.float32)
    if not task.segmentation:
        return compute_weighted_cross_entropy(task, logits, targets, class_weights)
    dice_loss = 0.0 if name == "cross_entropy" else compute_dice_loss(task, logits, targets)
    cross_entropy = 0.0 if name == "dice" else compute_cross_entropy(task, logits, targets)
    return jnp.add(dice_loss, cross_entropy)


def compute_cross_entropy(task: Task, logits: Array, targets: Array, scale: Array | float = 1.0) -> Array:
    """The mean cross-entropy, with each sigmoid term multiplied by `scale`. Ignored targets count as zero loss."""
    if task.sigmoid:
        return jnp.where(targets >= 0, scale * optax.sigmoid_binary_cross_entropy(logits, targets), 0).mean()
    return optax.softmax_cross_entropy(logits, jnp.maximum(targets, 0)).mean()


def compute_weighted_cross_entropy(task: Task, logits: Array, targets: Array, class_weights: Array) -> Array:
    """The cross-entropy with a weight on each logit's positive class.

    Weighting alone would multiply the learned odds by the weight. Adding its logarithm to the logits cancels that,
    so the network stays calibrated.
    """
    logits, weighted_targets = logits + jnp.log(class_weights), targets * class_weights
    if not task.sigmoid:
        return compute_cross_entropy(task, logits, weighted_targets)
    scale = jnp.where(targets >= 0, weighted_targets + 1 - targets, 1)
    return compute_cross_entropy(task, logits, weighted_targets / scale, scale)


def compute_dice_loss(task: Task, logits: Array, targets: Array) -> Array:
    """1 - (2 |P T| + 1) / (|P| + |T| + 1), pooled over the batch and averaged over the foreground classes."""
    background_logits = np.where(np.arange(task.outputs) == task.outputs - task.classes, 1, -1) * _SATURATED_LOGIT
    logits = jnp.where(targets >= 0, logits, background_logits.astype(np.float32))
    pooled_axes = tuple(range(logits.ndim - 1))
    return optax.losses.dice_loss(logits, jnp.maximum(targets, 0), smooth=0.5, ignore_background=True, axis=pooled_axes)
