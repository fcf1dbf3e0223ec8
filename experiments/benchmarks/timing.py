"""Times our training steps and trials, and interleaves measurements so that machine noise affects all alike."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor

import jax

from medsearch_jax.genome import Genome
from medsearch_jax.model import init_variables, runtime
from medsearch_jax.search import Trial
from medsearch_jax.search.rounds import COMPILE_AHEAD_POPULATIONS
from medsearch_jax.search.trial_io import GenomeWithVariables, TrialInput, TrialOutput
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.training.loader import TrainLoader
from medsearch_jax.training.trainer import ExecutionOptions, Member, Trainer

Timer = Callable[[], float]  # Runs a workload, and returns its seconds.


def make_step_timer(
    loader: TrainLoader, genome: Genome, step_count: int, options: ExecutionOptions | None = None
) -> Timer:
    """Compiles `genome`, and returns a timer that takes `step_count` more steps and returns the seconds of one."""
    key = jax.random.key(0)
    trainer = Trainer([Member(genome, loader, key)], options or ExecutionOptions())
    trainer.initialize([init_variables(key, genome)])

    def time_step() -> float:
        start_time = time.perf_counter()
        trainer.begin_segment(step_count)
        trainer.run_segment()
        return (time.perf_counter() - start_time) / step_count

    return time_step


def run_round(
    runner: TrialRunner, trials: Iterable[Trial], parent: GenomeWithVariables | None = None
) -> Iterator[TrialOutput]:
    """Runs trials one by one while the next ones compile in the background, as a round of a search does.

    Args:
      runner: where the trials run.
      trials: consumed lazily, at most `COMPILE_AHEAD_POPULATIONS` ahead.
      parent: the network whose weights all trials inherit through their edits, or None for random weights.
    """
    unannounced, announced = enumerate(trials), collections.deque[TrialInput]()
    while True:
        for index, trial in itertools.islice(unannounced, COMPILE_AHEAD_POPULATIONS - len(announced)):
            runner.compile([trial])
            announced.append(
                TrialInput(index, trial, jax.device_get(jax.random.key_data(jax.random.key(index))), parent)
            )
        if not announced:
            return
        yield from runner.run([announced.popleft()])


def measure_interleaved(timers: Mapping[str, Timer], round_count: int) -> dict[str, float]:
    """Calls the timers in round-robin order, and returns each one's median. A first, warm-up round is discarded.

    >>> measure_interleaved({"a": iter([9.0, 1.0, 5.0, 2.0]).__next__}, round_count=3)
    {'a': 2.0}
    """
    _, *rounds = ({name: timer() for name, timer in timers.items()} for _ in range(1 + round_count))
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in timers}


def configure_cold_cache(directory: str) -> None:
    """Configures this process as a search does, with its compilation cache in the empty `directory`."""
    os.environ["XDG_CACHE_HOME"] = directory
    jax.config.update("jax_compilation_cache_dir", None)
    runtime.configure()


@contextlib.contextmanager
def start_cold_process() -> Iterator[ProcessPoolExecutor]:
    """Yields an executor with one new process, whose compilation cache starts empty."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, context, configure_cold_cache, (directory,)) as pool,
    ):
        yield pool
