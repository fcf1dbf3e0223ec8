"""An Optax wrapper that runs a matrix transformation on a few stacks of kernels, in place of each kernel.

Zero rows and columns do not change Muon's result, and XLA then compiles and launches its iteration once per stack.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

MIN_BUCKET_SIDE = 32  # Padding a matrix to this short side costs less than an operation of its own.


def get_matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A kernel's (fan-in, fan-out), where its last axis is the output's."""
    return math.prod(shape[:-1]), shape[-1]


def stack_matrices(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies `inner` to a list of `[kernel_count, short_side, long_side]` zero-padded stacks, without `params`."""

    def init_fn(params: optax.Params) -> optax.OptState:
        return inner.init(_stack(jax.tree.leaves(params)))

    def update_fn(updates: optax.Updates, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        kernels, tree = jax.tree.flatten(updates)
        stacks, state = inner.update(_stack(kernels), state)
        return jax.tree.unflatten(tree, _unstack(stacks, kernels)), state

    return optax.GradientTransformation(init_fn, update_fn)


def _get_buckets(kernels: Sequence[Array]) -> list[list[int]]:
    """The indices of kernels whose short sides round up to the same power of two."""
    buckets = collections.defaultdict(list)
    for index, kernel in enumerate(kernels):
        buckets[(max(min(get_matrix_shape(kernel.shape)), MIN_BUCKET_SIDE) - 1).bit_length()].append(index)
    return list(buckets.values())


def _stack(kernels: Sequence[Array]) -> list[Array]:
    matrices = [kernel.reshape(get_matrix_shape(kernel.shape)) for kernel in kernels]
    matrices = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    stacks = []
    for bucket in _get_buckets(kernels):
        members = [matrices[index] for index in bucket]
        height, width = (max(matrix.shape[axis] for matrix in members) for axis in (0, 1))
        stacks.append(jnp.stack([jnp.pad(m, ((0, height - m.shape[0]), (0, width - m.shape[1]))) for m in members]))
    return stacks


def _unstack(stacks: Sequence[Array], kernels: Sequence[Array]) -> list[Array]:
    updates = {}
    for bucket, stack in zip(_get_buckets(kernels), stacks, strict=True):
        for index, matrix in zip(bucket, stack, strict=True):
            fan_in, fan_out = get_matrix_shape(kernels[index].shape)
            update = matrix[:fan_out, :fan_in].T if fan_in > fan_out else matrix[:fan_in, :fan_out]
            updates[index] = update.reshape(kernels[index].shape)
    return [updates[index] for index in range(len(kernels))]
