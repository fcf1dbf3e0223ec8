"""The files and the protocol of the baseline drivers. These tests need none of their frameworks."""

import ast
import itertools
import json
import sys
from unittest import mock

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from experiments import commands
from experiments.benchmarks import baselines, spaces, timing, workloads
from medsearch_jax.data import from_arrays
from medsearch_jax.errors import UserError
from medsearch_jax.genome import from_json
from medsearch_jax.networks import named_genome
from medsearch_jax.search.rounds import COMPILE_AHEAD_POPULATIONS
from third_party import exchange


@pytest.mark.parametrize("segmentation", [True, False])
def test_baselines_get_our_split_and_normalization(segmentation, tmp_path):
    dataset = workloads.make_discs(16, segmentation=segmentation)
    splits = exchange.read_splits(baselines.write_arrays(dataset, tmp_path / "data.npz"))
    assert {name: len(split.images) for name, split in splits.items()} == {"train": 32, "val": 8, "test": 8}
    val, schema, row = splits["val"], dataset.schema, dataset.indices("val")[1]
    np.testing.assert_allclose(val.images[1], (dataset.image(row) - schema.mean[0]) / schema.std[0], atol=1e-5)
    np.testing.assert_array_equal(val.targets[1, ..., 0], dataset.mask(row) if segmentation else [[1]])
    assert val.segmentation == segmentation
    assert [exchange.compute_score(sign * (val.targets - 0.5), val) for sign in (1, -1, np.nan)] == [1, 0, 0]


def test_data_that_the_drivers_do_not_support_is_rejected(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (30, 8, 8), np.uint8)
    with pytest.raises(UserError, match="two classes"):
        baselines.write_arrays(from_arrays(images, labels=np.arange(30) % 3), tmp_path / "data.npz")


def test_baseline_batches_cover_whole_epochs():
    rows = np.array(list(itertools.islice(exchange.iterate_batch_rows(row_count=6, batch_size=4, seed=0), 3)))
    assert rows.shape == (3, 4) and np.bincount(rows.ravel()).tolist() == [2] * 6


def test_optuna_can_reach_a_published_network():
    space = spaces.make_ga_unet_space(channel_count=1)
    genome = from_json(space["genomes"][json.dumps([5, 8, 5, "elu", "max", False, False])])
    assert genome.nodes == named_genome("ga_unet_lung").nodes
    assert len(space["genomes"]) == np.prod([len(values) for values in space["architecture"].values()])


def test_optunas_compact_networks_fill_the_size_limit():
    space = spaces.make_compact_space(segmentation=True, channel_count=1, side=32, max_params=7600)
    sizes = [from_json(genome).params for genome in space["genomes"].values()]
    assert 0.9 * 7600 < max(sizes) <= 7600


def test_a_driver_scores_the_requested_splits(monkeypatch, tmp_path):
    class ConstantTrainer:
        parameter_count = 1

        def __init__(self, genome, train):
            pass

        def compute_logits(self, images):
            return np.ones(images.shape)

    calls, dataset = {}, workloads.make_discs(16)
    monkeypatch.setattr(exchange, "serve", calls.update)
    exchange.serve_trainer(ConstantTrainer)
    genome = baselines.write_genome(named_genome("ga_unet_lung"), tmp_path)
    assert calls["build"]("run", genome, baselines.write_arrays(dataset, tmp_path / "data.npz")) == 1
    fractions = [np.mean([dataset.mask(row) for row in dataset.indices(split)]) for split in ("test", "val")]
    assert fractions[0] != fractions[1]
    assert calls["finish"]("run", ["test", "val"]) == pytest.approx(
        [2 * fraction / (1 + fraction) for fraction in fractions]
    )


def test_the_drivers_auc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    logits, labels = rng.integers(0, 5, (50, 1, 1, 1)), rng.integers(0, 2, (50, 1, 1, 1))
    expected = roc_auc_score(labels.ravel(), logits.ravel())
    assert exchange.compute_score(logits, exchange.Split(logits, labels)) == pytest.approx(expected)


def test_a_driver_that_exits_is_reported():
    with baselines.start_driver("third_party.missing_driver", sys.executable) as call:
        for _ in range(2):  # The second call writes to a closed pipe.
            with pytest.raises(UserError, match="exited with status 1 during 'build'"):
                call("build")


def test_a_round_compiles_a_bounded_number_of_trials_ahead():
    runner, trial_count = mock.Mock(), COMPILE_AHEAD_POPULATIONS + 3
    runner.run.side_effect = lambda inputs: [(inputs[0].trial, runner.compile.call_count)]
    expected = [(index, min(index + COMPILE_AHEAD_POPULATIONS, trial_count)) for index in range(trial_count)]
    assert list(timing.run_round(runner, range(trial_count))) == expected


def test_the_drivers_have_python_3_12_syntax():
    paths = list((commands.ROOT / "third_party").rglob("*.py"))
    assert paths and all(ast.parse(path.read_text(), feature_version=(3, 12)) for path in paths)
