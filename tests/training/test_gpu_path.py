"""The properties of the fused, vmapped step that a GPU runs, checked on the host."""

import functools
import threading

import jax
import numpy as np
import pytest

from experiments.benchmarks.workloads import make_discs
from medsearch_jax.genome.op import OP_REGISTRY
from medsearch_jax.model import make_variable_template
from medsearch_jax.morphisms import inflate_genome
from medsearch_jax.networks.compact import Design, compact_classifier
from medsearch_jax.training import streaming
from medsearch_jax.training.batches import TrainData
from medsearch_jax.training.config import Hyperparameters, TrainConfig
from medsearch_jax.training.executors import train_steps
from medsearch_jax.training.loader import ImageBuffer, TrainLoader
from medsearch_jax.training.state import Segment, create_train_state
from medsearch_jax.training.trainer import ExecutionOptions
from tests.model import samples as model_samples
from tests.training.samples import make_member, make_spots, make_squares, make_trainer, record_compilations, train

GENOME = compact_classifier(Design(1, (4,)), 1, 1).with_recipe(parts=1, batch_size=8)
FUSED = ExecutionOptions(steps_per_dispatch=50)
MEMBER_COUNT = 16

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-4)


@pytest.fixture(scope="module")
def loader():
    return TrainLoader(make_spots())


def make_population(loader, member_count=MEMBER_COUNT):
    """Members that differ in their recipe, seed and fold."""
    folds = [TrainLoader(fold, loader.buffer) for fold in loader.dataset.folds(3)]
    return [
        make_member(
            GENOME.with_recipe(learning_rate=0.02 / (1 + i), zoom=0.1 * (i % 4), flips="all" if i % 2 else "none"),
            folds[i % 3],
            seed=i,
        )
        for i in range(member_count)
    ]


def test_a_population_is_one_executable_and_each_member_ends_as_it_would_alone(loader):
    members = make_population(loader)
    with record_compilations() as names:
        population = make_trainer(members, options=FUSED)
        loss_sums = np.concatenate([train(population, 2, 0, 0.4), train(population, 3, 0.4, 1)]).sum(0)
        variables = population.compute_variables()
    assert sum("train_steps" in name for name in names) == 1
    for member, loss_sum, member_variables in zip(members, loss_sums, variables, strict=True):
        alone = make_trainer([member])
        assert_close(loss_sum, train(alone, 5).sum())
        jax.tree.map(assert_close, member_variables, *alone.compute_variables())


def test_a_segment_takes_one_dispatch_for_50_steps_and_no_transfer(loader):
    population = make_trainer(make_population(loader), options=FUSED)
    for step_count, dispatch_count in ((50, 1), (70, 2)):
        population.begin_segment(step_count)
        with jax.transfer_guard("disallow_explicit"), record_compilations() as names:
            loss_sums = population.run_segment()
        assert (len(loss_sums), names) == (dispatch_count, [])
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(population.state))
    assert population.state.step.tolist() == [120] * MEMBER_COUNT


def test_a_stop_ends_after_a_whole_dispatch_and_a_checkpoint_continues_bitwise_identically(loader):
    first, second = (make_trainer(make_population(loader), options=FUSED) for _ in range(2))
    first.begin_segment(70)
    assert (len(first.run_segment(lambda: True)), first.step) == (1, 50)
    second.restore(first.get_checkpoints(), is_frozen=False)
    np.testing.assert_array_equal(train(first, 4), train(second, 4))


def test_a_streamed_population_loads_a_chunk_ahead_on_another_thread(loader, monkeypatch):
    loads, load = [], streaming.ImageStream._load

    def record_load(self, first_step, params):
        loads.append((first_step, threading.current_thread() is threading.main_thread()))
        return load(self, first_step, params)

    monkeypatch.setattr(streaming.ImageStream, "_load", record_load)
    members = make_population(TrainLoader(loader.dataset, ImageBuffer(loader.dataset, streamed=True)), 2)
    streamed = make_trainer(members, options=ExecutionOptions(steps_per_dispatch=3))
    loss_sums = np.concatenate([train(streamed, 2, 0, 0.4), train(streamed, 3, 0.4, 1)])
    streaming._prefetch_pool.submit(bool).result()
    assert loads == [(0, False), (3, False), (6, False)]
    assert_close(loss_sums.sum(0), [train(make_trainer([member]), 5).sum() for member in make_population(loader, 2)])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_step_of_every_op_lowers_for_cuda_without_cpu_kernels(precision, loader):
    volumes = make_discs(8, spatial_rank=3)
    cases = [
        (model_samples.build_genome_with_every_op(1, 1), TrainLoader(make_squares())),
        (model_samples.build_genome_with_every_op(1, 1, 2), loader),
        (inflate_genome(model_samples.build_genome_with_every_op(1, 1)), TrainLoader(volumes, spatial_rank=3)),
    ]
    builtin_ops = {op for op in OP_REGISTRY.values() if op.__module__.startswith("medsearch_jax.")}
    assert {type(node.op) for genome, _ in cases for node in genome.nodes} == builtin_ops
    for genome, case_loader in cases:
        config = TrainConfig.from_genome(
            genome.with_recipe(optimizer="muon"), case_loader.task, case_loader.image_shape, precision
        )
        values = (make_variable_template(genome), Hyperparameters.from_recipe(genome.recipe), Segment.create(range(50)))
        state = jax.eval_shape(functools.partial(create_train_state, config), *values)
        data = TrainData(case_loader.buffer.resident_images, case_loader.buffer.labels, case_loader.split)
        traced = jax.jit(functools.partial(train_steps, max_step_count=50)).trace(state, data, jax.random.key(0))
        module = traced.lower(lowering_platforms=("cuda",)).as_text()
        convolutions = [line for line in module.splitlines() if "stablehlo.convolution" in line]
        assert any("feature_group_count = 3" in line for line in convolutions)  # The depthwise one, as cuDNN takes it.
        assert all(line.endswith({"float32": "xf32>", "bfloat16": "xbf16>"}[precision]) for line in convolutions)
        assert "scatter" not in module  # Deterministic GPU kernels reject or serialize it.
        assert "custom_call" not in module.replace("custom_call @cu_threefry", "")
