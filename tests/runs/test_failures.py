"""Failed trials, bugs, signals and kills."""

import random
import signal

import jax
import pytest

from experiments import kill_points
from experiments.kill_points import read_outputs
from medsearch_jax import load_model
from medsearch_jax.search import trial_training
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.training.trainer import Trainer
from tests.fixtures.harness import Rates, write_genome_file, run_medsearch, get_error_message, read_result, read_trials


@pytest.fixture
def inject(monkeypatch):
    """Calls `action` once, when a trial has taken so many steps. Returns each segment's (trial id, first step)."""
    train, run_segment = TrialRunner._train, Trainer.run_segment

    def arrange(trial_id=None, step_count=0, action=None):
        segment_starts, trial_ids, pending_actions = [], [None], [action]

        def observe_train(runner, inputs, *arguments):
            trial_ids.append(inputs[0].id)
            return train(runner, inputs, *arguments)

        def observe_segment(trainer, *arguments):
            if trial_ids[-1] is not None:
                segment_starts.append((trial_ids[-1], trainer.step))
                if trial_ids[-1] == trial_id and trainer.step >= step_count and pending_actions:
                    pending_actions.pop()()
            return run_segment(trainer, *arguments)

        monkeypatch.setattr(TrialRunner, "_train", observe_train)
        monkeypatch.setattr(Trainer, "run_segment", observe_segment)
        return segment_starts

    return arrange


def make_raiser(error):
    def raise_error():
        raise error

    return raise_error


@pytest.mark.parametrize("error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GiB")])
def test_running_out_of_memory_is_recorded(error, inject, search, tmp_path):
    inject(1, 0, make_raiser(error))
    search(tmp_path)
    assert [trial["error"] for trial in read_trials(tmp_path)] == [None, "out of memory", None, None, None]
    assert "out of memory" in (tmp_path / "report.html").read_text()


def test_the_memory_check_needs_no_unix_interface(search, tmp_path, monkeypatch):
    monkeypatch.delattr("os.sysconf")
    search(tmp_path, trials=1)
    assert {trial["error"] for trial in read_trials(tmp_path)} == {None}


def test_a_candidate_that_goes_nan_is_recorded(search, tmp_path, monkeypatch):
    def ask(self, *arguments):
        (first, second), state = original_ask(self, *arguments)
        return [first, type(second)(second.genome.with_recipe(learning_rate=1e38), 8)], state

    original_ask = Rates.ask
    monkeypatch.setattr(Rates, "ask", ask)
    search(tmp_path)
    assert ["NaN" in str(trial["error"]) for trial in read_trials(tmp_path)] == [False, True, False, True, False]
    assert read_result(tmp_path)["finished"]


def test_a_failed_final_training_leaves_the_best_candidate(inject, search, tmp_path):
    inject(4, 0, make_raiser(MemoryError()))
    search(tmp_path)
    assert read_trials(tmp_path)[read_result(tmp_path)["best_trial"]]["score"] == max(t["score"] for t in read_trials(tmp_path)[:4])


@pytest.mark.parametrize(("total", "trial_count"), [(3, 3), (500, 20)])
def test_a_run_stops_when_all_fail(total, trial_count, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "run_segment", lambda *_: make_raiser(MemoryError())())
    message = get_error_message("search", workdir=tmp_path, **flags | {"trials": total})
    assert f"Every trial failed ({trial_count} in all): out of memory" in message
    assert "report.html" in run_medsearch("report", workdir=tmp_path)


@pytest.mark.parametrize("error", [ValueError("a bug"), jax.errors.JaxRuntimeError("INTERNAL: a bug")])
def test_a_bug_is_raised(error, inject, search, tmp_path):
    inject(1, 0, make_raiser(error))
    with pytest.raises(type(error), match="a bug"):
        search(tmp_path)
    assert [trial["error"] for trial in read_trials(tmp_path)] == [None]


@pytest.mark.parametrize(("number", "trial", "steps"), [(signal.SIGINT, 3, 1), (signal.SIGTERM, 4, 9)])
def test_a_signal_leaves_a_model_and_a_run_that_resumes(
    number, trial, steps, inject, search, reference_run, tmp_path, capsys
):
    previous_handler = signal.getsignal(number)
    inject(trial, steps, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit, match="130"):
        search(tmp_path)
    assert signal.getsignal(number) == previous_handler
    assert "best model so far" in capsys.readouterr().err
    assert (read_result(tmp_path)["finished"], read_result(tmp_path)["test"], len(read_trials(tmp_path))) == (False, None, trial)
    assert load_model(tmp_path / "best").params == read_result(tmp_path)["params"]
    assert (tmp_path / "report.html").is_file()
    search(tmp_path)
    assert read_outputs(tmp_path) == read_outputs(reference_run)


@pytest.mark.parametrize("steps", [3, 11])
def test_a_final_training_goes_on_from_its_checkpoint(steps, inject, search, reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(trial_training, "CHECKPOINT_INTERVAL_SECONDS", -1)
    inject(4, steps, make_raiser(RuntimeError("crash")))
    with pytest.raises(RuntimeError):
        search(tmp_path)
    assert len(list((tmp_path / "state").glob("checkpoint*"))) == 1
    starts = inject()
    search(tmp_path)
    assert starts[0] == (4, steps)
    assert read_outputs(tmp_path) == read_outputs(reference_run)
    assert not list((tmp_path / "state").glob("checkpoint*"))


def test_a_timed_run_that_crashed_keeps_its_budget_and_replays(clock, inject, tiny_masks, tmp_path, monkeypatch):
    monkeypatch.setattr(trial_training, "CHECKPOINT_INTERVAL_SECONDS", 3)
    resumed, flags = tmp_path / "resumed", {"data": tiny_masks, "genome": write_genome_file(tmp_path), "budget": "20s"}
    inject(0, 30, make_raiser(RuntimeError("crash")))
    with pytest.raises(RuntimeError):
        run_medsearch("train", workdir=resumed, **flags)
    starts = inject()
    run_medsearch("train", workdir=resumed, **flags)
    assert starts[0][1] > 0
    assert read_result(resumed)["seconds"] <= 20
    run_medsearch("train", flagfile=resumed / "replay.flags", workdir=tmp_path / "replayed")
    assert read_outputs(tmp_path / "replayed") == read_outputs(resumed)


def test_a_population_that_runs_out_of_memory_trains_sequentially_within_the_budget(
    clock, tiny_masks, tmp_path, monkeypatch
):
    def train_single(runner, inputs, *arguments):
        return train(runner, inputs, *arguments) if len(inputs) == 1 else make_raiser(MemoryError())()

    train, workdir = TrialRunner._train, tmp_path / "run"
    monkeypatch.setattr(TrialRunner, "_train", train_single)
    genome = write_genome_file(tmp_path)
    run_medsearch("train", data=tiny_masks, workdir=workdir, genome=genome, budget="30s", folds=2, together="vmap")
    first, second = (trial["steps"] for trial in read_trials(workdir) if trial["stage"] == "fold")
    assert first == pytest.approx(second, abs=2)
    assert 20 < read_result(workdir)["seconds"] <= 30


def test_killed_runs_resume_bitwise_identically(tiny_masks, tmp_path):
    strategy_flags = ["--strategy=hill_climb", "--trials=4", "--children=1", "--mutations=1", "--operators=widen"]
    arguments = [
        "search",
        f"--data={tiny_masks}",
        f"--genome={write_genome_file(tmp_path)}",
        "--final_epochs=2",
        *strategy_flags,
    ]
    assert kill_points.check_recovery(arguments, tmp_path, 3, 3, random.Random(0))
