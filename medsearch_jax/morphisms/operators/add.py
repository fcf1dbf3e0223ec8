"""A second branch, summed with a block."""

import dataclasses

import jax

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import units
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class AddBranch:
    """Makes a block f the sum f(x) + g * h(x), where h has the same ops and random weights."""

    name = "add"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        # The sum of two convolutions of one input is itself one convolution.
        return [name for name, block in units(genome).items() if len(block.nodes) > 1]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        block, draft = units(genome)[site], Draft(key, genome, variables)
        draft.gate(block.output, draft.chain(block.source, block.ops))
        return draft.finish()
