"""More channels for a convolution."""

import dataclasses

import jax

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.channels import LADDER, ChannelGraph, ChannelIds, layout
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class Widen:
    """Widens a convolution, and all channels that are summed with its own, to the next width in `LADDER`."""

    name = "widen"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        channels = layout(genome)
        return [name for name in channels.groups if channels.can_resize(_widen_group(channels, name))]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        channels, draft = layout(genome), Draft(key, genome, variables)
        channels.resize(draft, _widen_group(channels, site))
        return draft.finish()


def _widen_group(channels: ChannelGraph, name: str) -> ChannelIds:
    group = channels.groups[name]
    return channels.insert_channels(group[-1], next(width for width in LADDER if width > len(group)) - len(group))
