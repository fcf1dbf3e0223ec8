"""Where a search's trials run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from medsearch_jax.genome import Genome
from medsearch_jax.search.protocol import Trial
from medsearch_jax.search.trial_io import TrialInput, TrialOutput
from medsearch_jax.search.trial_runner import TrialRunner


class Workers(Protocol):
    """Runs populations of trials, `worker_count` at a time."""

    worker_count: int

    def compile(self, trials: Sequence[Trial], teacher: Genome | None) -> None:
        """Announces a population that will run soon, so that it can compile in the background."""

    def run(
        self, populations: Sequence[Sequence[TrialInput]], should_stop: Callable[[], bool]
    ) -> Iterator[list[TrialOutput]]:
        """Yields each population's outputs, in order. It may end early once `should_stop` is true."""


class LocalWorkers:
    """One population after another, on this process's device."""

    worker_count = 1

    def __init__(self, runner: TrialRunner) -> None:
        self._runner = runner

    def compile(self, trials: Sequence[Trial], teacher: Genome | None) -> None:
        self._runner.compile(trials, teacher)

    def run(
        self, populations: Sequence[Sequence[TrialInput]], should_stop: Callable[[], bool]
    ) -> Iterator[list[TrialOutput]]:
        return (self._runner.run(inputs, should_stop) for inputs in populations)
