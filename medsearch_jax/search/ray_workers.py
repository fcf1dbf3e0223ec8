"""Runs a search's trials as tasks on a Ray cluster."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from medsearch_jax.data import Dataset
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.search.protocol import Trial
from medsearch_jax.search.trial_io import TrialInput, TrialOutput
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.training.trainer import ExecutionOptions

MAX_ATTEMPTS = 2
POLL_SECONDS = 0.5

_worker_runners: dict[Any, TrialRunner] = {}


def disable_gpu_preallocation() -> None:
    """Makes JAX allocate GPU memory on demand, unless the user has set that. It must precede the first computation.

    The driver and a worker can share a GPU, and by default each would claim 75% of its memory.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class RayWorkers:
    """Each population as a Ray task: on a GPU of its own or, where the cluster has none, on a CPU."""

    def __init__(self, runner: TrialRunner, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise UserError("--ray_address needs Ray. Install it: pip install 'medsearch_jax[ray]'.") from None
        try:
            ray.init(address, ignore_reinit_error=True, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"No Ray cluster responds at --ray_address={address}: {error}") from None
        resources = ray.cluster_resources()
        self.worker_count = max(1, int(resources.get("GPU") or resources.get("CPU", 1)))
        # With max_calls=0, a GPU worker and its executables outlive a task. With any max_retries but 0, Ray would
        # retry a task that its memory monitor kills without limit, so `run` does the retrying.
        self._task = ray.remote(num_gpus=int("GPU" in resources), max_calls=0, max_retries=0)(_run_remotely)
        self._shared_arguments = (
            ray.put(runner.dataset),
            runner.fitness,
            runner.options,
            runner.loader.examples.spatial_rank,
        )

    def compile(self, trials: Sequence[Trial], teacher: Genome | None) -> None:
        """Does nothing: each worker compiles its own task."""

    def run(
        self, populations: Sequence[Sequence[TrialInput]], should_stop: Callable[[], bool]
    ) -> Iterator[list[TrialOutput]]:
        import ray

        worker_errors = (
            ray.exceptions.WorkerCrashedError,
            ray.exceptions.NodeDiedError,
            ray.exceptions.OutOfMemoryError,
        )
        tasks = [self._task.remote(*self._shared_arguments, inputs) for inputs in populations]
        try:
            for index, inputs in enumerate(populations):
                for attempt in range(MAX_ATTEMPTS):
                    if attempt:
                        tasks[index] = self._task.remote(*self._shared_arguments, inputs)
                    while not ray.wait([tasks[index]], timeout=POLL_SECONDS)[0]:
                        if should_stop():
                            return
                    try:
                        outputs = ray.get(tasks[index])
                        break
                    except worker_errors as error:
                        outputs = [TrialOutput(error=f"its worker was lost twice ({type(error).__name__})")] * len(
                            inputs
                        )
                yield outputs
        finally:
            for task in tasks:
                ray.cancel(task)


def _run_remotely(
    dataset: Dataset, fitness: str, options: ExecutionOptions, spatial_rank: int, inputs: Sequence[TrialInput]
) -> list[TrialOutput]:
    """Runs in a worker, which keeps the data on its device from one task to the next."""
    disable_gpu_preallocation()
    cache_key = (dataset.fingerprint, dataset.schema, fitness, options, spatial_rank)
    if cache_key not in _worker_runners:
        _worker_runners.clear()
        _worker_runners[cache_key] = TrialRunner(dataset, fitness, options, spatial_rank=spatial_rank)
    return _worker_runners[cache_key].run(inputs)
