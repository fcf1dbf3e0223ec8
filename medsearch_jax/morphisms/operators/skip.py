"""A new skip connection around convolution blocks."""

import dataclasses

import jax
import numpy as np

from medsearch_jax.genome import Add, Conv, Gate, Genome, Op, Pool, Size
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import get_consumers, units
from medsearch_jax.morphisms.channels import layout
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class Skip:
    """Adds the input of one block to the output of the same or a later one, through a gate.

    Average pooling and a pointwise convolution match the shape where it differs. The site `conv2-conv3`
    bypasses those two blocks.

    Attributes:
      max_blocks: the maximum number of blocks that a connection bypasses.
    """

    max_blocks: int = 3
    name = "skip"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        blocks, specs, consumers = units(genome), genome.specs, get_consumers(genome)
        # For each node, the upstream blocks, and the number of blocks on the shortest path from each.
        distances: dict[str, dict[str, int]] = {}
        for node in genome.nodes:
            is_block = node.name in blocks
            upstream = distances[node.name] = {node.name: 1} if is_block else {}
            for name, count in (item for source in node.inputs for item in distances[source].items()):
                if count + is_block <= self.max_blocks:
                    upstream[name] = min(upstream.get(name, self.max_blocks), count + is_block)
        sites = []
        for last in blocks.values():
            sums = [node for node in consumers[last.output] if isinstance(node.op, Add | Gate)]
            for first in (blocks[name] for name in distances[last.name]):
                is_connected = any(first.source in node.inputs for node in sums)
                if (
                    not is_connected
                    and _plan_pooling(specs[first.source].strides, specs[last.name].strides) is not None
                ):
                    sites.append(f"{first.name}-{last.name}")
        return sites

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        blocks, channels, draft = units(genome), layout(genome), Draft(key, genome, variables)
        first, last = (blocks[name] for name in site.split("-"))
        start, end = genome.specs[first.source], genome.specs[last.name]
        ops = _plan_pooling(start.strides, end.strides) or []
        ids = channels.ids[first.source]
        # If it were tied to fixed channels or to copies of one channel, the block could never be widened again.
        if start.channels != end.channels or channels.fixed[ids].any() or len(np.unique(ids)) < len(ids):
            ops.append(Conv(end.channels, kernel=1, bias=False))
        draft.gate(last.output, draft.chain(first.source, ops))
        return draft.finish()


def _plan_pooling(strides: Size, target_strides: Size) -> list[Op] | None:
    """Returns the poolings that lead from `strides` to `target_strides` by halving axes, or None if none do."""
    ops: list[Op] = []
    while strides != target_strides:
        factors = tuple(2 if 0 < stride < target else 1 for stride, target in zip(strides, target_strides, strict=True))
        if max(factors) == 1:
            return None
        ops.append(Pool("average", factors))
        strides = tuple(stride * factor for stride, factor in zip(strides, factors, strict=True))
    return ops
