import jax
import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Activation, BatchNorm, Conv, GlobalPool, Pool
from medsearch_jax.model import Network, init_variables, make_variable_template
from medsearch_jax.networks import NAMED, named_genome
from tests.model.samples import sample_normal


@pytest.mark.parametrize(
    ("name", "channels", "params"),
    [("ga_unet_lung", 1, 76_553), ("ga_unet_dsb", 3, 148_825), ("ga_unet_liver", 1, 207_265), ("unet", 1, 31_030_593)],
)
def test_the_u_nets_have_their_published_sizes(name, channels, params):
    assert named_genome(name, channels, 1).params == params


@pytest.mark.parametrize(
    ("name", "params", "multiply_adds"),
    [("vgg19", 143_667_240, 19.63e9), ("resnet18", 11_689_512, 1.81e9), ("densenet121", 7_978_856, 2.83e9)],
)
def test_the_baselines_have_their_published_sizes(name, params, multiply_adds):
    genome = named_genome(name, 3, 1000)
    assert genome.trainable_parameter_count == params
    assert genome.flops((224, 224)) == pytest.approx(2 * multiply_adds, rel=0.015)


@pytest.mark.parametrize(("name", "norm"), [("seed_small", []), ("seed_large", [BatchNorm()])])
def test_the_initial_architectures_match_the_paper(name, norm):
    def list_block_ops(features):
        return [Conv(features), *norm, Activation("relu")]

    layers = [
        *list_block_ops(16),
        Pool(),
        *list_block_ops(32),
        Pool(),
        *list_block_ops(64),
        Pool(),
        *list_block_ops(128),
        GlobalPool(),
        Conv(5, kernel=1),
    ]
    genome = named_genome(name, 1, 5)
    assert [node.op for node in genome.nodes[1:]] == layers
    recipe = genome.recipe
    assert (recipe.optimizer, recipe.learning_rate, recipe.weight_decay, recipe.batch_size) == ("adam", 1e-3, 5e-4, 256)


@pytest.mark.parametrize("name", NAMED)
def test_every_named_genome_takes_a_small_odd_image(name):
    genome = named_genome(name, 2, 3)
    shape = (5, 28, 13)[-genome.spatial_rank :]
    logits = jax.eval_shape(Network(genome).apply, make_variable_template(genome), sample_normal(2, *shape, 2))
    assert logits.shape == ((2, *shape, 3) if "unet" in name else (2, 3))


def test_a_baseline_gives_distinct_logits_for_small_images():
    genome = named_genome("resnet18", 1, 3)
    logits = np.asarray(
        jax.jit(Network(genome).apply)(init_variables(jax.random.key(0), genome), sample_normal(2, 28, 28, 1))
    )
    assert np.isfinite(logits).all()
    assert np.abs(logits[0] - logits[1]).max() > 1e-3 * np.abs(logits).max()


def test_an_unknown_name_error_lists_the_known_names():
    with pytest.raises(UserError, match=r"'resnet50'.*resnet18"):
        named_genome("resnet50")
