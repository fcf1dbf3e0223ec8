"""Extracts augmented patches from flat pixel buffers, on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.genome import Size, Task
from medsearch_jax.model.trained import normalize_pixels

_IGNORED_TARGET = np.float32(-1e9)  # Stays negative, and so ignored, through interpolation with annotated pixels.


class ImageLayout(NamedTuple):
    """Where a batch's images lie in a flat buffer: pixel (y, x) is at `offset + y * row_stride + x`.

    Attributes:
      offsets: `[batch]` int32.
      row_strides: `[batch]` int32.
      shapes: `[batch, 2]` int32, each image's height and width.
    """

    offsets: Any
    row_strides: Any
    shapes: Any


def extract_images(pixels: Array, stats: Array, layout: ImageLayout, affine: Array, patch_shape: Size) -> Array:
    """Normalized `[batch, *patch_shape, channels]` patches of `[pixel_count, channels]` raw pixels.

    `stats` is `[4, channels]`, and `affine` is `[batch, 2, 3]`, as in `PatchParams`.
    """
    return _interpolate(pixels, lambda raw: normalize_pixels(raw, stats), layout, affine, patch_shape)


def extract_targets(masks: Array, task: Task, layout: ImageLayout, affine: Array, patch_shape: Size) -> Array:
    """`[batch, *patch_shape, logit_count]` class fractions of `[pixel_count]` class indices.

    They are negative where an unannotated pixel contributes.
    """
    classes = np.arange(task.classes - task.outputs, task.classes, dtype=np.uint8)

    def encode_one_hot(indices: Array) -> Array:
        return jnp.where(indices[..., None] == IGNORE_INDEX, _IGNORED_TARGET, indices[..., None] == classes)

    return _interpolate(masks, encode_one_hot, layout, affine, patch_shape)


def apply_mixup(images: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """Mixes example i with example -1 - i (Zhang et al., 2018). A label stays as it is if either is unknown.

    Args:
      images: `[batch, *spatial, channels]`.
      labels: `[batch, logit_count]`, negative where unknown.
      weights: `[batch]`, of the partners.
    """
    mixed_images, mixed_labels = (
        x + weights.reshape(-1, *[1] * (x.ndim - 1)) * (x[::-1] - x) for x in (images, labels)
    )
    return mixed_images, jnp.where((labels >= 0) & (labels[::-1] >= 0), mixed_labels, labels)


def _interpolate(
    buffer: Array, decode: Callable[[Array], Array], layout: ImageLayout, affine: Array, patch_shape: Size
) -> Array:
    """Bilinear interpolation of decoded values, which repeats each image's edge."""
    offsets, row_strides, heights, widths = (
        values[:, None, None] for values in (layout.offsets, layout.row_strides, *layout.shapes.T)
    )
    v, u = (jnp.arange(side, dtype=jnp.float32) - (side - 1) / 2 for side in patch_shape)
    matrix = affine[..., None, None]
    y = jnp.clip(matrix[:, 0, 0] * v[:, None] + matrix[:, 0, 1] * u + matrix[:, 0, 2], 0, heights - 1)
    x = jnp.clip(matrix[:, 1, 0] * v[:, None] + matrix[:, 1, 1] * u + matrix[:, 1, 2], 0, widths - 1)
    top, left = y.astype(jnp.int32), x.astype(jnp.int32)
    indices = offsets + top * row_strides + left
    down, right = jnp.where(top < heights - 1, row_strides, 0), (left < widths - 1).astype(jnp.int32)
    top_left, top_right, bottom_left, bottom_right = (
        decode(buffer.at[indices + shift].get(mode="promise_in_bounds", wrap_negative_indices=False))
        for shift in (0, right, down, down + right)
    )
    dy, dx = (y - top)[..., None], (x - left)[..., None]
    upper, lower = top_left + dx * (top_right - top_left), bottom_left + dx * (bottom_right - bottom_left)
    return upper + dy * (lower - upper)
