"""The genome: a directed acyclic graph of typed nodes, and a training recipe."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType

import jax

from medsearch_jax.errors import UserError
from medsearch_jax.genome.op import FeatureSpec, Op, Size, Weight
from medsearch_jax.genome.ops.pointwise import Input
from medsearch_jax.genome.recipe import Recipe
from medsearch_jax.genome.schema import compute_digest


class InvalidGenome(UserError):
    """A graph that is not a valid network. The message names the node."""


@dataclasses.dataclass(frozen=True)
class Node:
    """One layer. Its name is stable across morphisms, and weights are inherited by it."""

    name: str
    op: Op
    inputs: tuple[str, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Genome:
    """An immutable, hashable pytree that describes a network and its training.

    The nodes are in topological order, from the `Input` to the node that outputs the logits. They are
    static data; the leaves are the recipe's floats.

    >>> from medsearch_jax.genome import Conv
    >>> Genome((Node("image", Input(1)), Node("head", Conv(2, kernel=3), ("image",)))).params
    20
    """

    nodes: tuple[Node, ...] = dataclasses.field(metadata={"static": True})
    recipe: Recipe = dataclasses.field(default_factory=Recipe)

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", _canonicalize_nodes(tuple(self.nodes)))

    def __getitem__(self, name: str) -> Node:
        return {node.name: node for node in self.nodes}[name]

    @property
    def specs(self) -> Mapping[str, FeatureSpec]:
        """Every node's output shape."""
        return _infer_specs(self.nodes)

    @property
    def channels(self) -> int:
        """The number of channels that the images have."""
        return self.specs[self.nodes[0].name].channels

    @property
    def spatial_rank(self) -> int:
        """The number of spatial axes that the images have: 1, 2 or 3."""
        return self.specs[self.nodes[0].name].spatial_rank

    @property
    def output(self) -> FeatureSpec:
        """The spec of the logits: its `scale` is 1 for segmentation, and 0 for classification."""
        return self.specs[self.nodes[-1].name]

    @property
    def weights(self) -> Mapping[str, Mapping[str, Weight]]:
        """The stored arrays of every node that has any."""
        return _list_weights(self.nodes)

    @property
    def params(self) -> int:
        """The number of parameters, batch-norm statistics included."""
        return sum(math.prod(w.shape) for weights in self.weights.values() for w in weights.values())

    @property
    def trainable_parameter_count(self) -> int:
        """The number of parameters that the optimizer updates."""
        weights = (w for weights in self.weights.values() for w in weights.values())
        return sum(math.prod(w.shape) for w in weights if w.collection == "params")

    def node_costs(self, image: Size) -> list[tuple[Node, int, float]]:
        """Returns (node, number of output values, FLOPs) for each node, on one image of spatial shape `image`."""
        specs = self.specs
        values = {name: spec.channels * math.prod(spec.size(image)) for name, spec in specs.items()}
        return [
            (node, values[node.name], values[node.name] * node.op.flops([specs[i] for i in node.inputs]))
            for node in self.nodes
        ]

    def flops(self, image: Size) -> int:
        """Returns the forward pass's operations on one image of spatial shape `image`. A multiply-add is two."""
        return round(sum(flops for _, _, flops in self.node_costs(image)))

    def activation_bytes(self, image: Size) -> int:
        """Returns the size of all nodes' float32 outputs for one image: an upper bound on the residuals."""
        return 4 * sum(values for _, values, _ in self.node_costs(image))

    @property
    def structure(self) -> tuple[tuple[Op, tuple[int, ...]], ...]:
        """The graph without names, in an order that depends only on its edges."""
        nodes = prune(self.nodes, self.nodes[-1].name)
        index = {node.name: i for i, node in enumerate(nodes)}
        return tuple((node.op, tuple(index[name] for name in node.inputs)) for node in nodes)

    @property
    def digest(self) -> str:
        """A hash of the serialized graph and recipe, independent of the nodes' names and order."""
        return compute_digest(self.structure, self.recipe)

    def with_recipe(self, **changes: object) -> Genome:
        """Returns a copy whose recipe has the field values in `changes`."""
        return Genome(self.nodes, self.recipe.replace(**changes))

    def adapted(self, channels: int, outputs: int) -> Genome:
        """Returns the same network for images with `channels` channels, and with `outputs` logits."""
        first, *middle, last = self.nodes
        if outputs != self.output.channels:
            try:
                last = dataclasses.replace(last, op=last.op.resized(outputs))
            except NotImplementedError:
                cause = f"it gives {self.output.channels} logits and the task needs {outputs}; end with a Conv"
                raise _make_node_error(last, cause) from None
        return Genome((Node(first.name, Input(channels, self.spatial_rank)), *middle, last), self.recipe)


