"""A larger kernel."""

import dataclasses

import jax
import numpy as np

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.kernel_size import list_kernel_changes
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class GrowKernel:
    """Adds two zero taps to a kernel, along each axis that it convolves.

    Attributes:
      max_size: the largest resulting kernel size along any axis.
    """

    max_size: int = 7
    name = "grow_kernel"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        return [name for name, change in list_kernel_changes(genome, 2).items() if max(change.shape) <= self.max_size]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        change, draft = list_kernel_changes(genome, 2)[site], Draft(key, genome, variables)
        old_kernel = np.asarray(draft.weights[site]["kernel"])
        kernel = np.zeros((*change.shape, *old_kernel.shape[genome.spatial_rank :]), np.float32)
        old_taps = (slice(start, start + size) for start, size in zip(change.offsets, old_kernel.shape, strict=False))
        kernel[*old_taps] = old_kernel
        draft.change(site, change.op, kernel=kernel)
        return draft.finish()
