"""A genome's weights, initialized in NumPy so that nothing is compiled."""

from typing import Any

import jax
import numpy as np

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome

# Flax's layout: collection ("params" or "batch_stats"), node name, weight name.
Variables = dict[str, dict[str, dict[str, Any]]]


def generator(key: jax.Array) -> np.random.Generator:
    """Returns a NumPy generator seeded by a JAX key. Sampling from it compiles nothing."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def init_variables(key: jax.Array, genome: Genome) -> Variables:
    """Returns random initial weights as NumPy arrays, by collection, node name and weight name."""
    rng = generator(key)
    variables: Variables = {"params": {}, "batch_stats": {}}
    for node, weights in genome.weights.items():
        for name, weight in weights.items():
            variables[weight.collection].setdefault(node, {})[name] = weight.sample(rng)
    return variables


def make_variable_template(genome: Genome) -> Variables:
    """Returns read-only placeholder weights of the genome's shapes, which take no memory."""
    variables: Variables = {"params": {}, "batch_stats": {}}
    for node, weights in genome.weights.items():
        for name, weight in weights.items():
            placeholder = np.broadcast_to(np.float32(weight.mean), weight.shape)
            variables[weight.collection].setdefault(node, {})[name] = placeholder
    return variables


def get_node_weights(variables: Variables, node: str) -> dict[str, Any]:
    """Returns one node's arrays from both collections, as its `forward` takes them."""
    return {name: value for nodes in variables.values() for name, value in nodes.get(node, {}).items()}


def check_variables(genome: Genome, variables: Variables) -> None:
    """Raises `UserError`, naming the leaf and both shapes, unless `variables` has the shapes that `genome` needs."""
    expected, actual = _get_shapes(make_variable_template(genome)), _get_shapes(variables)
    for leaf in sorted(expected.keys() | actual.keys()):
        if expected.get(leaf) != actual.get(leaf):
            raise UserError(f"{leaf} has shape {actual.get(leaf)}, and the genome needs {expected.get(leaf)}.")


def _get_shapes(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {
        f"{collection}/{node}/{name}": np.shape(value)
        for collection, nodes in variables.items()
        for node, weights in nodes.items()
        for name, value in weights.items()
    }
