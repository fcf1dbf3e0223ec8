"""From a genome to weights, a forward pass and a trained model."""

from medsearch_jax.model.network import Network
from medsearch_jax.model.trained import Model, get_task
from medsearch_jax.model.variables import (
    Variables,
    check_variables,
    generator,
    get_node_weights,
    init_variables,
    make_variable_template,
)

__all__ = [
    "Model",
    "Network",
    "Variables",
    "check_variables",
    "generator",
    "get_node_weights",
    "get_task",
    "init_variables",
    "make_variable_template",
]
