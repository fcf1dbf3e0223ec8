"""The final phase: the trainings that `Strategy.finish` requests, and the folds."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from medsearch_jax.search import choice, time_budget
from medsearch_jax.search.protocol import ComputeBudget, Trial
from medsearch_jax.search.run_state import Interrupted, RunState
from medsearch_jax.search.trial_io import TrialOutput
from medsearch_jax.search.trial_training import SegmentPlan, StepScheduler
from medsearch_jax.training.compilation import cancel_pending_compilations


def plan_final_phase(run: RunState) -> dict[str, Any]:
    """Returns the remaining `work`, a trial's `overhead`, and the stop limits `budget` and `trials`, as JSON values."""
    budget, speed = run.settings.seconds, run.throughput.speed
    work = None if budget is None else float(f"{max(budget - run.decision_log.elapsed_seconds, 1) * speed:.5g}")
    overhead = 0.0 if budget is None else float(f"{run.initial_throughput.overhead_seconds * speed:.5g}")
    return {"work": work, "overhead": overhead, "budget": budget, "trials": run.settings.trials}


def run_final_phase(run: RunState, state: Any, plan: dict[str, Any]) -> Any:
    """Runs the final trainings by `plan_final_phase`'s plan, and returns the strategy's state after them."""
    store, fold_count = run.store, len(run.runner.folds)
    if store.results:
        run.check_any_succeeded()
    first_id = len(store.results)
    work = plan["work"] and plan["work"] / (1 + fold_count)
    best = next(iter(choice.rank_results(store.search_results)), None)
    trials = list(run.strategy.finish(state, best, ComputeBudget(work, plan["overhead"], work, first_id)))
    winner = trials[0]
    trials += [
        Trial(winner.genome, winner.steps, first_id, stage="fold", time_weight=winner.time_weight, fold=fold)
        for fold in range(fold_count)
    ]
    genomes = [*(result.genome for result in store.results), *(trial.genome for trial in trials)]
    populations = _group_consecutive_trials(run, trials, first_id)
    stop_ids = itertools.accumulate(map(len, populations), initial=first_id)
    try:
        for population, stop_id in zip(populations, itertools.islice(stop_ids, 1, None), strict=True):
            if stop_id > len(store.records):
                run.runner.compile(
                    population, None if population[0].teacher is None else genomes[population[0].teacher]
                )
        for population in populations:
            if len(store.results) + len(population) > len(store.records):
                _run_population(run, population, trials[len(store.results) - first_id :], plan["budget"])
            for trial in population:
                store.read_next(trial)
    finally:
        cancel_pending_compilations()
    run.check_any_succeeded()
    return run.strategy.tell_final(state, store.results[first_id:])


def _group_consecutive_trials(run: RunState, trials: Sequence[Trial], first_id: int) -> list[list[Trial]]:
    """Final trainings run in order, since each may read an earlier one's weights, but not those of its population."""
    populations: list[list[Trial]] = []
    previous_key, start_id = None, first_id
    for trial_id, trial in enumerate(trials, first_id):
        key = run.runner.get_population_key(trial) if run.uses_populations else trial_id
        if key != previous_key or (trial.inherit and (trial.parent or 0) >= start_id):
            populations.append([])
            previous_key, start_id = key, trial_id
        populations[-1].append(trial)
    return populations


def _run_population(run: RunState, population: Sequence[Trial], waiting: Sequence[Trial], budget: float | None) -> None:
    """Runs and stores the first population of the `waiting` trials."""
    store, first_id, start_seconds = run.store, len(run.store.results), run.decision_log.elapsed_seconds
    outputs = [TrialOutput(error="the training that it depends on failed")] * len(population)
    if all(map(store.is_ready, population)):
        inputs = [store.make_input(trial_id, trial) for trial_id, trial in enumerate(population, first_id)]
        make_scheduler = functools.partial(_make_scheduler, run, waiting, budget, start_seconds) if budget else None
        on_step_progress = functools.partial(run.report_progress, population[0].stage)
        outputs = run.runner.run(inputs, run.should_stop, make_scheduler, run.workdir, on_step_progress)
    if run.should_stop():
        store.add_partial_result(population[0], outputs[0])
        raise Interrupted
    stop_seconds = run.decision_log.elapsed_seconds
    for trial_id, (trial, output) in enumerate(zip(population, outputs, strict=True), first_id):
        store.write(trial_id, trial, output, (stop_seconds - start_seconds) / len(population), stop_seconds)


def _make_scheduler(
    run: RunState, waiting: Sequence[Trial], budget: float, start_seconds: float, trial_ids: Sequence[int]
) -> StepScheduler:
    """Schedules `trial_ids` to end when the `waiting` trials up to the last of them have used their time."""
    speed, overhead_seconds = run.throughput
    finalization_seconds = max(
        time_budget.estimate_finalization_seconds(run.runner.loader, trial.genome, speed) for trial in waiting
    )
    available_seconds = budget - start_seconds - finalization_seconds - len(waiting) * overhead_seconds / 2
    weights = [trial.time_weight for trial in waiting]
    trial_count = trial_ids[-1] + 1 - len(run.store.results)
    deadline = start_seconds + available_seconds * sum(weights[:trial_count]) / (sum(weights) or 1)

    def plan_segment(index: int, progress: float, step_seconds: float | None) -> SegmentPlan:
        remaining_seconds = deadline - run.decision_log.elapsed_seconds
        decide = functools.partial(
            time_budget.plan_segment, progress, step_seconds, remaining_seconds, waiting[0].steps
        )
        return SegmentPlan._make(run.decision_log.get_or_record(f"pace {trial_ids[0]}.{index}", decide))

    return plan_segment
