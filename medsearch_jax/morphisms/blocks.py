"""Finds a genome's convolution blocks, and builds new ones that match them."""

import collections
import dataclasses
from collections.abc import Callable, Mapping

from medsearch_jax.genome import Activation, BatchNorm, Conv, Depthwise, Genome, Node, Op

Consumers = Mapping[str, list[Node]]


@dataclasses.dataclass(frozen=True)
class ConvBlock:
    """A convolution, with the depthwise convolution before it and the batch norm and activation after it.

    Only the convolution is always present. Nodes outside the block consume only its last node.

    Attributes:
      name: the name of the convolution's node.
      conv: the convolution.
      nodes: the block's nodes, in order.
    """

    name: str
    conv: Conv
    nodes: tuple[Node, ...]

    @property
    def source(self) -> str:
        """The name of the block's input node."""
        return self.nodes[0].inputs[0]

    @property
    def output(self) -> str:
        """The name of the block's last node."""
        return self.nodes[-1].name

    @property
    def ops(self) -> list[Op]:
        """The block's ops, in order."""
        return [node.op for node in self.nodes]

    @property
    def separable(self) -> bool:
        """Whether the block begins with a depthwise convolution."""
        return isinstance(self.nodes[0].op, Depthwise)


def get_consumers(genome: Genome) -> Consumers:
    """Returns, for each node's name, the nodes that take its output as an input."""
    consumers = collections.defaultdict(list)
    for node in genome.nodes:
        for name in node.inputs:
            consumers[name].append(node)
    return consumers


def units(genome: Genome) -> dict[str, ConvBlock]:
    """Returns the convolution blocks in topological order, by their convolution's name. The head belongs to none."""
    nodes_by_name, consumers, blocks = {node.name: node for node in genome.nodes}, get_consumers(genome), {}
    for node in genome.nodes:
        if not isinstance(node.op, Conv):
            continue
        source, members = nodes_by_name[node.inputs[0]], [node]
        if isinstance(source.op, Depthwise) and node.op.kernel == 1 and len(consumers[source.name]) == 1:
            members.insert(0, source)
        for op_type in (BatchNorm, Activation):
            successors = consumers[members[-1].name]
            if len(successors) == 1 and isinstance(successors[0].op, op_type):
                members.append(successors[0])
        if members[-1] is not genome.nodes[-1]:
            blocks[node.name] = ConvBlock(node.name, node.op, tuple(members))
    return blocks


def make_matching_block(genome: Genome, block: ConvBlock) -> list[Op]:
    """Returns a convolution, batch norm and activation that resemble `block` and preserve its output's shape."""
    conv, first_op = block.conv, block.ops[0]
    pointwise = Conv(conv.features, 1, bias=False)
    if isinstance(first_op, Depthwise):
        convolutions: list[Op] = [dataclasses.replace(first_op, stride=1), pointwise]
    elif genome.specs[block.name].is_global:
        convolutions = [pointwise]
    elif conv.stride == 1 and conv.kernel != 1:
        convolutions = [dataclasses.replace(conv, bias=False, groups=1)]
    else:
        kernel = tuple(3 if is_convolved else 1 for is_convolved in get_convolved_axes(genome, block.name))
        convolutions = [dataclasses.replace(pointwise, kernel=kernel)]
    activation = find_nearest_op(genome, block.output, lambda op: isinstance(op, Activation))
    return [*convolutions, BatchNorm(), activation or Activation()]


def get_convolved_axes(genome: Genome, name: str) -> tuple[bool, ...]:
    """Returns, per spatial axis, whether the non-pointwise kernel nearest to the node `name` extends along it.

    New layers leave the other axes alone, so that a stage of 1x3x3 kernels stays in-plane.
    """
    op = find_nearest_op(genome, name, lambda op: isinstance(op, Conv | Depthwise) and op.kernel != 1)
    if isinstance(op, Conv | Depthwise):
        return tuple(size > 1 for size in op.get_window(genome.spatial_rank).shape)
    return (True,) * genome.spatial_rank


def find_nearest_op(genome: Genome, name: str, predicate: Callable[[Op], bool]) -> Op | None:
    """Returns the op that satisfies `predicate` and is nearest to the node `name` in node order, or None."""
    origin = list(genome.specs).index(name)
    indices = [index for index, node in enumerate(genome.nodes) if predicate(node.op)]
    return genome.nodes[min(indices, key=lambda index: abs(index - origin))].op if indices else None
