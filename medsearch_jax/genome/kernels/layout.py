"""Padding, slicing and reshaping along the spatial axes."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from medsearch_jax.genome.op import Size


def pad_spatial(x: Array, padding: Sequence[tuple[int, int]], value: float = 0.0) -> Array:
    """Pads the leading spatial axes of `x` by (before, after) with `value`. Negative padding crops."""
    if not any(before or after for before, after in padding):
        return x
    config = [(0, 0), *padding, *[(0, 0)] * (x.ndim - 1 - len(padding))]
    return lax.pad(x, np.array(value, x.dtype), [(before, after, 0) for before, after in config])


def slice_spatial(x: Array, starts: Sequence[int], size: Sequence[int], strides: Sequence[int]) -> Array:
    """Returns `size` positions along each spatial axis of `x`, from `starts` in steps of `strides`."""
    limits = [start + (count - 1) * stride + 1 for start, count, stride in zip(starts, size, strides, strict=True)]
    return lax.slice(x, (0, *starts, 0), (len(x), *limits, x.shape[-1]), (1, *strides, 1))


def subsample(x: Array, strides: Size) -> Array:
    """Keeps every `strides`-th position along each spatial axis, starting with the first."""
    return x if max(strides) == 1 else lax.slice(x, (0,) * x.ndim, x.shape, (1, *strides, 1))


def compute_output_size(x: Array, strides: Size) -> Size:
    """Returns ceil(size / stride) for each spatial axis of `x`."""
    return tuple(-(-size // stride) for size, stride in zip(x.shape[1:-1], strides, strict=True))


def space_to_depth(x: Array, block: Size) -> Array:
    """Maps [batch, *spatial, channels] to [batch, *(spatial / block), prod(block) * channels]."""
    size = compute_output_size(x, block)
    blocks = x.reshape(len(x), *interleave(size, block)[:-1], block[-1] * x.shape[-1])
    return blocks.transpose(0, *range(1, blocks.ndim, 2), *range(2, blocks.ndim, 2)).reshape(len(x), *size, -1)


def depth_to_space(x: Array, block: Size) -> Array:
    """The inverse of `space_to_depth`."""
    rank, size = len(block), x.shape[1:-1]
    blocks = x.reshape(len(x), *size, *block[:-1], -1)
    blocks = blocks.transpose(0, *interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1)))
    return blocks.reshape(len(x), *map(math.prod, zip(size, block, strict=True)), -1)


def interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """Returns [first[0], second[0], first[1], second[1], ...]."""
    return [entry for pair in zip(first, second, strict=True) for entry in pair]


def merge_width_and_channels(x: Array) -> Array:
    """Merges the last two axes, so that loops over few channels vectorize."""
    return x.reshape(*x.shape[:-2], -1)
