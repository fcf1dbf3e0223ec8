"""Kernel selection by platform, and kernels under JAX's transformations."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from medsearch_jax.genome import kernels
from medsearch_jax.genome.kernels import convolution, depthwise, pooling
from medsearch_jax.genome.window import make_window
from medsearch_jax.model import Network, make_variable_template
from tests.genome.helpers import assert_same_values_and_gradients, build_per_axis_genome, sample_normal

WINDOW = make_window(3, kernel=(2, 3, 3), stride=(1, 2, 2))
BLOCK = make_window(3, kernel=(1, 2, 2), stride=(1, 2, 2))
# Distinct values that bfloat16 represents, so that no window has equal maxima.
X = np.random.default_rng(0).permutation(np.arange(-180, 180, dtype=np.float32) / 128).reshape(2, 3, 5, 6, 2)
# By name: a kernel, its plain form, and their arguments.
KERNELS = {
    "convolve": (
        functools.partial(kernels.convolve, window=WINDOW),
        functools.partial(convolution.convolve_with_lax, WINDOW),
        (X, sample_normal(2, 3, 3, 2, 4)),
    ),
    "convolve_depthwise": (
        functools.partial(kernels.convolve_depthwise, window=WINDOW),
        functools.partial(depthwise.convolve_depthwise_with_lax, WINDOW),
        (X, sample_normal(2, 3, 3, 2)),
    ),
    "convolve_transposed": (
        kernels.convolve_transposed,
        functools.partial(convolution.convolve_transposed_with_lax, BLOCK.shape),
        (X, sample_normal(1, 2, 2, 2, 3), sample_normal(3)),
    ),
    "max_pool": (
        functools.partial(kernels.max_pool, window=BLOCK),
        functools.partial(nn.max_pool, window_shape=BLOCK.shape, strides=BLOCK.strides, padding=BLOCK.padding),
        (X,),
    ),
    "sum_pool": (
        functools.partial(kernels.sum_pool, window=BLOCK),
        functools.partial(pooling.sum_pool_with_lax, BLOCK),
        (X,),
    ),
    "repeat_pixels": (
        functools.partial(kernels.repeat_pixels, factors=BLOCK.shape),
        functools.partial(pooling.repeat_pixels_with_lax, BLOCK.shape),
        (X,),
    ),
}
PLATFORM_DEPENDENT_KERNELS = [name for name in KERNELS if name != "max_pool"]


def lower(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def list_operations(text):
    return re.findall(r"stablehlo\.\w+", text)


def make_gradient_function(function):
    return jax.grad(lambda arguments: jnp.sin(function(*arguments)).sum())


@pytest.mark.parametrize("name", KERNELS)
def test_both_forms_agree_under_vmap_inside_scan(name):
    def transform(function):
        return lambda *arrays: jax.lax.scan(lambda _, row: (None, jax.vmap(function)(*row)), None, arrays)[1]

    kernel, lax_form, arguments = KERNELS[name]
    stacked = [sample_normal(2, 2, *argument.shape) for argument in arguments]
    assert_same_values_and_gradients(transform(kernel), transform(lax_form), *stacked)


@pytest.mark.parametrize("name", KERNELS)
def test_bfloat16_gradients_keep_their_dtype_and_are_close(name):
    kernel, lax_form, arguments = KERNELS[name]
    rounded = [argument.astype(jnp.bfloat16) for argument in arguments]
    actual = jax.jit(make_gradient_function(kernel))(rounded)
    expected = jax.jit(make_gradient_function(lax_form))([argument.astype(np.float32) for argument in rounded])
    for gradient, reference in zip(*jax.device_get((actual, expected)), strict=True):
        assert gradient.dtype == jnp.bfloat16
        np.testing.assert_allclose(gradient.astype(np.float32), reference, atol=0.1 * np.abs(reference).max())


@pytest.mark.parametrize("name", PLATFORM_DEPENDENT_KERNELS)
def test_cuda_runs_the_lax_form(name):
    *functions, arguments = KERNELS[name]
    actual, expected = (lower(make_gradient_function(function), "cuda", arguments) for function in functions)
    assert set(list_operations(actual)) == set(list_operations(expected))
    for operation in ("stablehlo.convolution", "stablehlo.reduce_window"):
        assert actual.count(operation) == expected.count(operation)


@pytest.mark.parametrize("name", PLATFORM_DEPENDENT_KERNELS)
def test_the_only_residuals_are_the_arguments(name):
    kernel, _, arguments = KERNELS[name]
    residuals = jax.tree.leaves(jax.eval_shape(lambda *arguments: jax.vjp(kernel, *arguments)[1], *arguments))
    assert sum(residual.size for residual in residuals) <= sum(argument.size for argument in arguments)
    assert "stablehlo.case" not in lower(make_gradient_function(kernel), "cpu", arguments)


@pytest.mark.parametrize(("rank", "dtype"), [(1, jnp.float32), (2, jnp.bfloat16), (3, jnp.float32)])
def test_a_population_of_networks_lowers_for_cuda(rank, dtype):
    genome = build_per_axis_genome(rank)
    variables = make_variable_template(genome)

    def compute_loss(params, images):
        logits = Network(genome).apply(variables | {"params": params}, images, train=True, dropout_rate=0.0)
        assert logits.dtype == dtype
        return logits.sum()

    images = jax.ShapeDtypeStruct((3, 2, *[9] * rank, 2), dtype)
    population = jax.tree.map(lambda array: np.stack([array] * 3), variables["params"])
    text = lower(jax.vmap(jax.grad(compute_loss)), "cuda", population, images)
    assert "stablehlo.convolution" in text
    assert "scatter" not in text
    assert "stablehlo.case" not in text
