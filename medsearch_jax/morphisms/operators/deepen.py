"""One more convolution block in sequence."""

import dataclasses

import jax

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import make_matching_block, units
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class Deepen:
    """Follows a block's output x with a new conv-BN-activation block f: x + g * (f(x) - x)."""

    name = "deepen"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        return list(units(genome))

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        block, draft = units(genome)[site], Draft(key, genome, variables)
        draft.gate(block.output, draft.chain(block.output, make_matching_block(genome, block)), blend=True)
        return draft.finish()
