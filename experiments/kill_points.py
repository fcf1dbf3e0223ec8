"""Fault injection: kills searches with SIGKILL at random points, resumes them, and compares their outputs.

    python -m experiments.kill_points --points=30

Half of the kills come at a random time. The others come just before a random write, rename or deletion in the
workdir, since those are brief and a timer would seldom hit them.
"""

import contextlib
import io
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags, logging

from medsearch_jax.cli import main as command
from medsearch_jax.search import trial_training
from medsearch_jax.store.models import load_model
from tests.fixtures import generated

TIMING_KEYS = ("seconds", "busy_seconds", "clock", "latency_ms")
SEARCH_FLAGS = ("--trials=5", "--epochs=1", "--final_epochs=4", "--max_params=700")
POPULATION_FLAGS = ("--population=3", "--survivors=2")
STRATEGY_FLAGS = {"hill_climb": ("--children=2",), "genetic": POPULATION_FLAGS, "random": POPULATION_FLAGS}
MUTATING_AUDIT_EVENTS = ("os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
MAX_KILL_FRACTION = 0.6  # A kill comes within this fraction of a whole run, so that a few in a row cover all of it.


def read_outputs(workdir: Path) -> dict[str, Any]:
    """Returns all of a run's outputs but its timings. Loading a model checks its weights against the checksum."""
    lines = [(workdir / "result.json").read_text(), *(workdir / "trials.jsonl").read_text().splitlines()]
    model_paths = [workdir / "best", *sorted((workdir / "front").iterdir())]
    return {
        "records": [
            {key: value for key, value in json.loads(line).items() if key not in TIMING_KEYS} for line in lines
        ],
        "models": [(load_model(path).params, (path / "model.json").read_text()) for path in model_paths],
        "splits": (workdir / "splits.csv").read_text(),
    }


def _run_command(arguments: Sequence[str], workdir: Path, kill_seconds: float, kill_mutation: int) -> None:
    """Runs the command with a checkpoint after every segment, and kills it at a time or a file system mutation."""
    trial_training.CHECKPOINT_INTERVAL_SECONDS = 0
    mutation_count, start_time = 0, time.monotonic()

    def kill_process() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def on_audit_event(event: str, details: tuple[Any, ...]) -> None:
        nonlocal mutation_count
        is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in MUTATING_AUDIT_EVENTS) and f"{workdir}{os.sep}" in str(details[0]):
            mutation_count += 1
            if mutation_count == kill_mutation:
                kill_process()

    sys.addaudithook(on_audit_event)
    timer = threading.Timer(kill_seconds, kill_process)
    timer.daemon = True
    if kill_seconds:
        timer.start()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        command.main([*arguments, f"--workdir={workdir}"])
    timer.cancel()
    workdir.with_suffix(".json").write_text(json.dumps([time.monotonic() - start_time, mutation_count]))


def run_in_process(
    arguments: Sequence[str],
    workdir: Path,
    kill_seconds: float = 0,
    kill_mutation: int = 0,
    start_method: str = "forkserver",
) -> bool:
    """Runs the command in a new process, and returns whether it was killed. A fork has done the imports already."""
    multiprocessing.set_forkserver_preload(["medsearch_jax.api.runs"])
    context: Any = multiprocessing.get_context(start_method)
    process = context.Process(target=_run_command, args=(arguments, workdir, kill_seconds, kill_mutation))
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"The command failed on {workdir}.")
    return process.exitcode != 0


def check_recovery(
    arguments: Sequence[str], directory: Path, kill_count: int, kills_per_run: int, rng: random.Random
) -> bool:
    """Returns whether runs that are killed `kill_count` times in all end with the outputs of an uninterrupted one."""
    run_in_process(arguments, directory / "reference", start_method="spawn")
    run_seconds, mutation_count = json.loads((directory / "reference.json").read_text())
    expected, is_identical = read_outputs(directory / "reference"), True
    while kill_count:
        workdir = Path(tempfile.mkdtemp(dir=directory))
        for _ in range(min(kill_count, kills_per_run)):
            fraction = MAX_KILL_FRACTION * (1 - rng.random())
            kill_point = (fraction * run_seconds, 0) if kill_count % 2 == 0 else (0, 1 + int(fraction * mutation_count))
            if not run_in_process(arguments, workdir, *kill_point):
                run_seconds *= 0.5  # The reference run may have spent most of its time compiling.
                break
            kill_count -= 1
            print(f"  killed {_describe_stage(workdir)}", flush=True)
        else:
            run_in_process(arguments, workdir)
        is_identical &= read_outputs(workdir) == expected
    return is_identical


def _describe_stage(workdir: Path) -> str:
    journal = workdir / "journal.jsonl"
    if not journal.exists():
        return "before the search"
    if any(workdir.glob("*best*")):
        return "while writing the outputs"
    return "in the final trainings" if "finish" in journal.read_text() else "in the search"


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    options, has_failed = flags.FLAGS, False
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, strategy in enumerate(options.strategies):
            directory = Path(temporary_directory) / strategy
            data = (generated.write_labels if index % 2 else generated.write_masks)(directory / "data")
            arguments = ["search", f"--data={data}", f"--strategy={strategy}", *SEARCH_FLAGS]
            arguments += STRATEGY_FLAGS.get(strategy, ())
            kill_count = len(range(index, options.points, len(options.strategies)))
            is_identical = check_recovery(arguments, directory, kill_count, options.kills_per_run, rng)
            print(f"{strategy}: {kill_count} kills, {'bitwise identical' if is_identical else 'DIFFERENT'}", flush=True)
            has_failed |= not is_identical
    sys.exit(has_failed)


if __name__ == "__main__":
    flags.DEFINE_integer("points", 30, "Kills in all.", lower_bound=1)
    flags.DEFINE_integer("kills_per_run", 4, "Kills of one run before it may finish.", lower_bound=1)
    flags.DEFINE_list("strategies", "pareto,hill_climb,genetic,random", "These alternate between the two tasks.")
    flags.DEFINE_integer("seed", 0, "Seeds the kill points.")
    app.run(main)
