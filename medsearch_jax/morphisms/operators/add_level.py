"""One more resolution for a U-Net."""

import dataclasses
import math

import jax

from medsearch_jax.genome import Genome, Pool, UpConv, Upsample
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import find_nearest_op, get_convolved_axes, make_matching_block, units
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class AddLevel:
    """Adds a gated branch of pooling, two blocks and upsampling after a U-Net's coarsest block.

    Attributes:
      max_stride: the largest stride that the new level may have along any axis.
    """

    max_stride: int = 64
    name = "add_level"
    preserving = True

    def sites(self, genome: Genome) -> list[str]:
        coarsest_strides = max((spec.strides for spec in genome.specs.values()), key=math.prod)
        if genome.output.is_global or 2 * max(coarsest_strides) > self.max_stride:
            return []
        candidates = [name for name, block in units(genome).items() if len(block.nodes) > 1]  # No linear projections.
        return [name for name in candidates if genome.specs[name].strides == coarsest_strides][-1:]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        block, draft = units(genome)[site], Draft(key, genome, variables)
        pool = _choose_pool(genome, site)
        factors = pool.get_window(genome.spatial_rank).strides
        has_up_conv = any(isinstance(node.op, UpConv) for node in genome.nodes[:-1])
        upsample = UpConv(block.conv.features, factors) if has_up_conv else Upsample(factors)
        draft.gate(block.output, draft.chain(block.output, [pool, *make_matching_block(genome, block) * 2, upsample]))
        return draft.finish()


def _choose_pool(genome: Genome, name: str) -> Pool:
    """Returns a pooling that halves the axes convolved at the node `name`: the nearest one, if it does so."""
    strides = tuple(2 if is_convolved else 1 for is_convolved in get_convolved_axes(genome, name))
    pool = find_nearest_op(genome, name, lambda op: isinstance(op, Pool))
    if not isinstance(pool, Pool):
        return Pool(window=strides)
    return pool if pool.get_window(genome.spatial_rank).strides == strides else Pool(pool.mode, strides)
