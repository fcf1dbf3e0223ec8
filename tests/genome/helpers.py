"""Sample inputs and genomes, and comparisons of ops with reference implementations."""

import jax
import numpy as np

from medsearch_jax.genome import (
    Add,
    Builder,
    Concat,
    Conv,
    Depthwise,
    Dropout,
    Gate,
    GlobalPool,
    Pool,
    Recipe,
    UpConv,
    Upsample,
)
from medsearch_jax.morphisms.laws import FAST_COMPILE_OPTIONS


def sample_normal(*shape):
    """Returns the same standard normal values for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_values_and_gradients(function, reference, *arguments, tolerance=1e-5):
    """Compares the outputs of two functions, and the gradients of every argument, in one executable."""

    def compute_value_and_gradients(function, arguments):
        value, backward = jax.vjp(function, *arguments)
        return value, *backward(np.random.default_rng(0).standard_normal(value.shape, np.float32))

    def run_both(*arguments):
        return [compute_value_and_gradients(candidate, arguments) for candidate in (function, reference)]

    with jax.default_matmul_precision("highest"):
        results = jax.device_get(jax.jit(run_both, compiler_options=FAST_COMPILE_OPTIONS)(*arguments))
    for actual, expected in zip(
        *jax.tree.map(jax.tree.leaves, results, is_leaf=lambda x: isinstance(x, tuple)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def build_per_axis_genome(spatial_rank, grid=None):
    """Returns a U-Net with every op type and per-axis field, whose first axis differs. With a `grid`, a classifier."""

    def per_axis(first, others):
        return (first, *[others] * (spatial_rank - 1)) if spatial_rank > 1 else others

    build = Builder(2, spatial_rank)
    top = build.unit(build.image, 4, per_axis(1, 7), stride=per_axis(1, 2), padding=per_axis(0, 3), activation="elu")
    top = build.unit(top, 4, per_axis(1, 3), dilation=2)
    strided = build.add(Conv(4, kernel=1), build.add(Depthwise(3, stride=2, padding=1), top))
    middle = build.add(Gate(), build.add(Pool("max", 3, padding=1), top), strided)
    middle = build.add(Add(), middle, build.add(Conv(4, groups=2), middle))
    bottom = build.unit(build.add(Pool("average", per_axis(1, 2)), middle), 6, per_axis(3, 5), separable=True)
    x = build.add(Concat(), middle, build.add(Upsample(per_axis(1, 2)), build.add(Dropout(), bottom)))
    x = build.unit(build.add(UpConv(4), x), 6, padding=1)
    if grid:
        build.add(Conv(3, kernel=1), build.add(GlobalPool(grid), x))
    else:
        build.add(UpConv(3, per_axis(1, 2)), x)
    return build.genome(Recipe(dropout=0.25))
