"""A channel-pruned copy of a whole network."""

import dataclasses

import jax
import numpy as np

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.channels import LADDER, layout
from medsearch_jax.morphisms.protocol import GenomeWithVariables
from medsearch_jax.morphisms.pruning import can_prune_channels, prune_channels


@dataclasses.dataclass(frozen=True)
class Rescale:
    """Prunes every channel group to the width in `LADDER` nearest to `factor` times its own.

    No group grows, and none falls below two channels. The most important channels stay.
    """

    factor: float
    name = "rescale"
    preserving = False

    def __post_init__(self) -> None:
        if not 0 < self.factor <= 1:
            raise UserError(f"Rescale's factor must be above 0 and at most 1, not {self.factor}. Use widen to grow.")

    def sites(self, genome: Genome) -> list[str]:
        return ["all"]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        widths = {}
        for name, group in layout(genome).groups.items():
            choices = np.array([*(width for width in LADDER if width < len(group)), len(group)])
            width = int(choices[np.abs(np.log(choices / (self.factor * len(group)))).argmin()])
            if width < len(group) and can_prune_channels(genome, {name: width}):
                widths[name] = width
        return prune_channels(key, genome, variables, widths)
