"""The Optax optimizers and the learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from medsearch_jax.genome import Genome
from medsearch_jax.genome.recipe import DECOUPLED
from medsearch_jax.training.stacking import get_matrix_shape, stack_matrices

WARMUP_FRACTION = 0.1
MOMENTUM = 0.9
MUON_RMS = 0.3  # About that of Adam's update, so that one learning rate serves both.

# The learning rate as a fraction of its peak, at a progress from 0 to 1.
one_cycle_schedule = optax.join_schedules(
    [optax.linear_schedule(0.0, 1.0, WARMUP_FRACTION), optax.linear_schedule(1.0, 0.0, 1 - WARMUP_FRACTION)],
    [WARMUP_FRACTION],
)

# Adam, Adamax and RMSprop have Keras's defaults, which both papers used.
GRADIENT_TRANSFORMS: dict[str, optax.GradientTransformation] = {
    "adamw": optax.scale_by_adam(MOMENTUM, b2=0.99),
    "adam": optax.scale_by_adam(eps=1e-7),
    "adamax": optax.scale_by_adamax(eps=1e-7),
    "rmsprop": optax.scale_by_rms(decay=0.9, eps=1e-7),
    "sgd": optax.identity(),
}


def make_optimizer(name: str, genome: Genome) -> optax.GradientTransformation:
    """The named optimizer for a genome's `params`.

    Its state holds `learning_rate` and `weight_decay` as arrays, which `optax.tree.set` changes. Weight decay applies
    to kernels. `muon` and `adamw` decouple it, and the others add it to the gradient.
    """
    is_kernel = _map_params(genome, lambda node, name: genome.weights[node][name].std > 0)
    transform = _make_muon(genome) if name == "muon" else GRADIENT_TRANSFORMS[name]

    def make_chain(learning_rate: Array, weight_decay: Array) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(weight_decay, mask=is_kernel)
        transforms = (transform, decay) if name in DECOUPLED else (decay, transform)
        return optax.chain(*transforms, optax.scale_by_learning_rate(learning_rate))

    return optax.inject_hyperparams(make_chain)(learning_rate=0.0, weight_decay=0.0)


def get_muon_shapes(genome: Genome) -> dict[tuple[str, str], tuple[int, int]]:
    """For each (node, name) that Muon updates, its (fan-in, fan-out): every kernel but the output layer's."""
    kernels = [
        ((node, name), get_matrix_shape(weight.shape))
        for node, weights in genome.weights.items()
        for name, weight in weights.items()
        if weight.std > 0 and weight.collection == "params"
    ]
    return {path: shape for path, shape in kernels[:-1] if min(shape) > 1}


def _make_muon(genome: Genome) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the hidden kernels, and Adam for all other parameters."""
    shapes = get_muon_shapes(genome)

    def get_dimension_numbers(stacks: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2), stacks)

    def scale_to_rms(update: Array, _: Any) -> Array:
        return update * (MUON_RMS * math.sqrt(max(get_matrix_shape(update.shape))))

    muon = optax.chain(
        stack_matrices(optax.contrib.scale_by_muon(beta=MOMENTUM, weight_dimension_numbers=get_dimension_numbers)),
        optax.stateless_with_tree_map(scale_to_rms),
    )
    labels = _map_params(genome, lambda node, name: "muon" if (node, name) in shapes else "adam")
    return optax.partition({"muon": muon, "adam": GRADIENT_TRANSFORMS["adamw"]}, labels)


def _map_params(genome: Genome, function: Callable[[str, str], Any]) -> dict[str, dict[str, Any]]:
    """A tree with the structure of `params`, and `function(node, name)` at each leaf."""
    tree = {
        node: {name: function(node, name) for name, weight in weights.items() if weight.collection == "params"}
        for node, weights in genome.weights.items()
    }
    return {node: leaves for node, leaves in tree.items() if leaves}
