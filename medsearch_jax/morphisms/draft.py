"""The mutable copy of a network that an operator edits."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from medsearch_jax.genome import Gate, Genome, Node, Op, prune
from medsearch_jax.model import Variables, generator, get_node_weights
from medsearch_jax.morphisms.protocol import GenomeWithVariables


class Draft:
    """A working copy of a network. Add and rewire nodes in any order, then call `finish`.

    Attributes:
      nodes: the nodes by name.
      weights: each node's arrays. Replace an array, never write into it: the parent shares it.
      rng: the generator of new weights.
    """

    def __init__(self, key: jax.Array, genome: Genome, variables: Variables) -> None:
        self.nodes = {node.name: node for node in genome.nodes}
        self.weights: dict[str, dict[str, Any]] = {name: get_node_weights(variables, name) for name in self.nodes}
        self.rng = generator(key)
        self._name_rng = np.random.default_rng(self.rng.integers(2**63))
        self._parent = genome

    def add(self, op: Op, *inputs: str, **weights: np.ndarray) -> str:
        """Adds a node that applies `op` to `inputs`, and returns its name. Missing `weights` are initialized randomly.

        The name ends in random digits, because a counter could reuse the name of a removed node.
        """
        name = self._parent.nodes[0].name
        while name in self.nodes:
            name = f"{type(op).__name__.lower()}_{self._name_rng.integers(16**6):06x}"
        self.nodes[name], self.weights[name] = Node(name, op, inputs), dict(weights)
        return name

    def chain(self, source: str, ops: Iterable[Op]) -> str:
        """Adds a node for each of `ops`, in sequence after the node `source`, and returns the last one's name."""
        for op in ops:
            source = self.add(op, source)
        return source

    def change(self, name: str, op: Op, *inputs: str, **weights: np.ndarray) -> None:
        """Replaces the op of the node `name`, and its `inputs` and `weights` if any are passed."""
        self.nodes[name] = Node(name, op, inputs or self.nodes[name].inputs)
        self.weights[name] |= weights

    def redirect(self, old: str, new: str) -> None:
        """Replaces the input `old` with `new` in the parent's nodes. Added nodes keep `old`."""
        for name in self._parent.specs:
            node = self.nodes[name]
            if old in node.inputs:
                inputs = tuple(new if source == old else source for source in node.inputs)
                self.nodes[name] = dataclasses.replace(node, inputs=inputs)

    def gate(self, main: str, branch: str, blend: bool = False) -> None:
        """Merges `branch` into the output of the parent's node `main`, through a `Gate(blend)` initialized to zero."""
        zeros = np.zeros(self._parent.specs[main].channels, np.float32)
        self.redirect(main, self.add(Gate(blend), main, branch, gate=zeros))

    def finish(self) -> GenomeWithVariables:
        """Returns the child's genome and variables, without the nodes that its head no longer depends on."""
        genome = Genome(prune(self.nodes.values(), self._parent.nodes[-1].name), self._parent.recipe)
        variables: Variables = {"params": {}, "batch_stats": {}}
        for node, weights in genome.weights.items():
            arrays = self.weights[node]
            for name, weight in weights.items():
                value = np.asarray(arrays[name], np.float32) if name in arrays else weight.sample(self.rng)
                variables[weight.collection].setdefault(node, {})[name] = value
        return genome, variables
