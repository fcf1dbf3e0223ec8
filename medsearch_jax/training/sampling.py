"""Chooses a step's images, and where and how each is cropped. All functions are pure and run on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from medsearch_jax.genome import Size
from medsearch_jax.training.config import Augmentation, BatchConfig

WARP_PROBABILITY = 0.6  # Interpolation blurs, and test images are sharp, so the other patches stay on the pixel grid.
SHUFFLE_ROUND_COUNT = 8

_SHUFFLE_STREAM, _PATCH_STREAM, _DROPOUT_STREAM = range(3)


class TrainSplit(NamedTuple):
    """The training rows of a data set or a fold. The shapes depend on the data set alone, so that folds can be vmapped.

    Attributes:
      rows: `[image_count]` int32. The first `row_count` are the first rows of the training examples, in random order.
      row_count: int32.
      extents: `[image_count, 2]` int32, the first row and the slice count of the example that each row belongs to.
      foreground_points: `[point_count, 3]` int32 as (row, y, x), with equally many on each rare class.
      has_rare_classes: whether `foreground_points` is valid.
      normalization_stats: `[4, channels]`: low, high, mean and std.
      class_weights: `[logit_count]`, for a balanced classification loss.
    """

    rows: Any
    row_count: Any
    extents: Any
    foreground_points: Any
    has_rare_classes: Any
    normalization_stats: Any
    class_weights: Any


class PatchParams(NamedTuple):
    """The random choices of one batch.

    A 3D patch is a stack of 2D ones with the same parameters, so `batch` counts slices here.

    Attributes:
      rows: `[batch]` int32, the images.
      affine: `[batch, 2, 3]`, from a patch's (y, x, 1), measured from its center, to the image's (y, x).
      gain: `[batch]`, of the normalized pixels.
      bias: `[batch]`, added after the gain.
      mixup_weights: `[batch]`, of each example's mixup partner.
    """

    rows: Any
    affine: Any
    gain: Any
    bias: Any
    mixup_weights: Any


def sample_patch_params(
    config: BatchConfig, image_shapes: Array, split: TrainSplit, augmentation: Augmentation, key: Array, step: Array
) -> PatchParams:
    """Samples the batch of a step. It depends only on `key` and `step`, and not on earlier steps.

    Args:
      config: the batch size and the patch shape.
      image_shapes: `[image_count, 2]`, the height and width of every image in the data set.
      split: the training rows.
      augmentation: the strengths.
      key: the training run's key.
      step: the step's index.
    """
    rows = sample_rows(split, config.batch_size, jax.random.fold_in(key, _SHUFFLE_STREAM), step)
    # One call for all uniform numbers, since each call compiles a hash function of its own.
    step_key = jax.random.fold_in(jax.random.fold_in(key, _PATCH_STREAM), step)
    uniform = jax.random.uniform(step_key, (config.batch_size, 17))
    foreground, position, warp, flips, intensity, mixup, depth = jnp.split(uniform, [2, 4, 9, 12, 14, 15], axis=1)

    plane_shape = config.patch_shape[-2:]
    use_foreground = split.has_rare_classes & (foreground[:, 0] < augmentation.foreground_probability)
    points = _choose(split.foreground_points, foreground[:, 1])
    rows = jnp.where(use_foreground, points[:, 0], rows)
    corners = _compute_corners(plane_shape, augmentation, image_shapes[rows], points[:, 1:], use_foreground, position)
    centers = corners + (np.array(plane_shape) - 1) / 2
    matrices = _compute_matrices(config, augmentation, warp, flips)
    log_gain, bias = augmentation.intensity_jitter * (2 * intensity.T - 1)
    affine = jnp.concatenate([matrices, centers[:, :, None]], axis=2)
    params = PatchParams(rows, affine, jnp.exp(log_gain), bias, _choose(augmentation.mixup_quantiles, mixup[:, 0]))
    if len(config.patch_shape) == 2:
        return params
    slice_rows = _compute_slice_rows(config, augmentation, split.extents[rows], rows, use_foreground, depth)
    params = jax.tree.map(lambda values: jnp.repeat(values, config.slice_count, axis=0), params)
    return params._replace(rows=slice_rows.ravel())


def get_dropout_key(key: Array, step: Array, microbatch_index: Array | int) -> Array:
    """The dropout key of one microbatch, from the training run's key."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(key, _DROPOUT_STREAM), step), microbatch_index)


