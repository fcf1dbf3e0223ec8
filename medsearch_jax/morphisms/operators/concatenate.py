"""A second branch, concatenated to a block along channels."""

import dataclasses

import jax
import numpy as np

from medsearch_jax.genome import Concat, Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import units
from medsearch_jax.morphisms.channels import ChannelGraph, ChannelIds, layout
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class Concatenate:
    """Makes a block f the pair [f(x), h(x)], where h has the same ops and random weights.

    Consumers have zero weights for h, and channels that are summed with f grow to match.
    """

    name = "concatenate"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        channels = layout(genome)
        return [name for name in units(genome) if _can_double(channels, name)]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        block, channels, draft = units(genome)[site], layout(genome), Draft(key, genome, variables)
        channels.resize(draft, _double_channels(channels, site))
        for node in block.nodes:  # Consumers keep the new width; the branch supplies the new channels.
            arrays = draft.weights[node.name]
            for name, weight in genome.weights.get(node.name, {}).items():
                if node.name == site or node is not block.nodes[0]:
                    arrays[name] = np.take(arrays[name], range(block.conv.features), weight.axes.index("o"))
            draft.change(node.name, node.op)
        draft.redirect(block.output, draft.add(Concat(), block.output, draft.chain(block.source, block.ops)))
        return draft.finish()


def _double_channels(channels: ChannelGraph, name: str) -> ChannelIds:
    return channels.insert_channels(channels.ids[name][-1], len(channels.ids[name]))


def _can_double(channels: ChannelGraph, name: str) -> bool:
    ids = channels.ids[name]
    is_unique = np.count_nonzero(ids == ids[-1]) == 1
    return bool(is_unique and not channels.fixed[ids[-1]] and channels.can_resize(_double_channels(channels, name)))
