"""A smaller kernel."""

import dataclasses

import jax
import numpy as np

from medsearch_jax.genome import Depthwise, Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.kernel_size import list_kernel_changes
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class ShrinkKernel:
    """Removes two taps from a kernel, along each axis that it convolves.

    Each removed tap is added to the nearest remaining one, which preserves the response to a constant input.
    """

    name = "shrink_kernel"
    preserving = False

    def sites(self, genome: Genome) -> list[str]:
        sites = []
        for name, change in list_kernel_changes(genome, -2).items():
            window = change.op.get_window(genome.spatial_rank)
            skips_pixels = any(size < stride for size, stride in zip(window.shape, window.strides, strict=True))
            only_scales = isinstance(change.op, Depthwise) and window.tap_count == 1
            if not skips_pixels and not only_scales:
                sites.append(name)
        return sites

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        change, draft = list_kernel_changes(genome, -2)[site], Draft(key, genome, variables)
        old_kernel, rank = np.asarray(draft.weights[site]["kernel"]), genome.spatial_rank
        kernel = np.zeros((*change.shape, *old_kernel.shape[rank:]), np.float32)
        for tap in np.ndindex(old_kernel.shape[:rank]):
            kernel[*np.clip(np.add(tap, change.offsets), 0, np.subtract(change.shape, 1))] += old_kernel[tap]
        draft.change(site, change.op, kernel=kernel)
        return draft.finish()
