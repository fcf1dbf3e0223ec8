"""Bitwise identical outputs from a seed, a replay or a moved workdir; and raised stop limits."""

import shutil
from unittest import mock

import pytest

from experiments.kill_points import read_outputs
from medsearch_jax.api import outputs
from medsearch_jax.search.trial_runner import TrialRunner
from tests.fixtures.harness import run_medsearch, read_result, read_trials


def test_the_seed_determines_the_outputs(search, reference_run, tmp_path):
    search(tmp_path / "same")
    search(tmp_path / "other", seed=1)
    assert read_outputs(tmp_path / "same") == read_outputs(reference_run)
    assert read_outputs(tmp_path / "other")["models"] != read_outputs(reference_run)["models"]


def test_a_finished_run_is_neither_trained_nor_scored_again_even_if_moved(search, moved_run, tiny_masks, monkeypatch):
    before = (moved_run / "result.json").read_text()
    for module, name in ((outputs, "evaluate_model"), (TrialRunner, "run"), (TrialRunner, "compile")):
        monkeypatch.setattr(module, name, mock.Mock(side_effect=AssertionError))
    data = shutil.copytree(tiny_masks.parent, moved_run.parent / "data") / tiny_masks.name
    assert "Finished: 4 trials" in search(moved_run, data=data)
    assert (moved_run / "result.json").read_text() == before
    assert f"--data={data}\n" in (moved_run / "replay.flags").read_text()
    (moved_run / "report.html").unlink()
    run_medsearch("report", workdir=moved_run)
    assert f"{read_result(moved_run)['test']['dice']:.4f}" in (moved_run / "report.html").read_text()


def test_more_trials_extend_a_run_and_its_replay_alike(search, reference_run, moved_run, tmp_path):
    search(moved_run, trials=6)
    assert read_trials(moved_run)[:5] == read_trials(reference_run)
    assert [trial["stage"] for trial in read_trials(moved_run)[5:]] == ["search", "search", "final"]
    assert (read_result(moved_run)["trials"], read_result(moved_run)["finished"]) == (6, True)
    run_medsearch("search", flagfile=moved_run / "replay.flags", workdir=tmp_path / "replayed")
    run_medsearch("search", flagfile=reference_run / "replay.flags", workdir=tmp_path / "raised", trials=6)
    assert read_outputs(tmp_path / "replayed") == read_outputs(tmp_path / "raised") == read_outputs(moved_run)


def test_a_timed_run_keeps_its_budget_extends_and_replays_at_another_speed(search, clock, tmp_path):
    timed, options = tmp_path / "timed", {"trials": None, "final_epochs": None}
    for seconds in (20, 35):
        search(timed, budget=f"{seconds}s", **options)
        assert 0.6 * seconds < read_result(timed)["seconds"] <= 1.1 * seconds
    assert [trial["stage"] for trial in read_trials(timed)].count("final") == 2
    before = read_outputs(timed)
    search(timed, budget="36s", **options)
    clock.step_seconds /= 50
    run_medsearch("search", flagfile=timed / "replay.flags", workdir=tmp_path / "replayed")
    assert read_outputs(tmp_path / "replayed") == read_outputs(timed) == before


@pytest.mark.parametrize("command", ["train", "search"])
def test_a_training_replays_under_either_command(command, segmentation_run, tmp_path):
    run_medsearch(command, flagfile=segmentation_run / "replay.flags", workdir=tmp_path)
    assert read_outputs(tmp_path) == read_outputs(segmentation_run)


def test_only_needed_weights_are_retained(search, tmp_path):
    search(tmp_path, trials=8)
    retained = {path.name for path in (tmp_path / "state").iterdir()}
    assert "weights-8" in retained
    assert len(retained) <= 3  # The final training's, the strategy's parent's and the best score's.


@pytest.mark.parametrize("strategy", ["genetic", "random", "hill_climb"])
@pytest.mark.parametrize("data", ["tiny_masks", "tiny_labels"])
def test_each_strategy_runs_on_each_task(strategy, data, request, tmp_path):
    small = {"trials": 2, "epochs": 1, "final_epochs": 1, "max_params": 700, "batch_size": 8}
    run_medsearch("search", data=request.getfixturevalue(data), workdir=tmp_path, strategy=strategy, **small)
    assert [trial["error"] for trial in read_trials(tmp_path)] == [None] * 3
    assert read_result(tmp_path)["params"] <= 700
    assert 0 <= read_result(tmp_path)["test"]["auc"] <= 1