def prune(nodes: Iterable[Node], output: str) -> tuple[Node, ...]:
    """Returns the nodes that the node `output` depends on, in topological order. `nodes` may be in any order."""
    by_name = {node.name: node for node in nodes}
    ordered: dict[str, Node] = {}
    visited: set[str] = set()
    stack = [output]
    while stack:
        node = by_name[stack[-1]]
        if node.name in visited:
            ordered.setdefault(stack.pop(), node)
        else:
            visited.add(node.name)
            stack.extend(name for name in reversed(node.inputs) if name not in visited)
    return tuple(ordered.values())


def _canonicalize_nodes(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Validates the nodes, and returns them with each op in its canonical spelling."""
    spatial_rank = _infer_specs(nodes)[nodes[0].name].spatial_rank
    ops = (node.op.canonicalize(spatial_rank) for node in nodes)
    return tuple(
        node if op is node.op else Node(node.name, op, node.inputs) for node, op in zip(nodes, ops, strict=True)
    )


@functools.lru_cache(maxsize=256)
def _infer_specs(nodes: tuple[Node, ...]) -> Mapping[str, FeatureSpec]:
    if len(nodes) < 2:
        raise InvalidGenome("A genome needs an Input node and at least one layer.")
    specs: dict[str, FeatureSpec] = {}
    for node in nodes:
        try:
            _check_connections(node, specs)
            specs[node.name] = node.op.spec([specs[name] for name in node.inputs])
            if node is nodes[-1] and max(specs[node.name].strides) > 1:
                raise ValueError("the last node must be at the image's resolution, or follow global pooling")
        except ValueError as error:
            raise _make_node_error(node, str(error)) from None
    # Checked last: a miswired node leaves an earlier one unused, and is the one to name.
    used = {name for node in nodes for name in node.inputs}
    for node in nodes[:-1]:
        if node.name not in used:
            raise _make_node_error(node, "nothing uses its output")
    return MappingProxyType(specs)


def _make_node_error(node: Node, cause: str) -> InvalidGenome:
    return InvalidGenome(f"Node {node.name!r} ({type(node.op).__name__}): {cause}.")


def _check_connections(node: Node, earlier: Mapping[str, FeatureSpec]) -> None:
    if not isinstance(node.name, str) or not node.name.replace("_", "a").isalnum():
        raise ValueError("a name may hold only letters, digits and underscores")
    if node.name in earlier:
        raise ValueError("another node has the same name")
    if isinstance(node.op, Input) == bool(earlier):
        raise ValueError("the first node, and no other, must be the Input")
    if len(node.inputs) < 2 if node.op.arity is None else len(node.inputs) != node.op.arity:
        expected = "2 or more" if node.op.arity is None else node.op.arity
        raise ValueError(f"it takes {expected} inputs, not {len(node.inputs)}")
    for name in node.inputs:
        if name not in earlier:
            raise ValueError(f"its input {name!r} is not an earlier node")


@functools.lru_cache(maxsize=256)
def _list_weights(nodes: tuple[Node, ...]) -> Mapping[str, Mapping[str, Weight]]:
    specs = _infer_specs(nodes)
    weights = {node.name: node.op.weights([specs[name] for name in node.inputs]) for node in nodes}
    return MappingProxyType({name: MappingProxyType(arrays) for name, arrays in weights.items() if arrays})
