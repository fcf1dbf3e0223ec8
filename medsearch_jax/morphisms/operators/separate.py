"""A depthwise-separable convolution in place of a full one."""

import dataclasses

import jax
import numpy as np

from medsearch_jax.genome import Conv, Depthwise, Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import units
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.moments import flatten_taps
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class Separate:
    """Splits a convolution into a depthwise and a pointwise one, by the best rank-1 fit for each input channel."""

    name = "separate"
    preserving = False

    def sites(self, genome: Genome) -> list[str]:
        # The image has too few channels to be described by one filter each.
        image = genome.nodes[0].name
        return [name for name, block in units(genome).items() if _is_separable(block.conv) and block.source != image]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        block, draft = units(genome)[site], Draft(key, genome, variables)
        conv, kernel = block.conv, np.asarray(draft.weights[site]["kernel"])
        slices = np.ascontiguousarray(flatten_taps(kernel, 2).swapaxes(0, 1))  # [in_channels, taps, out_channels]
        filters = np.linalg.eigh(slices @ slices.swapaxes(1, 2)).eigenvectors[..., -1]
        pointwise_kernel = np.einsum("it,ito->io", filters, slices)[(None,) * genome.spatial_rank]
        depthwise_op = Depthwise(conv.kernel, padding=conv.padding, dilation=conv.dilation)
        depthwise = draft.add(depthwise_op, block.source, kernel=filters.T.reshape(kernel.shape[:-1]))
        draft.change(site, Conv(conv.features, kernel=1, bias=conv.bias), depthwise, kernel=pointwise_kernel)
        return draft.finish()


def _is_separable(conv: Conv) -> bool:
    return conv.kernel != 1 and conv.stride == 1 and conv.groups == 1 and conv.features > 1
