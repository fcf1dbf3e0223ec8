"""Genomes and weights for tests that need every op type to affect the output."""

import jax
import numpy as np

from medsearch_jax.genome import (
    Add,
    Builder,
    Concat,
    Conv,
    Dropout,
    Gate,
    GlobalPool,
    Pool,
    Recipe,
    UpConv,
    Upsample,
)
from medsearch_jax.model import generator, init_variables


def build_genome_with_every_op(channels, outputs, grid=None):
    """Returns a 2D U-Net with every op type and pooling mode. With a `grid`, a classifier."""
    build = Builder(channels)
    top = build.unit(build.image, 3, kernel=4, stride=2, activation="elu")
    middle = build.unit(build.add(Pool("max", 3), top), 3, kernel=2, separable=True, activation="leaky_relu")
    middle = build.add(Gate(blend=True), middle, build.add(Pool("average"), top))
    bottom = build.add(Gate(), build.add(Pool("max"), middle), build.add(Pool("average", 3), middle))
    x = build.add(Add(), middle, build.add(Upsample(), build.add(Dropout(), bottom)))
    x = build.unit(build.add(Concat(), build.add(UpConv(2), x), top), 4, bias=True)
    if grid:
        build.add(Conv(outputs, kernel=1), build.unit(build.add(GlobalPool(grid), x), 6, kernel=1, activation="elu"))
    else:
        build.add(UpConv(outputs), x)
    return build.genome(Recipe(dropout=0.25))


def make_perturbed_variables(genome, seed=0):
    """Returns random weights in which no bias, gate or statistic has its initial value."""
    key = jax.random.key(seed)
    rng, variables = generator(key), init_variables(key, genome)
    for node, weights in genome.weights.items():
        for name, weight in weights.items():
            if not weight.std:
                variables[weight.collection][node][name] += rng.uniform(-0.4, 0.4, weight.shape).astype(np.float32)
    return variables


def sample_normal(*shape):
    """Returns the same standard normal values for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
