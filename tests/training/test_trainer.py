"""One network, trained as on a CPU."""

import functools

import jax
import numpy as np
import pytest

from medsearch_jax.evaluation.validation import Evaluator
from medsearch_jax.model import Network, init_variables
from medsearch_jax.networks.compact import Design, compact_classifier, compact_unet
from medsearch_jax.training import compilation
from medsearch_jax.training.batches import Teacher, TrainData, sample_microbatch
from medsearch_jax.training.config import Hyperparameters, TrainConfig
from medsearch_jax.training.loader import ImageBuffer, TrainLoader
from medsearch_jax.training.state import Segment, create_train_state
from medsearch_jax.training.step import train_step
from medsearch_jax.training.trainer import ExecutionOptions
from tests.training.samples import make_member, make_spots, make_squares, make_trainer, record_compilations, train

UNET = compact_unet(Design(1, (4, 4)), 1, 1).with_recipe(learning_rate=0.03)
CLASSIFIER = compact_classifier(Design(1, (4,)), 1, 1).with_recipe(learning_rate=0.03)


@pytest.fixture(scope="module")
def loader():
    return TrainLoader(make_squares())


def test_the_threaded_trainer_computes_the_pure_step(loader):
    member = make_member(UNET, loader)
    config = TrainConfig.from_genome(UNET, loader.task, loader.image_shape)
    arguments = (init_variables(member.key, UNET), Hyperparameters.from_recipe(UNET.recipe), Segment.create(range(4)))
    state = jax.jit(create_train_state, static_argnums=0)(config, *arguments)
    data, losses = TrainData(loader.buffer.resident_images, None, loader.split), []
    for _ in range(4):
        state, metrics = jax.jit(train_step)(state, data, member.key)
        losses.append(metrics["loss"])
    trainer = make_trainer([member])
    np.testing.assert_allclose(train(trainer, 4), losses, rtol=1e-4)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3), trainer.state.variables, state.variables)
    assert metrics["learning_rate"] == pytest.approx(0.03 * 0.125 / 0.9)


def test_a_short_training_learns_and_its_statistics_are_the_datas(loader):
    genome, dataset = UNET.with_recipe(rotation=0, shift=0, zoom=0, jitter=0), loader.dataset
    trainer = make_trainer([make_member(genome, loader)])
    losses = train(trainer, 60)
    (variables,) = trainer.compute_variables()
    assert losses[-1] < losses[0] / 3
    assert Evaluator(loader, "dice").score(genome, variables).value > 0.95
    images = np.stack([dataset.image(row) for row in dataset.indices("train")])
    images = (images - dataset.schema.mean[0]) / dataset.schema.std[0]
    stored, measured = (jax.jit(Network(genome).apply, static_argnums=2)(variables, images, t) for t in (False, True))
    assert np.abs(stored - measured).mean() < 0.05 * np.abs(stored).mean()


def test_frozen_statistics_stay_while_the_weights_move(loader):
    trainer = make_trainer([make_member(UNET, loader)])
    train(trainer, 10)
    (before,) = trainer.compute_variables()
    trainer.freeze_batch_norm()
    train(trainer, 3)
    (after,) = trainer.compute_variables()
    jax.tree.map(np.testing.assert_array_equal, before["batch_stats"], after["batch_stats"])
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, before["params"], after["params"])))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_checkpoint_continues_bitwise_identically(loader, is_frozen):
    first, second = (make_trainer([make_member(UNET, loader)]) for _ in range(2))
    train(first, 5, 0, 0.6)
    if is_frozen:
        first.freeze_batch_norm()
    second.restore(first.get_checkpoints(), is_frozen)
    np.testing.assert_array_equal(train(first, 3, 0.6, 1), train(second, 3, 0.6, 1))


def test_other_hyperparameters_compile_nothing(loader):
    train(make_trainer([make_member(UNET, loader)]), 2)
    changes = {"learning_rate": 0.1, "weight_decay": 0.3, "zoom": 0.5, "flips": "all", "schedule": "constant"}
    with record_compilations() as names:
        trainer = make_trainer([make_member(UNET.with_recipe(**changes, dropout=0.1, balance=False), loader)])
        train(trainer, 7)
    assert not names


def test_streaming_gives_the_resident_result(loader):
    streamed_loader = TrainLoader(loader.dataset, ImageBuffer(loader.dataset, streamed=True))
    resident, streamed = (make_trainer([make_member(UNET, each)]) for each in (loader, streamed_loader))
    np.testing.assert_allclose(train(streamed, 10), train(resident, 10), rtol=1e-3)
    compare = functools.partial(np.testing.assert_allclose, atol=5e-3)
    jax.tree.map(compare, streamed.compute_variables(), resident.compute_variables())


def test_the_least_recently_used_executable_is_evicted(monkeypatch):
    monkeypatch.setattr(compilation, "_executables", type(compilation._executables)())
    monkeypatch.setattr(compilation, "MAX_EXECUTABLES", 2)
    futures = [compilation.compile_async(jax.numpy.sin, np.zeros(size, "f4")) for size in (1, 2, 1, 3, 1, 2)]
    assert futures[0] is futures[2] is futures[4]
    assert futures[1] is not futures[5]
    assert futures[5].result()(np.zeros(2, "f4")).shape == (2,)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_rare_class_trains(precision):
    loader = TrainLoader(make_spots(positive_fraction=0.1))
    trainer = make_trainer([make_member(CLASSIFIER, loader)], options=ExecutionOptions(precision))
    train(trainer, 80)
    assert Evaluator(loader, "auc").score(CLASSIFIER, *trainer.compute_variables()).value > 0.95


def test_a_teacher_moves_the_targets_halfway(loader):
    key, config = jax.random.key(0), TrainConfig.from_genome(UNET, loader.task, loader.image_shape).batch
    variables, augmentation = init_variables(key, UNET), Hyperparameters.from_recipe(UNET.recipe).augmentation
    data, sample = (
        TrainData(loader.buffer.resident_images, None, loader.split),
        jax.jit(sample_microbatch, static_argnums=0),
    )
    plain = sample(config, data, augmentation, key, 0, 0)
    distilled = sample(config, data._replace(teacher=Teacher(UNET.nodes, variables)), augmentation, key, 0, 0)
    predictions = jax.nn.sigmoid(jax.jit(Network(UNET).apply)(variables, plain.images))
    np.testing.assert_allclose(distilled.targets, (plain.targets + predictions) / 2, atol=1e-4)
