"""The default search: the best model that the time allows, and the Pareto front of quality against size.

1. Successive halving, with equal cost for each trial, selects among initial networks that are chosen from the data.
2. Local search compares the incumbent with children that inherit its weights: morphed, or with another recipe.
3. The incumbent trains on for most of the budget. A classifier divides that time among the members of an ensemble.
4. Its channels are pruned twice, and each pruned network distills it.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from medsearch_jax.genome import Genome, Recipe
from medsearch_jax.model import generator, make_variable_template
from medsearch_jax.morphisms import OPERATORS, Edit, Rescale, apply_edits, draw_edits, join
from medsearch_jax.search import choice
from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.initial_genomes import build_initial_genomes, count_ensemble_members, get_max_step_cost
from medsearch_jax.search.protocol import ComputeBudget, Result, Strategy, Trial

EPOCHS = 4  # For each trial when there is no budget.
FINAL_FRACTION = 0.72
MAX_FINAL_STEPS = 100_000  # Any further budget goes to the search.
MAX_TRIAL_STEPS = 3000
CHILDREN = 3
RECIPE_CHILDREN = 2
PROMOTION_Z_SCORE = 1.0  # The standard errors by which a child must beat its parent.
MIN_IMAGES_FOR_MILDER_AUGMENTATION = 10_000
WIDTH_MULTIPLIER = 0.7
FRONT_POINTS = 2
FRONT_FRACTION = 0.03  # Of the final work, for each point; or more, to train for as long as it compiles.
MAX_FRONT_FRACTION = 0.075  # For all points.


class ParetoState(NamedTuple):
    pool: tuple[Result, ...] = ()  # Best first.
    is_halving: bool = True
    round_count: int = 0
    local_search_round_count: int = 0
    member_count: int = 1
    work: float | None = None  # For each trial.


class Pareto(Strategy[ParetoState]):
    """Selects an initial network, improves it, and spends most of the time on it."""

    def __init__(self, context: SearchContext) -> None:
        super().__init__(context)
        self._build_initial_genomes(None)

    def get_default_fitness(self) -> str:
        return "smooth"

    def get_final_fraction(self, total_work: float) -> float:
        step_cost = self.brief.estimate_step_cost(self._build_initial_genomes(total_work)[0])
        return min(FINAL_FRACTION, MAX_FINAL_STEPS * step_cost / max(total_work, 1))

    def init(self, key: Array) -> ParetoState:
        return ParetoState()

    def ask(self, key: Array, state: ParetoState, budget: ComputeBudget) -> tuple[Sequence[Trial], ParetoState]:
        if not state.round_count:
            state = state._replace(member_count=count_ensemble_members(self.brief, budget.reserved))
            genomes = self._build_initial_genomes(budget.reserved, state.member_count)
            if budget.work is not None:
                count = int(np.clip(budget.work / (5 * budget.overhead), 1, len(genomes)))
                work = max(budget.work / (2.2 * count) - budget.overhead, budget.overhead)
                genomes, state = genomes[:count], state._replace(work=work)
            return [Trial(genome, self._count_steps(genome, state), note="initial") for genome in genomes], state
        if not state.pool:
            return (), state
        if state.is_halving:
            return [self._continue_trial(result, state, "halving") for result in state.pool], state
        incumbent = self._continue_trial(state.pool[0], state, "parent")
        children = self._propose_children(generator(key), state, incumbent, budget)
        distinct = {trial.genome.digest: trial for trial in (incumbent, *children)}
        return list(distinct.values()), state._replace(local_search_round_count=state.local_search_round_count + 1)

    def tell(self, state: ParetoState, results: Sequence[Result]) -> ParetoState:
        ranking = choice.rank_results(results)
        if not ranking:
            pool = state.pool[:1]
        elif state.is_halving:
            pool = tuple(ranking[: math.ceil(len(ranking) / 3)])
        else:
            winners = (child for child in ranking if choice.beats(child, results[0], PROMOTION_Z_SCORE))
            pool = (next(winners, results[0]),)
        return state._replace(pool=pool, is_halving=len(pool) > 1, round_count=state.round_count + bool(results))

    def needs(self, state: ParetoState) -> Collection[int]:
        return [result.id for result in state.pool]

    def finish(self, state: ParetoState, best: Result | None, budget: ComputeBudget) -> Sequence[Trial]:
        incumbent = state.pool[0]
        final = dataclasses.replace(self.make_final_trial(incumbent.genome, budget, incumbent.id), inherit=True)
        trials = [final] if state.member_count == 1 else _make_ensemble_trials(final, state.member_count, budget)
        return [*trials, *_make_front_trials(final, budget, teacher_id=budget.first_id + len(trials) - 1)]

    def tell_final(self, state: ParetoState, results: Sequence[Result]) -> ParetoState:
        return state._replace(pool=tuple(choice.rank_results(results[:1])) or state.pool[:1], is_halving=False)

    def _build_initial_genomes(self, work: float | None, member_count: int = 1) -> list[Genome]:
        if self.brief.genome is None:
            return build_initial_genomes(self.brief, work, member_count=member_count)
        self.brief.check_constraints(self.brief.genome, "the --genome")
        return [self.brief.settled(self.brief.genome)]

    def _count_steps(self, genome: Genome, state: ParetoState) -> int:
        epochs = self.brief.settings.epochs or (EPOCHS if state.work is None else math.inf)
        work = state.work and min(state.work, MAX_TRIAL_STEPS * self.brief.estimate_step_cost(genome))
        return self.brief.steps(genome, work, epochs)

    def _continue_trial(self, result: Result, state: ParetoState, note: str) -> Trial:
        return Trial(result.genome, self._count_steps(result.genome, state), result.id, inherit=True, note=note)

    def _propose_children(
        self, rng: np.random.Generator, state: ParetoState, incumbent: Trial, budget: ComputeBudget
    ) -> Iterator[Trial]:
        """Two with another recipe, which need no compilation and come first, and one morphed."""
        context, genome = self.brief, incumbent.genome
        all_changes = list_recipe_changes(genome.recipe, context)
        changes = [change for change in all_changes if not change.keys() & context.settings.recipe_overrides.keys()]
        start = RECIPE_CHILDREN * state.local_search_round_count
        chosen = [changes[(start + i) % len(changes)] for i in range(min(RECIPE_CHILDREN, len(changes)))]
        for change in chosen:
            note = " ".join(f"{name}={value}" for name, value in change.items())
            yield Trial(genome.with_recipe(**change), incumbent.steps, incumbent.parent, inherit=True, note=note)

        def is_acceptable(child: Genome) -> bool:
            max_step_cost = max(
                1.2 * get_max_step_cost(context, budget.reserved, state.member_count),
                context.estimate_step_cost(genome),
            )
            return context.fits(child, 1 / state.member_count) and context.estimate_step_cost(child) <= max_step_cost

        for _ in range(CHILDREN - len(chosen)):
            edits, child = draw_edits(rng, genome, context.operators or OPERATORS.values(), 2, is_acceptable)
            if edits:
                yield Trial(child, self._count_steps(child, state), incumbent.parent, inherit=True, edits=edits)


def _make_ensemble_trials(final: Trial, member_count: int, budget: ComputeBudget) -> list[Trial]:
    """The members that divide a final training's time, of which only the first inherits, and then their ensemble."""
    steps = final.steps if budget.work is None else math.ceil(final.steps / member_count)
    member = dataclasses.replace(final, steps=steps, stage="member", time_weight=1 / member_count)
    members = [dataclasses.replace(member, inherit=index == 0) for index in range(member_count)]
    genome, _ = join([(final.genome, make_variable_template(final.genome))] * member_count)
    first_id, *other_ids = range(budget.first_id, budget.first_id + member_count)
    ensemble = Trial(genome, 0, first_id, inherit=True, note="ensemble", stage="final", time_weight=0)
    return [*members, dataclasses.replace(ensemble, ensemble_member_ids=tuple(other_ids))]


