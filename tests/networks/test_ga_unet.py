import collections

import numpy as np
import pytest

from medsearch_jax.genome import Activation, BatchNorm, Concat, Conv, Dropout, Pool, UpConv
from medsearch_jax.networks.ga_unet import LEARNING_RATES, RANGES, Genes, ga_unet, sample_gene


@pytest.mark.parametrize("seed", range(12))
def test_every_gene_reaches_the_genome(seed):
    rng = np.random.default_rng(seed)
    genes = Genes(*(sample_gene(rng, name, LEARNING_RATES) for name in Genes._fields))
    genome, depth = ga_unet(genes, 3, 2), (genes.blocks - 1) // 2
    ops = collections.Counter(node.op for node in genome.nodes)
    for level in range(depth):
        assert ops[Conv(genes.filters * 2**level, genes.kernel)] == 4
        assert ops[UpConv(genes.filters * 2**level)] == 1
    assert ops[Conv(genes.filters * 2**depth, genes.kernel)] == 2
    assert ops[Pool(genes.pooling)] == ops[Concat()] == depth
    assert ops[Activation(genes.activation)] == 2 * genes.blocks
    assert ops[BatchNorm()] == 2 * genes.blocks * genes.batch_norm
    assert ops[Dropout()] == genes.blocks * genes.dropout
    assert genome.nodes[-1].op == Conv(2, kernel=1)
    recipe = genome.recipe
    assert (recipe.optimizer, recipe.learning_rate, recipe.batch_size) == genes[-3:]
    assert recipe.dropout == 0.3 * genes.dropout

    classifier = ga_unet(genes, 3, 2, segmentation=False)
    assert classifier.output.scale == 0
    assert classifier.nodes[:-2] == genome.nodes[: len(classifier.nodes) - 2]


@pytest.mark.parametrize("name", RANGES)
def test_a_gene_is_sampled_from_its_whole_range(name):
    rng = np.random.default_rng(0)
    assert {sample_gene(rng, name, LEARNING_RATES) for _ in range(100)} == set(RANGES[name])


def test_the_learning_rate_is_log_uniform():
    rng = np.random.default_rng(0)
    exponents = np.log10([sample_gene(rng, "learning_rate", (1e-4, 1e-2)) for _ in range(2000)])
    np.testing.assert_allclose(np.percentile(exponents, [0, 25, 50, 75, 100]), [-4, -3.5, -3, -2.5, -2], atol=0.08)
