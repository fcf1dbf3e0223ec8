"""Batch normalization. Statistics and parameters have shape [channels]."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from medsearch_jax.genome.kernels.layout import merge_width_and_channels


def _compute_channel_mean(x: Array) -> Array:
    column_sums = merge_width_and_channels(x).astype(jnp.float32).sum(tuple(range(x.ndim - 2)))
    return column_sums.reshape(x.shape[-2:]).sum(0) / (x.size // x.shape[-1])


@jax.jit
def compute_moments(x: Array) -> tuple[Array, Array]:
    """Returns the float32 mean and variance of each channel of [batch, *spatial, channels]."""
    mean = _compute_channel_mean(x)
    return mean, _compute_channel_mean(jnp.square(x - mean))


@functools.partial(jax.jit, static_argnums=5)
def normalize(x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    """Returns scale * (x - mean) / sqrt(variance + epsilon) + bias, with the shape and dtype of `x`."""
    return ((x - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def normalize_batch(x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    """`normalize` where `mean` and `variance` are `compute_moments(x)`. The gradient of `x` accounts for both."""
    return normalize(x, scale, bias, mean, variance, epsilon)


@functools.partial(jax.jit, static_argnums=0)
def _compute_gradients(epsilon: float, residuals: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    x, scale, bias, mean, variance = residuals
    inverse_std, count = lax.rsqrt(variance + epsilon), x.size // x.shape[-1]
    mean_cotangent = _compute_channel_mean(cotangent)
    covariance = _compute_channel_mean(cotangent * (x - mean)) * inverse_std
    input_gradient = (cotangent - mean_cotangent - (x - mean) * (covariance * inverse_std)) * (scale * inverse_std)
    scale_gradient, bias_gradient = (
        (covariance * count).astype(scale.dtype),
        (mean_cotangent * count).astype(bias.dtype),
    )
    return input_gradient.astype(x.dtype), scale_gradient, bias_gradient, None, None


normalize_batch.defvjp(lambda *arguments: (normalize(*arguments), arguments[:5]), _compute_gradients)
