"""The main results table's arithmetic and resuming, and its random control."""

import json
import sys

import jax
import pytest

from experiments import commands, headline
from experiments.random_compact import RandomCompact
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Task
from medsearch_jax.search import ComputeBudget, Result, SearchContext
from medsearch_jax.settings import Settings


def write_run(workdir, val, test, finished=True):
    workdir.mkdir(parents=True)
    result = {"finished": finished, "val": {"dice": val}, "test": {"dice": test}}
    (workdir / "result.json").write_text(json.dumps(result | {"params": 7000, "trials": 9, "seconds": 300}))
    (workdir / "trials.jsonl").write_text('{"busy_seconds": 120}\n' * 2)


def test_the_table_has_medians_of_the_finished_runs(tmp_path):
    for seed, test in enumerate((0.91, 0.99, 0.92)):
        write_run(tmp_path / "lung" / f"search_{seed}", 0.8, test)
    write_run(tmp_path / "lung" / "search_3", 0.1, 0.1, finished=False)
    header, _, line = (line.strip("| ").split(" | ") for line in headline.format_results(tmp_path, False).splitlines())
    row = dict(zip(header, line, strict=True))
    assert (row["Test"], row["Not training"], row["Seeds"]) == ("0.9200 (0.9100 to 0.9900)", "20%", "3")
    val_table = headline.format_results(tmp_path, val_only=True)
    assert "0.8000" in val_table and "0.9" not in val_table


def test_a_finished_run_is_skipped_and_a_failure_is_reported(tmp_path):
    failing_command = [sys.executable, "-c", "raise SystemExit('the cause')"]
    write_run(tmp_path / "done", 0.8, 0.9)
    commands.run_to_completion(failing_command, tmp_path / "done")
    with pytest.raises(UserError, match=r"new\.log:\nthe cause"):
        commands.run_to_completion(failing_command, tmp_path / "new")


def test_commands_get_an_empty_compilation_cache(tmp_path):
    commands.time_command(
        [sys.executable, "-c", "import os; print(os.listdir(os.getenv('XDG_CACHE_HOME')))"], tmp_path / "log"
    )
    assert (tmp_path / "log").read_text() == "[]\n"


@pytest.mark.parametrize("segmentation", [True, False])
def test_the_random_control_satisfies_the_limit_and_continues_its_best_trial(segmentation):
    context = SearchContext(Task(segmentation), 1, (64, 64), 100, 8.0, Settings(max_params=5000))
    strategy, budget = RandomCompact(context), ComputeBudget(80.0, 2.0, 200.0)
    state, genomes = strategy.init(jax.random.key(0)), []
    for index, score in enumerate((0.5, 0.9, 0.7, 0.6)):
        (trial,), state = strategy.ask(jax.random.key(index), state, budget)
        state = strategy.tell(state, [Result(index, trial, score)])
        genomes.append(trial.genome)
        assert trial.genome.params <= 5000 and not trial.inherit
        assert trial.steps * context.estimate_step_cost(trial.genome) == pytest.approx(state.trial_cost, rel=0.05)
    (final,) = strategy.finish(state, state.best, budget)
    assert len(set(genomes)) == 4
    assert (final.genome, final.parent, final.inherit, strategy.needs(state)) == (genomes[1], 1, True, [1])
