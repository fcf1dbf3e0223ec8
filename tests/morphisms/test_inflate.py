"""Inflating a 2D network."""

import numpy as np
import pytest

from medsearch_jax.genome import Builder, Conv, Depthwise, GlobalPool, Pool, UpConv, Upsample
from medsearch_jax.model import Network
from medsearch_jax.morphisms import inflate, inflate_genome
from medsearch_jax.networks.compact import Design, compact_unet
from tests.model.samples import make_perturbed_variables


def build_with_every_window(*head):
    build = Builder(2)
    x = build.add(Conv(4, (3, 5), stride=2, padding=(1, 2)), build.image)
    for op in (Depthwise(dilation=2), Pool("average", 3, padding=1), Conv(4, 1), Pool(), Upsample(4), *head):
        x = build.add(op, x)
    return build.genome()


@pytest.mark.parametrize("genome", [compact_unet(Design(2, (4, 6), 1), 2, 3), build_with_every_window(UpConv(3))])
def test_each_slice_keeps_its_logits(genome):
    variables = make_perturbed_variables(genome)
    volume = np.random.default_rng(0).standard_normal((3, 13, 16, 2), np.float32)
    child, child_variables = inflate(genome, variables)
    actual, expected = Network(child).apply(child_variables, volume[None]), Network(genome).apply(variables, volume)
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)
    assert child.output.receptive_field_radius[0] > 0


def test_a_linear_head_gives_the_mean_of_the_slices_logits():
    genome = build_with_every_window(GlobalPool(2), Conv(3, 1))
    variables = make_perturbed_variables(genome)
    volume = np.random.default_rng(0).standard_normal((3, 13, 16, 2), np.float32)
    child, child_variables = inflate(genome, variables)
    actual, expected = Network(child).apply(child_variables, volume[None]), Network(genome).apply(variables, volume)
    np.testing.assert_allclose(actual.ravel(), expected.mean(0).ravel(), atol=1e-4)


def test_a_3d_genome_is_rejected():
    with pytest.raises(ValueError, match="not a 3D one"):
        inflate_genome(compact_unet(Design(1, (4,), spatial_rank=3), 1, 1))