def _make_front_trials(final: Trial, budget: ComputeBudget, teacher_id: int) -> list[Trial]:
    """Successively pruned networks, starting from the final network or the ensemble's first member."""
    fraction = max(FRONT_FRACTION, budget.overhead / (budget.work or math.inf))
    edits, steps = (Edit(Rescale(WIDTH_MULTIPLIER), "all", 0),), math.ceil(fraction * final.steps)
    trials: list[Trial] = []
    parent_id, parent_genome = budget.first_id, final.genome
    for _ in range(min(FRONT_POINTS, int(MAX_FRONT_FRACTION / fraction))):
        genome, _ = apply_edits(parent_genome, make_variable_template(parent_genome), edits)
        if genome != parent_genome:
            trials.append(Trial(genome, steps, parent_id, True, edits, teacher_id, stage="front", time_weight=fraction))
            parent_id, parent_genome = teacher_id + len(trials), genome
    return trials


def list_recipe_changes(recipe: Recipe, context: SearchContext) -> list[dict[str, Any]]:
    """The other augmentations that are worth a trial, the likeliest first.

    A milder one wins every short trial, and would overfit in a long one on a few patients or on few labels.
    """
    has_ample_data = not context.has_few_patients and (
        context.task.segmentation or context.train_image_count >= MIN_IMAGES_FOR_MILDER_AUGMENTATION
    )

    def scale_fields(factor: float, *names: str) -> dict[str, Any]:
        return {name: float(f"{getattr(recipe, name) * factor:.3g}") for name in names}

    warps = ("rotation", "shift", "zoom")
    candidates = [
        (scale_fields(1 / 3, *warps, "jitter"), has_ample_data and recipe.zoom > 0.1),
        (scale_fields(1.5, "jitter"), recipe.jitter < 0.7),
        ({"flips": "horizontal"}, recipe.flips != "horizontal"),
        (scale_fields(1.5, *warps), recipe.zoom < 0.5),
        ({"flips": "all"}, recipe.flips != "all"),
        ({"flips": "none"}, recipe.flips != "none"),
    ]
    return [change for change, is_useful in candidates if is_useful]
