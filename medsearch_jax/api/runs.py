"""Searches and trainings, from the data to a finished workdir."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from medsearch_jax.api import outputs
from medsearch_jax.api.request import Request
from medsearch_jax.api.spatial_rank import prepare_dataset
from medsearch_jax.data import Dataset, load
from medsearch_jax.model import Model, runtime
from medsearch_jax.search.decision_log import DecisionLog
from medsearch_jax.search.driver import SearchDriver
from medsearch_jax.search.ray_workers import RayWorkers, disable_gpu_preallocation
from medsearch_jax.search.run_state import Interrupted, Progress
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.search.workers import LocalWorkers
from medsearch_jax.settings import Settings
from medsearch_jax.store import files
from medsearch_jax.store.models import load_model
from medsearch_jax.store.records import read_run
from medsearch_jax.store.workdir import open_workdir
from medsearch_jax.training.trainer import ExecutionOptions

PathLike = str | os.PathLike[str]
PACKAGES = ("medsearch_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class Run:
    """A workdir that holds a result."""

    workdir: Path

    @property
    def result(self) -> dict[str, Any]:
        """The content of result.json."""
        return files.read_json(Path(self.workdir) / "result.json")

    @property
    def best(self) -> Model:
        return load_model(Path(self.workdir) / "best")

    @property
    def front(self) -> list[tuple[float, Model]]:
        """Each point of the quality-size front as its validation score and model, smallest first."""
        return [(point["score"], load_model(Path(self.workdir) / point["path"])) for point in self.result["front"]]


def run_search(data: Dataset | PathLike, workdir: PathLike, **options: Any) -> Run:
    """Searches for a network, or resumes the search that the workdir holds.

    Options are the flags of `medsearch search`, by name. `strategy` may also be a `Strategy` class,
    `genome` a `Genome`, and `operators` may hold `Morphism`s.
    """
    return execute("search", data, workdir, **options)


def run_training(data: Dataset | PathLike, workdir: PathLike, genome: Any, **options: Any) -> Run:
    """Trains one network: a `Genome`, a name or a .json file. Options are the flags of `medsearch train`."""
    return execute("train", data, workdir, genome=genome, **options)


def execute(
    command: str,
    data: Dataset | PathLike,
    workdir: PathLike,
    *,
    cache_dir: PathLike | None = None,
    ray_address: str | None = None,
    decisions: Mapping[str, Any] | None = None,
    started: float | None = None,
    observe: Callable[[Progress], None] = lambda _: None,
    say: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> Run:
    """Runs `search` or `train`. After Ctrl-C or SIGTERM, saves the best model so far and raises KeyboardInterrupt.

    Args:
      command: `search` or `train`.
      data: a loaded data set, or what `--data` takes.
      workdir: a new directory, or one to resume.
      cache_dir: where to keep decoded pixels, in place of the workdir.
      ray_address: a Ray cluster to run the search's trials on.
      decisions: an earlier run's logged decisions, to repeat it.
      started: the `time.monotonic()` from which the budget counts. By default, now.
      observe: is given the progress.
      say: is given the notes about the data.
      **options: fields of `Settings`, `DataOptions` and the strategy's `Options`.
    """
    start_time = time.monotonic() if started is None else started
    if ray_address:
        disable_gpu_preallocation()
    runtime.configure()
    command = (decisions or {}).get("command", command)  # So `search` repeats a training too.
    request = Request.parse(command, data, options)
    with open_workdir(Path(workdir)) as directory:
        directory.check_resumable(command, request.flags, request.stop_limits)
        cache_directory = Path(cache_dir or directory.path / "cache")
        dataset = data if isinstance(data, Dataset) else load(data, request.data_options, cache_dir=cache_directory)
        spatial_rank = request.choose_spatial_rank(dataset)
        dataset = prepare_dataset(dataset, spatial_rank, cache_directory)
        for note in dataset.notes:
            say(note)
        strategy = request.make_strategy(dataset, spatial_rank)
        runner = _make_runner(dataset, request.settings, strategy.get_default_fitness(), spatial_rank)
        workers = RayWorkers(runner, ray_address) if ray_address else LocalWorkers(runner)
        genome = strategy.brief.genome
        directory.start_run(_describe_run(request, runner, genome.digest if genome else ""))
        records = read_run(directory.path)
        previous_seconds = max(
            [(records.result or {}).get("seconds", 0), *(trial["clock"] for trial in records.trials)]
        )
        with _stop_on_signals() as stop_event:
            decision_log = DecisionLog(directory.journal, start_time, previous_seconds, decisions)
            driver = SearchDriver(strategy, runner, directory, decision_log, workers, stop_event.is_set, observe)
            try:
                driver.run()
            except Interrupted:
                outputs.write_run_outputs(driver.run_state, request, finished=False)
                raise KeyboardInterrupt from None
            outputs.write_run_outputs(driver.run_state, request, finished=True)
    return Run(Path(workdir))


def _make_runner(dataset: Dataset, settings: Settings, default_fitness: str, spatial_rank: int) -> TrialRunner:
    options = ExecutionOptions(settings.precision, settings.steps_per_dispatch, settings.gpu_kernels)
    folds = dataset.folds(settings.folds) if settings.folds else ()
    return TrialRunner(dataset, settings.fitness or default_fitness, options, folds, spatial_rank)


def _describe_run(request: Request, runner: TrialRunner, genome_digest: str) -> dict[str, Any]:
    dataset = runner.dataset
    return {
        "command": request.command,
        "settings": request.flags,
        "totals": request.stop_limits,
        "fingerprint": hashlib.sha256((dataset.fingerprint + genome_digest).encode()).hexdigest()[:32],
        "fitness": runner.fitness,
        "data": dataset.summary(),
        "notes": list(dataset.notes),
        "versions": {"python": platform.python_version()} | {p: importlib.metadata.version(p) for p in PACKAGES},
        "device": jax.devices()[0].device_kind,
    }


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event. A second has its usual effect."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()  # No other thread may set handlers.
    previous_handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread
    }

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        stop_event.set()
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, on_signal)
    try:
        yield stop_event
    finally:
        restore_handlers()
