import jax
import numpy as np
import optax
import pytest

from medsearch_jax.model import init_variables
from medsearch_jax.networks.compact import Design, compact_classifier
from medsearch_jax.training import optimizers
from medsearch_jax.training.state import Segment

# Tall, wide and depthwise kernels, in two buckets of `stack_matrices`.
GENOME = compact_classifier(Design(1, (4, 40), separable_from=1), 1, 3)
RATE, DECAY = 0.1, 0.01


def is_kernel(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def add_coupled_decay(optimizer):
    return optax.chain(optax.add_decayed_weights(DECAY, is_kernel), optimizer)


def make_reference_muon():
    def get_dimension_numbers(params):
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), -1), params)

    def get_labels(params):
        paths = optimizers.get_muon_shapes(GENOME)
        return jax.tree.map_with_path(lambda path, _: (path[0].key, path[1].key) in paths, params)

    muon = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=get_dimension_numbers)
    scale = optax.stateless_with_tree_map(lambda x, _: x * 0.3 * max(x.size // x.shape[-1], x.shape[-1]) ** 0.5)
    direction = optax.partition({True: optax.chain(muon, scale), False: optax.scale_by_adam(b2=0.99)}, get_labels)
    return optax.chain(direction, optax.add_decayed_weights(DECAY, is_kernel), optax.scale_by_learning_rate(RATE))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("muon", make_reference_muon()),
        ("adamw", optax.adamw(RATE, b2=0.99, weight_decay=DECAY, mask=is_kernel)),
        ("adam", add_coupled_decay(optax.adam(RATE, eps=1e-7))),
        ("adamax", add_coupled_decay(optax.adamax(RATE, eps=1e-7))),
        ("rmsprop", add_coupled_decay(optax.rmsprop(RATE, eps=1e-7))),
        ("sgd", add_coupled_decay(optax.sgd(RATE))),
    ],
)
def test_optimizers_match_optax_on_each_kernel_alone(name, reference):
    params, *gradients = (init_variables(jax.random.key(seed), GENOME)["params"] for seed in range(3))

    def compute_last_update(optimizer, state):
        update = jax.jit(optimizer.update)
        for gradient in gradients:
            updates, state = update(gradient, state, params)
        return updates

    optimizer = optimizers.make_optimizer(name, GENOME)
    state = optax.tree.set(
        jax.jit(optimizer.init)(params), learning_rate=np.float32(RATE), weight_decay=np.float32(DECAY)
    )
    actual, expected = (
        compute_last_update(optimizer, state),
        compute_last_update(reference, jax.jit(reference.init)(params)),
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), actual, expected)


def test_muon_takes_every_kernel_but_the_output_layers():
    expected = [(9, 4), (36, 4), (9, 4), (4, 40), (9, 40), (40, 40)]
    assert list(optimizers.get_muon_shapes(GENOME).values()) == expected


def test_one_cycle_peaks_at_a_tenth_and_segments_join_up():
    whole, part = Segment.create(range(1000)), Segment.create(range(200, 500), 0.2, 0.5)
    rates = np.asarray(optimizers.one_cycle_schedule(whole.get_progress(np.arange(1000))))
    assert (rates.argmax(), rates.max()) == (pytest.approx(100, abs=1), pytest.approx(1, abs=0.01))
    assert max(rates[0], rates[-1]) < 0.01
    np.testing.assert_allclose(part.get_progress(np.arange(200, 500)), whole.get_progress(np.arange(200, 500)), 1e-5)
