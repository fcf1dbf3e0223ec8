"""Convolution and transposed convolution: the plain `lax` forms, and their reduction to faster ones on the CPU."""

import math

import jax.numpy as jnp
from jax import Array, lax

from medsearch_jax.genome.kernels.cpu_convolution import convolve_unit_stride
from medsearch_jax.genome.kernels.dispatch import dispatch_by_platform
from medsearch_jax.genome.kernels.layout import (
    compute_output_size,
    depth_to_space,
    pad_spatial,
    space_to_depth,
    subsample,
)
from medsearch_jax.genome.op import Size
from medsearch_jax.genome.window import Window


def convolve(x: Array, kernel: Array, window: Window) -> Array:
    """Convolves `x` with `kernel`, padding with zeros.

    Args:
      x: [batch, *spatial, in_channels].
      kernel: [*window.shape, in_channels / groups, out_channels]. Its shape gives the number of groups.
      window: the strides, padding and dilation.

    Returns:
      [batch, *ceil(spatial / window.strides), out_channels].
    """
    if window.tap_count == 1 and kernel.shape[-2] == x.shape[-1]:
        return subsample(x, window.strides) @ kernel.reshape(kernel.shape[-2:])
    return _convolve(window, x, kernel)


def convolve_transposed(x: Array, kernel: Array, bias: Array) -> Array:
    """A transposed convolution whose strides equal its kernel's shape.

    Args:
      x: [batch, *spatial, in_channels].
      kernel: [*factors, in_channels, out_channels].
      bias: [out_channels].

    Returns:
      [batch, *(spatial * factors), out_channels].
    """
    return _convolve_transposed(kernel.shape[:-2], x, kernel, bias)


def convolve_with_lax(window: Window, x: Array, kernel: Array) -> Array:
    """`convolve` as one `lax` operation."""
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=_get_dimension_numbers(len(window.shape)),
        feature_group_count=x.shape[-1] // kernel.shape[-2],
    )


def convolve_transposed_with_lax(factors: Size, x: Array, kernel: Array, bias: Array) -> Array:
    """`convolve_transposed` as one `lax` operation."""
    flipped = lax.rev(kernel, range(len(factors)))
    dimension_numbers = _get_dimension_numbers(len(factors))
    return lax.conv_transpose(x, flipped, factors, "VALID", dimension_numbers=dimension_numbers) + bias


def _get_dimension_numbers(spatial_rank: int) -> tuple[str, str, str]:
    axes = "DHW"[-spatial_rank:]
    return f"N{axes}C", f"{axes}IO", f"N{axes}C"


def _convolve_on_cpu(window: Window, x: Array, kernel: Array) -> Array:
    """Reduces the convolution, step by step, to a 2D one with unit strides."""
    if kernel.shape[-2] != x.shape[-1]:
        return convolve_with_lax(window, x, kernel)
    if len(window.shape) == 3:
        return _convolve_by_depth_taps(window, x, kernel)
    if len(window.shape) == 1:
        planar = Window((1, *window.shape), (1, *window.strides), ((0, 0), *window.padding), (1, *window.dilation))
        return _convolve_on_cpu(planar, x[:, None], kernel[None])[:, 0]
    if max(window.dilation) > 1:
        return convolve_with_lax(window, x, kernel)
    padding = window.padding
    if max(window.strides) > 1:
        x, kernel = _move_strides_to_channels(window, x, kernel)
        padding = ((0, 0), (0, 0))
    if kernel.shape[:2] == (1, 1):
        return x @ kernel.reshape(kernel.shape[2:])
    return convolve_unit_stride(x, kernel, padding)


def _convolve_by_depth_taps(window: Window, x: Array, kernel: Array) -> Array:
    """Concatenates the depth shifts of `x` along channels, merges depth into the batch, and convolves in 2D."""
    depth, stride = compute_output_size(x, window.strides)[0], window.strides[0]
    padded = pad_spatial(x, window.padding[:1])
    starts = [tap * window.dilation[0] for tap in range(window.shape[0])]
    shifts = [lax.slice_in_dim(padded, start, start + (depth - 1) * stride + 1, stride, axis=1) for start in starts]
    slices = jnp.concatenate(shifts, axis=-1).reshape(len(x) * depth, *x.shape[2:4], -1)
    planar_kernel = jnp.moveaxis(kernel, 0, 2).reshape(*window.shape[1:], -1, kernel.shape[-1])
    planar_window = Window(window.shape[1:], window.strides[1:], window.padding[1:], window.dilation[1:])
    y = _convolve_on_cpu(planar_window, slices, planar_kernel)
    return y.reshape(len(x), depth, *y.shape[1:])


def _move_strides_to_channels(window: Window, x: Array, kernel: Array) -> tuple[Array, Array]:
    """Returns the input and kernel of an equivalent 2D convolution with unit strides and no padding."""
    input_padding, kernel_padding = [], []
    for axis, output_size in enumerate(compute_output_size(x, window.strides)):
        stride, before = window.strides[axis], window.padding[axis][0]
        tap_count = -(-window.shape[axis] // stride)
        input_padding.append((before, (output_size + tap_count - 1) * stride - x.shape[1 + axis] - before))
        kernel_padding.append((0, tap_count * stride - window.shape[axis]))
    x = space_to_depth(pad_spatial(x, input_padding), window.strides)
    blocks = space_to_depth(pad_spatial(kernel.reshape(1, *window.shape, -1), kernel_padding), window.strides)
    return x, blocks.reshape(*blocks.shape[1:3], x.shape[-1], -1)


def _convolve_transposed_on_cpu(factors: Size, x: Array, kernel: Array, bias: Array) -> Array:
    matrix = jnp.moveaxis(kernel, -2, 0).reshape(x.shape[-1], -1)
    return depth_to_space(x @ matrix + jnp.tile(bias, math.prod(factors)), factors)


_convolve = dispatch_by_platform(cpu=_convolve_on_cpu, default=convolve_with_lax)
_convolve_transposed = dispatch_by_platform(cpu=_convolve_transposed_on_cpu, default=convolve_transposed_with_lax)
