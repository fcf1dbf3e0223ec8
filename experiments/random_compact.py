"""Random search over the default search's space, with its recipe: the control for the default strategy.

medsearch search --strategy=experiments.random_compact:RandomCompact --data=D --workdir=W --budget=5m
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from medsearch_jax.genome import Genome
from medsearch_jax.model import generator
from medsearch_jax.morphisms import OPERATORS, draw_edits
from medsearch_jax.search import ComputeBudget, Result, SearchContext, Strategy, Trial, choice
from medsearch_jax.search.initial_genomes import build_initial_genomes
from medsearch_jax.search.strategies import pareto

CANDIDATE_COUNT = 8
MAX_EDIT_COUNT = 2
MIN_LIMIT_FRACTION = 0.5


class RandomState(NamedTuple):
    best: Result | None = None
    trial_cost: float | None = None


class RandomCompact(Strategy[RandomState]):
    """Independent samples train from random weights at equal cost, and the best one continues training.

    The fitness and the final training's fraction of the budget are the default strategy's.
    """

    def __init__(self, context: SearchContext) -> None:
        super().__init__(context)
        self._default_strategy = pareto.Pareto(context)

    def get_default_fitness(self) -> str:
        return self._default_strategy.get_default_fitness()

    def get_final_fraction(self, total_work: float) -> float:
        return self._default_strategy.get_final_fraction(total_work)

    def init(self, key: Array) -> RandomState:
        return RandomState()

    def sample_genome(self, rng: np.random.Generator, final_cost: float | None) -> Genome:
        """Samples a template and a size, up to `MAX_EDIT_COUNT` morphisms, and at most one recipe change."""
        context = self.brief
        initial_genomes = build_initial_genomes(context, final_cost, limit_fraction=rng.uniform(MIN_LIMIT_FRACTION, 1))
        initial_genome = initial_genomes[rng.integers(len(initial_genomes))]
        max_step_cost = context.estimate_step_cost(initial_genome) / MIN_LIMIT_FRACTION

        def is_acceptable(child: Genome) -> bool:
            return context.fits(child) and context.estimate_step_cost(child) <= max_step_cost

        edit_count = int(rng.integers(MAX_EDIT_COUNT + 1))
        _, genome = draw_edits(rng, initial_genome, OPERATORS.values(), edit_count, is_acceptable)
        changes = [{}, *pareto.list_recipe_changes(genome.recipe, context)]
        return context.settled(genome.with_recipe(**changes[rng.integers(len(changes))]))

    def ask(self, key: Array, state: RandomState, budget: ComputeBudget) -> tuple[Sequence[Trial], RandomState]:
        if state.trial_cost is None and budget.work is not None:
            state = state._replace(trial_cost=max(budget.work / CANDIDATE_COUNT - budget.overhead, budget.overhead))
        genome = self.sample_genome(generator(key), budget.reserved)
        epochs = np.inf if state.trial_cost else self.brief.settings.epochs or pareto.EPOCHS
        return [Trial(genome, self.brief.steps(genome, state.trial_cost, epochs), note="random")], state

    def tell(self, state: RandomState, results: Sequence[Result]) -> RandomState:
        return state._replace(best=next(iter(choice.rank_results(filter(None, [state.best, *results]))), None))

    def needs(self, state: RandomState) -> Collection[int]:
        return [state.best.id] if state.best else []

    def finish(self, state: RandomState, best: Result | None, budget: ComputeBudget) -> Sequence[Trial]:
        assert state.best is not None
        step_count = self.make_final_trial(state.best.genome, budget).steps
        return [Trial(state.best.genome, step_count, state.best.id, inherit=True, stage="final")]
