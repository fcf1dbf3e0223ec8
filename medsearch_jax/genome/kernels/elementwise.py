"""Elementwise operations: ELU, and random numbers for dropout."""

import math

import jax.numpy as jnp
from jax import Array


def elu(x: Array) -> Array:
    """Returns the ELU of `x` through exp, which XLA vectorizes on the CPU where it does not vectorize expm1."""
    return jnp.where(x > 0, x, jnp.exp(jnp.where(x > 0, 0, x)) - 1)


def sample_uniform(seed: Array | int, shape: tuple[int, ...]) -> Array:
    """Returns float32 samples of `shape` in [0, 1), from a hash of each index and a uint32 `seed`.

    On a CPU, `jax.random` takes longer to compile and to run than the convolution beside it.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) * jnp.uint32(0x9E3779B1) + jnp.uint32(seed)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer.
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return ((bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24).reshape(shape)