def sample_rows(split: TrainSplit, batch_size: int, key: Array, step: Array) -> Array:
    """The `[batch_size]` rows of a step, from consecutive epochs that each visit every training row once.

    An epoch's order is a swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It permutes a single index in
    constant time, where `jax.random.permutation` would sort all rows at every step.
    """
    row_count = split.row_count.astype(jnp.uint32)
    epochs, indices = jnp.divmod(step.astype(jnp.uint32) * batch_size + np.arange(batch_size, dtype="u4"), row_count)
    round_keys = jax.vmap(lambda epoch: jax.random.bits(jax.random.fold_in(key, epoch), (SHUFFLE_ROUND_COUNT, 2)))

    def swap(indices: Array, round_key: Array) -> tuple[Array, None]:
        offset, multiplier = round_key
        partners = (offset % row_count + row_count - indices) % row_count
        is_swapped = (jnp.maximum(indices, partners) + 1) * multiplier >> 31
        return jnp.where(is_swapped, partners, indices), None

    indices, _ = jax.lax.scan(swap, indices, round_keys(epochs).transpose(1, 2, 0), unroll=True)
    return split.rows[indices]


def _choose(table: Array, uniform: Array) -> Array:
    return table[(uniform * len(table)).astype(jnp.int32)]


def _compute_corners(
    patch_shape: Size, augmentation: Augmentation, shapes: Array, points: Array, use_points: Array, uniform: Array
) -> Array:
    """`[batch, axes]` integer-valued patch corners: near `points` where `use_points` is true, or else anywhere."""
    sides, noise = np.array(patch_shape, np.float32), 2 * uniform - 1
    slack = shapes - sides
    random_corners = slack / 2 + noise * (slack / 2 + sides / 4)  # Overshoots, so that edges are seen enough.
    corners = jnp.where(use_points[:, None], points - sides / 2 + noise * sides / 4, random_corners)
    translated_corners = slack / 2 + noise * augmentation.max_translation * sides
    return jnp.round(jnp.where(slack > 0, jnp.clip(corners, 0, slack), translated_corners))


def _compute_slice_rows(
    config: BatchConfig, augmentation: Augmentation, extents: Array, rows: Array, use_rows: Array, uniform: Array
) -> Array:
    """The `[batch, slice_count]` rows of 3D patches, near `rows` where `use_rows` is true. Edge slices repeat.

    Slices are never interpolated. A segmentation patch takes consecutive ones, and a classifier's covers the whole
    volume, as `stretch_slices` does.
    """
    patch_depth, first_rows, volume_depths = config.slice_count, extents[:, :1], extents[:, 1:]
    depths = volume_depths if config.task.segmentation else jnp.full_like(volume_depths, patch_depth)
    starts = _compute_corners(
        (patch_depth,), augmentation, depths, rows[:, None] - first_rows, use_rows, uniform[:, :1]
    )
    indices = jnp.clip(starts.astype(jnp.int32) + np.arange(patch_depth), 0, depths - 1)
    indices = ((2 * indices + 1) * volume_depths - 1) // (2 * depths)
    return first_rows + jnp.where(uniform[:, 1:] < augmentation.flip_probabilities[0], indices[:, ::-1], indices)


def _compute_matrices(config: BatchConfig, augmentation: Augmentation, warp: Array, flips: Array) -> Array:
    """`[batch, 2, 2]` rotations, zooms and flips, from `[batch, 5]` and `[batch, 3]` uniform numbers."""
    noise = (2 * warp[:, 1:] - 1) * (warp[:, :1] < WARP_PROBABILITY)
    angles = augmentation.max_rotation * noise[:, 0]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotations = jnp.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    scales = jnp.exp(augmentation.max_log_zoom * (2 * noise[:, 1:2] + noise[:, 2:]) / 3)
    is_flipped = flips < augmentation.flip_probabilities
    matrices = rotations * jnp.where(is_flipped[:, :2], -scales, scales)[:, None]
    if config.patch_shape[-2] != config.patch_shape[-1]:
        return matrices
    return jnp.where(is_flipped[:, 2, None, None], matrices[:, :, ::-1], matrices)
