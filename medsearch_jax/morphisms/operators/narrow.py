"""Fewer channels for a convolution."""

import dataclasses

import jax

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.channels import LADDER, layout
from medsearch_jax.morphisms.protocol import GenomeWithVariables
from medsearch_jax.morphisms.pruning import can_prune_channels, prune_channels


@dataclasses.dataclass(frozen=True)
class Narrow:
    """Removes a group's least important channels, down to the next width in `LADDER`."""

    name = "narrow"
    preserving = False

    def sites(self, genome: Genome) -> list[str]:
        candidates = [name for name, group in layout(genome).groups.items() if len(group) > LADDER[0]]
        return [name for name in candidates if can_prune_channels(genome, _get_next_width(genome, name))]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        return prune_channels(key, genome, variables, _get_next_width(genome, site))


def _get_next_width(genome: Genome, name: str) -> dict[str, int]:
    current_width = len(layout(genome).groups[name])
    return {name: max(width for width in LADDER if width < current_width)}
