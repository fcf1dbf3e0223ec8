"""Batch norm, ELU and dropout."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from medsearch_jax.genome import BatchNorm, Context, Dropout, kernels
from tests.genome.helpers import assert_same_values_and_gradients, sample_normal


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 4, 3), (6, 1, 1, 3), (3, 5, 3), (2, 3, 4, 5, 3)])
def test_batch_norm_matches_flax(shape, training):
    stored = {"mean": np.float32([1, -2, 0]), "var": np.float32([0.5, 2, 1e-4])}

    def forward(x, scale, bias):
        weights = {"scale": scale, "bias": bias} | (
            jax.lax.stop_gradient(BatchNorm().statistics([x])) if training else stored
        )
        return BatchNorm().forward(weights, [x], Context(shape[1:-1], training))

    def reference(x, scale, bias):
        layer = nn.BatchNorm(use_running_average=not training, epsilon=1e-5, use_fast_variance=False)
        return layer.apply({"params": {"scale": scale, "bias": bias}, "batch_stats": stored}, x, mutable=True)[0]

    assert_same_values_and_gradients(
        forward, reference, 2 * sample_normal(*shape) + 1, np.float32([1.5, -0.5, 0]), sample_normal(3)
    )


def test_variance_is_accurate_with_a_large_mean():
    x = sample_normal(4, 8, 8, 2) + np.float32(3000)
    mean, var = jax.jit(kernels.compute_moments)(x)
    np.testing.assert_allclose(mean, x.mean((0, 1, 2), np.float64), rtol=1e-6)
    np.testing.assert_allclose(var, x.var((0, 1, 2), np.float64), rtol=1e-3)


def test_elu_does_not_overflow():
    assert_same_values_and_gradients(kernels.elu, jax.nn.elu, np.float32([-200, -3, -1e-3, 0, 1e-3, 3]))
    assert_same_values_and_gradients(kernels.elu, jax.nn.elu, np.float32([-200, 200]))


@jax.jit
def apply_dropout(rate, seed):
    return Dropout().forward({}, [jnp.ones((8, 32, 32, 16))], Context((32, 32), True, rate, seed))


@pytest.mark.parametrize("rate", [0.0, 0.3, 0.9])
def test_dropout_drops_at_its_rate_and_keeps_the_mean(rate):
    y = np.asarray(apply_dropout(rate, np.uint32(7)))
    np.testing.assert_allclose(y[y != 0], 1 / (1 - rate), rtol=1e-6)
    np.testing.assert_allclose((y == 0).mean((0, 1, 2)), rate, atol=0.02 if rate else 0)


def test_dropout_is_independent_between_neighbours_and_seeds():
    first, repeated, second = (np.asarray(apply_dropout(0.5, np.uint32(seed))) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    for other in (second, *(np.roll(first, 1, axis) for axis in range(4))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


def test_dropout_passes_gradients_only_through_kept_values():
    context = Context((4, 4), True, 0.5, np.uint32(3))
    y, backward = jax.vjp(jax.jit(lambda x: Dropout().forward({}, [x], context)), np.ones((1, 4, 4, 2), np.float32))
    np.testing.assert_array_equal(backward(np.ones(y.shape, np.float32))[0], y)
