"""The Linen module, and the weights that it runs on."""

import functools

import jax
import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.genome import BatchNorm, Builder, Conv, Dropout, Recipe
from medsearch_jax.model import Network, check_variables, init_variables, make_variable_template
from tests.model.samples import build_genome_with_every_op, make_perturbed_variables, sample_normal

KEY = jax.random.key(0)


def build_sequential(*ops, **recipe):
    build = Builder(2)
    functools.reduce(lambda x, op: build.add(op, x), ops, build.image)
    return build.genome(Recipe(**recipe))


@pytest.mark.parametrize(("size", "channels", "outputs", "grid"), [((300, 300), 1, 1, None), ((101, 77), 4, 3, 2)])
def test_one_module_runs_segmentation_and_classification(size, channels, outputs, grid):
    genome = build_genome_with_every_op(channels, outputs, grid)
    logits = np.asarray(
        jax.jit(Network(genome).apply)(make_perturbed_variables(genome), sample_normal(2, *size, channels))
    )
    assert logits.shape == ((2, outputs) if grid else (2, *size, outputs))
    assert np.isfinite(logits).all()
    assert not np.allclose(logits[0], logits[1])


def test_training_at_an_odd_size_reaches_every_weight():
    genome = build_genome_with_every_op(3, 2)
    variables = make_perturbed_variables(genome)

    def compute_loss(params, images):
        logits, updates = Network(genome).apply(
            variables | {"params": params}, images, train=True, rngs={"dropout": KEY}, mutable="batch_stats"
        )
        return (logits * sample_normal(2, 101, 77, 2)).sum(), updates

    gradients, updates = jax.device_get(
        jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"], sample_normal(2, 101, 77, 3))
    )
    check_variables(genome, {"params": gradients, **updates})
    del gradients["conv3"]["bias"]  # The batch norm after it cancels it.
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))


def test_init_gives_the_layout_of_init_variables():
    genome = build_genome_with_every_op(2, 3, grid=2)
    check_variables(genome, jax.eval_shape(Network(genome).init, KEY, sample_normal(1, 9, 7, 2)))


@pytest.mark.parametrize("linen", [False, True])
def test_initial_weights_have_the_stated_distribution(linen):
    genome = build_sequential(Conv(64, kernel=5), BatchNorm())
    init = functools.partial(Network(genome).init, images=sample_normal(1, 2, 2, 2), train=True)
    variables = jax.device_get(jax.jit(init)(KEY) if linen else init_variables(KEY, genome))
    for node, weights in genome.weights.items():
        for name, weight in weights.items():
            array = variables[weight.collection][node][name]
            assert array.dtype == np.float32
            assert (array.mean(), array.std()) == pytest.approx((weight.mean, weight.std), abs=0.05 * weight.std)


def test_the_key_determines_the_weights():
    genome = build_sequential(Conv(4), Conv(4), Conv(4))
    first, repeated, other = (init_variables(key, genome)["params"] for key in (KEY, KEY, jax.random.key(1)))
    jax.tree.map(np.testing.assert_array_equal, first, repeated)
    assert not np.allclose(first["conv2"]["kernel"], other["conv2"]["kernel"])
    assert not np.allclose(first["conv2"]["kernel"], first["conv3"]["kernel"])


def test_batch_stats_follow_the_batch_only_in_training():
    genome = build_sequential(BatchNorm())
    variables, images = init_variables(KEY, genome), 3 * sample_normal(4, 5, 6, 2) + 2
    apply = jax.jit(Network(genome).apply, static_argnames=("train", "mutable"))
    mean, var = images.mean((0, 1, 2)), images.var((0, 1, 2))

    logits, updates = apply(variables, images, train=True, mutable="batch_stats")
    np.testing.assert_allclose(logits, (images - mean) / np.sqrt(var), atol=1e-4)
    np.testing.assert_allclose(updates["batch_stats"]["batchnorm1"]["mean"], 0.1 * mean, rtol=1e-5)
    np.testing.assert_allclose(updates["batch_stats"]["batchnorm1"]["var"], 0.9 + 0.1 * var, rtol=1e-5)
    np.testing.assert_allclose(apply(variables, images, train=True), logits, atol=1e-6)

    logits, updates = apply(variables, images, train=False, mutable="batch_stats")
    np.testing.assert_allclose(logits, images, rtol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, updates["batch_stats"], variables["batch_stats"])


def test_dropout_follows_its_key_and_differs_between_nodes():
    network, ones = Network(build_sequential(Dropout(), Dropout(), dropout=0.5)), np.ones((8, 32, 32, 2), np.float32)
    train = jax.jit(lambda key: network.apply({}, ones, train=True, rngs={"dropout": key}))
    first, repeated, other = (np.asarray(train(key)) for key in (KEY, KEY, jax.random.key(1)))
    np.testing.assert_array_equal(first, repeated)
    assert (first > 0).mean() == pytest.approx(0.25, abs=0.02)
    assert (first * other > 0).mean() == pytest.approx(0.0625, abs=0.01)
    np.testing.assert_array_equal(network.apply({}, ones), ones)


def test_the_dropout_rate_may_be_traced():
    @jax.jit
    def compute_kept_fraction(genome, ones):
        return (Network(genome).apply({}, ones, train=True, rngs={"dropout": KEY}) > 0).mean()

    ones = np.ones((8, 32, 32, 2))
    fractions = [float(compute_kept_fraction(build_sequential(Dropout(), dropout=rate), ones)) for rate in (0.0, 0.4)]
    assert fractions == pytest.approx([1.0, 0.6], abs=0.02)


def test_mismatched_weights_are_rejected_with_the_leaf_and_both_shapes():
    with pytest.raises(UserError, match=r"params/conv1/kernel has shape \(5, 5, 2, 4\).*\(3, 3, 2, 4\)"):
        check_variables(build_sequential(Conv(4)), make_variable_template(build_sequential(Conv(4, kernel=5))))
    with pytest.raises(UserError, match="params/conv1/bias"):
        check_variables(build_sequential(Conv(4)), make_variable_template(build_sequential(Conv(4, bias=False))))
