"""What the phases of a run share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from medsearch_jax.errors import UserError
from medsearch_jax.search import choice
from medsearch_jax.search.decision_log import DecisionLog
from medsearch_jax.search.protocol import Result, Strategy
from medsearch_jax.search.time_budget import Throughput
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.search.trial_store import TrialStore
from medsearch_jax.settings import Settings
from medsearch_jax.store.workdir import Workdir


class Interrupted(Exception):
    """The user asked to stop."""


class Progress(NamedTuple):
    """The status of a run.

    Attributes:
      stage: that of the running trial.
      trial_count: the finished search trials.
      elapsed_seconds: over all commands on the workdir.
      completed_fraction: of the budget; without one, of the trials or of this final training.
      seconds_left: of the budget, or None without one.
      best: the result with the highest validation score so far.
    """

    stage: str
    trial_count: int
    elapsed_seconds: float
    completed_fraction: float
    seconds_left: float | None
    best: Result | None


@dataclasses.dataclass
class RunState:
    """A run's strategy, runner and records.

    Attributes:
      initial_throughput: measured before the first trial of a run that has a time budget.
      final_plan: that of the latest final phase.
    """

    strategy: Strategy[Any]
    runner: TrialRunner
    workdir: Workdir
    decision_log: DecisionLog
    store: TrialStore
    should_stop: Callable[[], bool]
    on_progress: Callable[[Progress], None]
    initial_throughput: Throughput = dataclasses.field(default_factory=Throughput)
    final_plan: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.strategy.brief.settings

    @property
    def throughput(self) -> Throughput:
        """The current estimate."""
        return self.initial_throughput.update(self.store.records)

    @property
    def uses_populations(self) -> bool:
        """Whether trials of one shape train together under `vmap`."""
        mode = self.settings.together
        return not self.strategy.brief.is_cpu if mode == "auto" else mode == "vmap"

    def check_any_succeeded(self) -> None:
        """Raises `UserError` with the causes if every trial has failed."""
        if not choice.rank_validation_results(self.store.results):
            causes = "; ".join(dict.fromkeys(str(result.error) for result in self.store.results))
            raise UserError(f"Every trial failed ({len(self.store.results)} in all): {causes}.")

    def delete_unused_weights(self, strategy_state: Any) -> None:
        """Deletes the weights that neither the strategy nor the outputs can need."""
        retained_ids = (result.id for result in choice.get_retained_results(self.store.results))
        self.workdir.retain_weights({*self.strategy.needs(strategy_state), *retained_ids})

    def report_progress(self, stage: str, training_progress: float = 0.0) -> None:
        """Calls `on_progress`."""
        elapsed, budget = self.decision_log.elapsed_seconds, self.settings.seconds
        trial_count = len(self.store.search_results)
        fraction = trial_count / (self.settings.trials or 1) if stage == "search" else training_progress
        best = next(iter(choice.rank_validation_results(self.store.results)), None)
        fraction = elapsed / budget if budget else fraction
        self.on_progress(Progress(stage, trial_count, elapsed, fraction, budget and budget - elapsed, best))
