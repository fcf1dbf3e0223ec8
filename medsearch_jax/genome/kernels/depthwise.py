"""Depthwise convolution: a grouped `lax` convolution, or on the CPU a sum of shifted copies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from medsearch_jax.genome.kernels.convolution import convolve_with_lax
from medsearch_jax.genome.kernels.dispatch import dispatch_by_platform
from medsearch_jax.genome.kernels.layout import merge_width_and_channels, pad_spatial, subsample
from medsearch_jax.genome.window import Window


def convolve_depthwise(x: Array, kernel: Array, window: Window) -> Array:
    """Convolves each channel of `x` with its own filter, padding with zeros.

    Args:
      x: [batch, *spatial, channels].
      kernel: [*window.shape, channels].
      window: the strides, padding and dilation.

    Returns:
      [batch, *ceil(spatial / window.strides), channels].
    """
    return _convolve_depthwise(window, x, kernel)


def convolve_depthwise_with_lax(window: Window, x: Array, kernel: Array) -> Array:
    """`convolve_depthwise` as one `lax` operation."""
    return convolve_with_lax(window, x, kernel[..., None, :])


def _convolve_depthwise_on_cpu(window: Window, x: Array, kernel: Array) -> Array:
    return subsample(_convolve_unit_stride(window, x, kernel), window.strides)


def _list_shifts(window: Window, x: Array) -> list[Array]:
    """Returns `x` shifted by each tap of the window, with its width and channels merged."""
    channels, rows = x.shape[-1], merge_width_and_channels(x)
    *leading_padding, (before, after) = window.padding
    padded = pad_spatial(rows, [*leading_padding, (before * channels, after * channels)])
    steps = np.array([0, *window.dilation[:-1], window.dilation[-1] * channels])
    starts = [steps * (0, *tap) for tap in np.ndindex(window.shape)]
    return [lax.slice(padded, start.tolist(), (start + rows.shape).tolist()) for start in starts]


def _sum_shifts(window: Window, x: Array, kernel: Array) -> Array:
    taps = jnp.tile(kernel.reshape(-1, x.shape[-1]), x.shape[-2])
    terms = (shift * taps[index] for index, shift in enumerate(_list_shifts(window, x)))
    return functools.reduce(jnp.add, terms).reshape(x.shape)


def _compute_gradients(window: Window, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    rows, leading_axes = merge_width_and_channels(cotangent), tuple(range(x.ndim - 2))
    products = jnp.stack([(shift * rows).sum(leading_axes) for shift in _list_shifts(window, x)])
    kernel_gradient = products.reshape(len(products), *x.shape[-2:]).sum(1).reshape(kernel.shape)
    transposed = window._replace(padding=tuple((after, before) for before, after in window.padding))
    return _sum_shifts(transposed, cotangent, lax.rev(kernel, range(kernel.ndim - 1))), kernel_gradient


_convolve_unit_stride = jax.custom_vjp(_sum_shifts, nondiff_argnums=(0,))
_convolve_unit_stride.defvjp(
    lambda window, x, kernel: (_sum_shifts(window, x, kernel), (x, kernel)), _compute_gradients
)
_convolve_depthwise = dispatch_by_platform(cpu=_convolve_depthwise_on_cpu, default=convolve_depthwise_with_lax)
