"""Pooling and nearest-neighbor upsampling, as elementwise operations on slices or as plain `lax` operations."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from medsearch_jax.genome.kernels.dispatch import dispatch_by_platform
from medsearch_jax.genome.kernels.layout import compute_output_size, interleave, pad_spatial, slice_spatial
from medsearch_jax.genome.op import Size
from medsearch_jax.genome.window import Window


@functools.partial(jax.jit, static_argnames="window")
def max_pool(x: Array, window: Window) -> Array:
    """Maps [batch, *spatial, channels] to each window's maximum, [batch, *ceil(spatial / strides), channels].

    Equal maxima share the gradient. Every platform runs this form: the gradient of `lax.reduce_window` is a scatter,
    which is reported to fail or be slow with deterministic GPU operations.
    """
    if window.shape == window.strides:
        return _max_blocks(window.shape, _pad_to_windows(window, x, -np.inf))
    return _stack_window_taps(window, x, -np.inf).max(0)


def sum_pool(x: Array, window: Window) -> Array:
    """Maps [batch, *spatial, channels] to each window's sum, [batch, *ceil(spatial / strides), channels]."""
    return _sum_pool(window, x)


def repeat_pixels(x: Array, factors: Size) -> Array:
    """Maps [batch, *spatial, channels] to [batch, *(spatial * factors), channels] by repeating each pixel."""
    return _repeat_pixels(factors, x)


def sum_pool_with_lax(window: Window, x: Array) -> Array:
    """`sum_pool` as one `lax` operation."""
    shape, strides, padding = (1, *window.shape, 1), (1, *window.strides, 1), ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, shape, strides, padding)


def repeat_pixels_with_lax(factors: Size, x: Array) -> Array:
    """`repeat_pixels` as one broadcast."""
    size = x.shape[1:-1]
    shape = (len(x), *interleave(size, factors), x.shape[-1])
    blocks = lax.broadcast_in_dim(x, shape, (0, *range(1, len(shape), 2)))
    return blocks.reshape(len(x), *map(math.prod, zip(size, factors, strict=True)), -1)


def _pad_to_windows(window: Window, x: Array, value: float) -> Array:
    """Pads `x` to exactly the positions that the windows cover."""
    padding = []
    for axis, output_size in enumerate(compute_output_size(x, window.strides)):
        before, covered = window.padding[axis][0], (output_size - 1) * window.strides[axis] + window.shape[axis]
        padding.append((before, covered - x.shape[1 + axis] - before))
    return pad_spatial(x, padding, value)


def _stack_window_taps(window: Window, x: Array, padding_value: float) -> Array:
    padded, size = _pad_to_windows(window, x, padding_value), compute_output_size(x, window.strides)
    return jnp.stack([slice_spatial(padded, tap, size, window.strides) for tap in np.ndindex(window.shape)])


def _sum_pool_on_cpu(window: Window, x: Array) -> Array:
    if window.shape == window.strides:
        return _sum_blocks(window.shape, _pad_to_windows(window, x, 0.0))
    return _stack_window_taps(window, x, 0.0).sum(0)


def _list_block_taps(block: Size, x: Array) -> list[Array]:
    """Returns, for each position within a block, that position of every block. `block` must divide the size."""
    size = compute_output_size(x, block)
    blocks = x.reshape(len(x), *interleave(size, block), x.shape[-1])
    taps = []
    for tap in np.ndindex(block):
        starts = (0, *interleave((0,) * len(block), tap), 0)
        limits = (len(x), *interleave(size, [index + 1 for index in tap]), x.shape[-1])
        taps.append(lax.slice(blocks, starts, limits).reshape(len(x), *size, -1))
    return taps


def _add_block_taps(block: Size, x: Array) -> Array:
    return functools.reduce(lax.add, _list_block_taps(block, x))


def _compute_block_maxima(block: Size, x: Array) -> Array:
    return functools.reduce(lax.max, _list_block_taps(block, x))


def _compute_max_gradient(block: Size, x: Array, cotangent: Array) -> tuple[Array]:
    taps = _list_block_taps(block, x)
    maxima = functools.reduce(lax.max, taps)
    tie_count = functools.reduce(lax.add, [(tap == maxima).astype(cotangent.dtype) for tap in taps])
    gradient = repeat_pixels_with_lax(block, cotangent / jnp.maximum(tie_count, 1))
    return (jnp.where(x == repeat_pixels_with_lax(block, maxima), gradient, 0),)


_max_blocks = jax.custom_vjp(_compute_block_maxima, nondiff_argnums=(0,))
_max_blocks.defvjp(lambda block, x: (_compute_block_maxima(block, x), x), _compute_max_gradient)

# Summing blocks and repeating pixels are each other's transposes.
_sum_blocks = jax.custom_vjp(_add_block_taps, nondiff_argnums=(0,))
_sum_blocks.defvjp(
    lambda block, x: (_add_block_taps(block, x), None),
    lambda block, _, cotangent: (repeat_pixels_with_lax(block, cotangent),),
)
_repeat_pixels_on_cpu = jax.custom_vjp(repeat_pixels_with_lax, nondiff_argnums=(0,))
_repeat_pixels_on_cpu.defvjp(
    lambda block, x: (repeat_pixels_with_lax(block, x), None),
    lambda block, _, cotangent: (_add_block_taps(block, cotangent),),
)

_sum_pool = dispatch_by_platform(cpu=_sum_pool_on_cpu, default=sum_pool_with_lax)
_repeat_pixels = dispatch_by_platform(cpu=_repeat_pixels_on_cpu, default=repeat_pixels_with_lax)
