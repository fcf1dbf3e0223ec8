import jax
import numpy as np
import pytest

from medsearch_jax.genome import Builder, Conv
from medsearch_jax.model import Network, check_variables
from medsearch_jax.morphisms import join
from medsearch_jax.networks.compact import Design, compact_classifier, compact_unet
from tests.model.samples import make_perturbed_variables, sample_normal


@pytest.mark.parametrize("network", [compact_classifier, compact_unet])
@pytest.mark.parametrize("size", [(9, 8), (3, 9, 8)])
def test_joined_logits_are_the_mean_of_the_members(network, size):
    genomes = [network(Design(2, widths, spatial_rank=len(size), planar_levels=1), 1, 3) for widths in ((2,), (4, 2))]
    members = [(genome, make_perturbed_variables(genome)) for genome in genomes]
    joined = join(members)
    check_variables(*joined)
    *member_logits, joined_logits = (
        jax.jit(Network(g).apply)(v, sample_normal(2, *size, 1)) for g, v in [*members, joined]
    )
    np.testing.assert_allclose(joined_logits, np.mean(member_logits, 0), atol=1e-5)


def test_networks_with_different_heads_are_rejected():
    genomes = [compact_classifier(Design(1, (2,)), 1, outputs) for outputs in (1, 3)]
    with pytest.raises(ValueError, match="same head"):
        join([(genome, make_perturbed_variables(genome)) for genome in genomes])


def test_a_grouped_head_is_rejected():
    build = Builder(2)
    build.add(Conv(2, groups=2), build.image)
    with pytest.raises(ValueError, match="groups=1, not 2"):
        join([(build.genome(), make_perturbed_variables(build.genome()))] * 2)
