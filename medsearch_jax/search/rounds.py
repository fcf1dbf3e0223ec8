"""The search phase: rounds of ask, train and tell."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from medsearch_jax.errors import UserError
from medsearch_jax.search import choice
from medsearch_jax.search.protocol import ComputeBudget, Trial
from medsearch_jax.search.run_state import Interrupted, RunState
from medsearch_jax.search.time_budget import FINALIZATION_SECONDS, Throughput
from medsearch_jax.search.trial_io import TrialOutput
from medsearch_jax.search.workers import Workers
from medsearch_jax.training.compilation import cancel_pending_compilations

MIN_FINAL_FRACTION_WITH_FOLDS = 0.7
MAX_OVERRUN_FRACTION = 0.05  # Of the final trainings' time, by which a last trial may overrun the search's.
MAX_INITIAL_FAILURES = 20
COMPILE_AHEAD_POPULATIONS = 12

Population = dict[int, Trial]  # By trial id.


class SearchRounds:
    """Runs rounds until the strategy, the search's time or `--trials` ends them.

    Args:
      run: the run.
      workers: where the trials train.
      key: the strategy's, into which each round's index is folded.
    """

    def __init__(self, run: RunState, workers: Workers, key: jax.Array) -> None:
        self._run, self._workers, self._key = run, workers, key
        self._store, self._decision_log, self._settings = run.store, run.decision_log, run.settings
        self._round_indices = itertools.count()

    def run(self, state: Any, start_seconds: float) -> Any:
        """Returns the strategy's state after the last round. The time budget counts from `start_seconds`."""
        while True:
            index = next(self._round_indices)
            values = self._decision_log.get_or_record(f"ask {index}", lambda: self._decide_budget(start_seconds))
            if values is None:
                return state
            budget = ComputeBudget._make([*values, len(self._store.results)])
            trials, state = self._run.strategy.ask(jax.random.fold_in(self._key, index), state, budget)
            if not trials:
                return state
            self._check_constraints(trials)
            record_count = len(self._store.records)
            try:
                self._run_round(index, trials, start_seconds)
            finally:
                cancel_pending_compilations()
            results = self._store.results[budget.first_id :]
            state = self._run.strategy.tell(state, results)
            if len(self._store.records) > record_count:
                self._run.delete_unused_weights(state)
            if len(results) < len(trials):
                return state
            if len(self._store.search_results) >= MAX_INITIAL_FAILURES:
                self._run.check_any_succeeded()

    def measure_throughput(self, state: Any, start_seconds: float) -> Throughput:
        """Times a step of the first network that the strategy would train at the cost model's nominal speed."""
        strategy, (search_seconds, final_seconds) = self._run.strategy, self._divide_time(start_seconds)
        budget = ComputeBudget(max(search_seconds, 0), Throughput().overhead_seconds, final_seconds)
        trials, state = strategy.ask(jax.random.fold_in(self._key, 0), state, budget)
        trial = (trials or strategy.finish(state, None, budget))[0]
        timing = self._run.runner.measure_step(trial)
        if timing is None:
            return Throughput()
        speed = strategy.brief.estimate_step_cost(trial.genome) / timing.step_seconds
        return Throughput(float(f"{speed:.4g}"), round(timing.overhead_seconds, 3))

    def _run_round(self, round_index: int, trials: Sequence[Trial], start_seconds: float) -> None:
        """Adds the results of a prefix of `trials`: all of them, unless a stop limit is reached."""
        if self._settings.trials is not None:
            remaining_count = self._settings.trials - len(self._store.search_results)
            trials = trials[: self._decision_log.get_or_record(f"limit {round_index}", lambda: remaining_count)]
        trials_by_id = dict(enumerate(trials, len(self._store.results)))
        populations = self._group_trials(trials_by_id)
        unannounced = collections.deque(enumerate(populations))
        outputs: dict[int, tuple[TrialOutput, float] | None] = {}
        index = 0
        while index < len(populations):
            decide = functools.partial(self._decide_population_count, populations[index:], start_seconds)
            count = self._decision_log.get_or_record(f"run {round_index}.{index}", decide)
            if not count:
                return
            start_time = self._decision_log.elapsed_seconds
            while unannounced and unannounced[0][0] < index + COMPILE_AHEAD_POPULATIONS:
                self._compile(unannounced.popleft()[1])
            self._run_populations(populations[index : index + count], trials_by_id, outputs, start_time)
            index += count

    def _group_trials(self, trials_by_id: dict[int, Trial]) -> list[Population]:
        """Groups trials by shape, wherever they stand in the round, in the order of each group's first trial."""
        populations = collections.defaultdict[Any, Population](dict)
        for trial_id, trial in trials_by_id.items():
            key = self._run.runner.get_population_key(trial) if self._run.uses_populations else trial_id
            populations[key][trial_id] = trial
        return list(populations.values())

    def _compile(self, population: Population) -> None:
        if not self._is_recorded(population):
            trials = list(population.values())
            teacher_id = trials[0].teacher
            self._workers.compile(trials, None if teacher_id is None else self._store.results[teacher_id].genome)

    def _is_recorded(self, population: Population) -> bool:
        """A population that is recorded only in part runs again whole, which gives the same outputs."""
        return max(population) < len(self._store.records)

    def _run_populations(
        self,
        populations: Sequence[Population],
        trials_by_id: dict[int, Trial],
        outputs: dict[int, tuple[TrialOutput, float] | None],
        start_time: float,
    ) -> None:
        """Adds each trial's output and seconds to `outputs`, where they wait until all lower ids are stored."""
        pending = [population for population in populations if not self._is_recorded(population)]
        outputs |= {
            trial_id: None for member_ids in populations if self._is_recorded(member_ids) for trial_id in member_ids
        }
        self._store_outputs(trials_by_id, outputs)
        if not pending:
            return
        self._run.report_progress("search")
        inputs = [list(itertools.starmap(self._store.make_input, population.items())) for population in pending]
        for population, members in zip(pending, self._workers.run(inputs, self._run.should_stop), strict=False):
            if self._run.should_stop():
                break
            seconds = (self._decision_log.elapsed_seconds - start_time) / len(population)
            start_time = self._decision_log.elapsed_seconds
            outputs |= {
                i: (output, max(seconds, output.train_seconds)) for i, output in zip(population, members, strict=True)
            }
            self._store_outputs(trials_by_id, outputs)
        if self._run.should_stop():
            raise Interrupted

    def _store_outputs(
        self, trials_by_id: dict[int, Trial], outputs: dict[int, tuple[TrialOutput, float] | None]
    ) -> None:
        while (trial_id := len(self._store.results)) in outputs:
            if timed_output := outputs.pop(trial_id):
                self._store.write(trial_id, trials_by_id[trial_id], *timed_output, self._decision_log.elapsed_seconds)
            self._store.read_next(trials_by_id[trial_id])

    def _check_constraints(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.genome.spatial_rank != self._run.strategy.brief.spatial_rank:
                raise UserError(
                    f"The strategy proposed a {trial.genome.spatial_rank}D network for a run of another rank. Give "
                    f"--spatial_dims={trial.genome.spatial_rank}, or have it follow `self.brief.spatial_rank`."
                )
            if not self._run.strategy.brief.fits(trial.genome):
                raise UserError(
                    f"The strategy proposed a network of {trial.genome.params:,} parameters, which --max_params or "
                    "--max_flops excludes. Have it check `self.brief.fits(genome)` first."
                )

    def _divide_time(self, start_seconds: float) -> tuple[float, float]:
        """Returns the seconds that remain for the search, and those reserved for the final trainings."""
        total_seconds = (self._settings.seconds or 0) - FINALIZATION_SECONDS - start_seconds
        final_fraction = self._run.strategy.get_final_fraction(total_seconds * self._run.throughput.speed)
        final_seconds = total_seconds * max(
            final_fraction, MIN_FINAL_FRACTION_WITH_FOLDS * bool(self._run.runner.folds)
        )
        return start_seconds + total_seconds - final_seconds - self._decision_log.elapsed_seconds, final_seconds

    def _decide_budget(self, start_seconds: float) -> list[float | None] | None:
        """Returns the first three fields of the next `ComputeBudget`, or None to end the search."""
        if self._settings.seconds is None:
            return [None, 0.0, None] if len(self._store.search_results) < (self._settings.trials or 0) else None
        search_seconds, final_seconds = self._divide_time(start_seconds)
        speed, overhead_seconds = self._run.throughput
        if search_seconds < 2 * overhead_seconds and choice.rank_results(self._store.search_results):
            return None
        worker_seconds = max(search_seconds, 0) * self._workers.worker_count
        return [float(f"{seconds * speed:.5g}") for seconds in (worker_seconds, overhead_seconds, final_seconds)]

    def _decide_population_count(self, populations: Sequence[Population], start_seconds: float) -> int:
        """Returns how many of the waiting populations to run now."""
        count = min(self._workers.worker_count, len(populations))
        if self._settings.seconds is None:
            return count if self._workers.worker_count == 1 else len(populations)
        trial = next(iter(populations[0].values()))
        trial_seconds = (
            trial.steps * self._run.strategy.brief.estimate_step_cost(trial.genome) / self._run.throughput.speed
        )
        search_seconds, final_seconds = self._divide_time(start_seconds)
        has_time = trial_seconds < search_seconds + MAX_OVERRUN_FRACTION * final_seconds
        return count if has_time or not choice.rank_results(self._store.search_results) else 0
