"""The one driver of every strategy.

It alone turns wall-clock time into decisions, and logs each. Starting it again on the same workdir goes through the
same steps, and reads the decisions and results that are already recorded.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax

from medsearch_jax.errors import UserError
from medsearch_jax.search.decision_log import DecisionLog
from medsearch_jax.search.final_training import plan_final_phase, run_final_phase
from medsearch_jax.search.protocol import Strategy
from medsearch_jax.search.rounds import SearchRounds
from medsearch_jax.search.run_state import Progress, RunState
from medsearch_jax.search.time_budget import Throughput
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.search.trial_store import TrialStore
from medsearch_jax.search.workers import Workers
from medsearch_jax.store.workdir import Workdir

MIN_EXTENSION_SECONDS = 10.0


class SearchDriver:
    """Runs search rounds and then the final trainings; and both again each time that a stop limit was raised.

    Attributes:
      run_state: the strategy, the runner and the records.
    """

    def __init__(
        self,
        strategy: Strategy[Any],
        runner: TrialRunner,
        workdir: Workdir,
        decision_log: DecisionLog,
        workers: Workers,
        should_stop: Callable[[], bool] = bool,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self._init_key, ask_key, trial_key = jax.random.split(jax.random.key(strategy.brief.settings.seed), 3)
        store = TrialStore(workdir, strategy.brief, trial_key)
        self.run_state = RunState(strategy, runner, workdir, decision_log, store, should_stop, on_progress)
        self._rounds = SearchRounds(self.run_state, workers, ask_key)

    def run(self) -> None:
        """Runs until the budget or the trials are spent. Raises `Interrupted` once `should_stop` is true."""
        run, log = self.run_state, self.run_state.decision_log
        state = run.strategy.init(self._init_key)
        for index in itertools.count():
            start_seconds = log.get_or_record(f"leg {index}", self._get_start_seconds)
            if index == 0 and run.settings.seconds is not None:
                measure = functools.partial(self._rounds.measure_throughput, state, start_seconds)
                run.initial_throughput = Throughput._make(log.get_or_record("throughput", measure))
            state = self._rounds.run(state, start_seconds)
            run.final_plan = log.get_or_record(f"finish {index}", lambda: plan_final_phase(run))
            state = run_final_phase(run, state, run.final_plan)
            if not log.has_decision(f"leg {index + 1}"):
                if not self._is_extended():
                    break
                log.replayed_decisions = None  # A replay with a higher limit goes on by itself.
        run.delete_unused_weights(state)

    def _get_start_seconds(self) -> float:
        settings, elapsed = self.run_state.settings, self.run_state.decision_log.elapsed_seconds
        is_first = not self.run_state.store.results
        if settings.seconds is not None and is_first and settings.seconds - elapsed < MIN_EXTENSION_SECONDS:
            raise UserError(
                f"--budget={settings.budget} is too short for one trial: starting up and reading the data "
                f"took {elapsed:.0f} s. Raise it; the data is cached now."
            )
        return round(elapsed, 2)

    def _is_extended(self) -> bool:
        """Whether this command's stop limit is above that of the latest final phase."""
        budget, trials = self.run_state.settings.seconds, self.run_state.settings.trials
        if budget is None:
            return trials is not None and trials > (self.run_state.final_plan["trials"] or trials)
        remaining_seconds = budget - self.run_state.decision_log.elapsed_seconds
        return budget > (self.run_state.final_plan["budget"] or budget) and remaining_seconds > MIN_EXTENSION_SECONDS
