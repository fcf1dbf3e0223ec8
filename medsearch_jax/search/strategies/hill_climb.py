"""Hill climbing with network morphisms.

A parent is morphed into children that start with its function. All train briefly, the parent too, and
the best becomes the next parent. docs/papers.md gives the source, and where we had to interpret it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from medsearch_jax.genome import Genome
from medsearch_jax.model import generator
from medsearch_jax.morphisms import PAPER_OPERATORS, draw_edits
from medsearch_jax.search import choice
from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.initial_genomes import build_initial_genomes
from medsearch_jax.search.protocol import ComputeBudget, Result, Strategy, Trial
from medsearch_jax.settings import HillClimbOptions

EPOCHS = 5
ITERATIONS = 10
CHILDREN = 10
MUTATIONS = 5

# The limits of those under a short budget.
MIN_ITERATIONS = 5
MIN_CHILDREN = 2
MIN_MUTATIONS = 2
FINAL_STEPS = 1500  # No child is so slow that the final training would get fewer.


class ClimbState(NamedTuple):
    parent: Result | None = None
    iteration_count: int = 0
    child_count: int = CHILDREN
    work: float | None = None  # For each trial.


class HillClimb(Strategy[ClimbState]):
    """The best validation score within the size limit wins each iteration; on a tie, the smaller network."""

    Options = HillClimbOptions
    options: HillClimbOptions

    def __init__(self, context: SearchContext) -> None:
        super().__init__(context)
        if context.genome is not None:
            context.check_constraints(context.genome, "the initial network")
        self._build_initial_genome(None)

    def init(self, key: Array) -> ClimbState:
        return ClimbState(child_count=self.options.children or CHILDREN)

    def ask(self, key: Array, state: ClimbState, budget: ComputeBudget) -> tuple[Sequence[Trial], ClimbState]:
        context, options, parent = self.brief, self.options, state.parent
        epochs = context.settings.epochs or EPOCHS
        if state.iteration_count == options.climbs or (parent is None and budget.first_id):
            return (), state
        if parent is None:
            state, genome = self._plan_budget(state, budget), self._build_initial_genome(budget.reserved)
            steps = context.steps(genome, state.work and 2 * state.work, options.seed_epochs or 2 * epochs)
            return [Trial(genome, steps, note="initial")], state

        def is_acceptable(child: Genome) -> bool:
            max_step_cost = max(
                (budget.reserved or np.inf) / FINAL_STEPS, 1.1 * context.estimate_step_cost(parent.genome)
            )
            return context.fits(child) and context.estimate_step_cost(child) <= max_step_cost

        rng, steps = generator(key), context.steps(parent.genome, state.work, epochs)
        mutations = options.mutations or (MUTATIONS if state.child_count >= CHILDREN else MIN_MUTATIONS)
        trials = {parent.genome.digest: Trial(parent.genome, steps, parent.id, inherit=True, note="parent")}
        for _ in range(state.child_count):
            edits, child = draw_edits(
                rng, parent.genome, context.operators or PAPER_OPERATORS, mutations, is_acceptable
            )
            trials.setdefault(child.digest, Trial(child, steps, parent.id, inherit=True, edits=edits))
        return list(trials.values()), state

    def tell(self, state: ClimbState, results: Sequence[Result]) -> ClimbState:
        winner = next(iter(choice.rank_results(results)), state.parent)
        return state._replace(parent=winner, iteration_count=state.iteration_count + (state.parent is not None))

    def needs(self, state: ClimbState) -> Collection[int]:
        return [state.parent.id] if state.parent else []

    def _build_initial_genome(self, work: float | None) -> Genome:
        """The user's network, or else our first initial network, small enough to grow."""
        if self.brief.genome is not None:
            return self.brief.settled(self.brief.genome)
        return build_initial_genomes(self.brief, work, limit_fraction=0.6)[0]

    def _plan_budget(self, state: ClimbState, budget: ComputeBudget) -> ClimbState:
        """Fits a budget with fewer training steps first, then fewer children, then fewer iterations."""
        if budget.work is None:
            return state
        options = self.options
        trials = budget.work / (3 * budget.overhead)
        climbs = options.climbs or int(np.clip(trials / (MIN_CHILDREN + 1), MIN_ITERATIONS, ITERATIONS))
        children = options.children or int(np.clip(trials / climbs - 1, MIN_CHILDREN, CHILDREN))
        work = budget.work / (2 + climbs * (children + 1)) - budget.overhead
        return state._replace(child_count=children, work=max(work, budget.overhead / 2))
