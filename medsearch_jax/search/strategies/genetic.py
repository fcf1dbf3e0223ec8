"""GA-UNet: a genetic algorithm over the ten genes of a U-Net.

From "Medical Image Segmentation Using Automatic Optimized U-Net Architecture Based on Genetic
Algorithm". docs/papers.md lists where we had to interpret it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from medsearch_jax.genome import Genome
from medsearch_jax.model import generator
from medsearch_jax.networks import compact
from medsearch_jax.networks.ga_unet import PUBLISHED, RANGES, Genes, ga_unet, sample_gene
from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.protocol import ComputeBudget, Result, Strategy, Trial
from medsearch_jax.settings import GeneticOptions

EPOCHS = 20
GENERATIONS = 5
CROPS = (None, 256, 192, 128, 96, 64)
FINAL_STEPS = 1500  # The winner trains on the largest crop at which it gets this many.
MAX_ATTEMPTS = 2000


class Individual(NamedTuple):
    genes: Genes
    result: Result


class GeneticState(NamedTuple):
    survivors: tuple[Individual, ...] = ()  # Best first.
    pending_genes: tuple[Genes, ...] = ()
    seen_digests: frozenset[str] = frozenset()
    generation: int = 0
    work: float | None = None  # For each candidate; fixed at the start, so that all scores compare.
    crop: int | None = None


def crossover(first: Genes, second: Genes, rate: float) -> tuple[Genes, Genes]:
    """Cuts both parents after `rate` of their genes, and swaps the tails."""
    point = round(rate * len(first))
    return Genes._make(first[:point] + second[point:]), Genes._make(second[:point] + first[point:])


class Genetic(Strategy[GeneticState]):
    """Keeps the best genomes, crosses neighbours in their ranking, and mutates the children.

    Under a budget, candidates first get crops, then fewer steps, and last there are fewer generations.
    """

    Options = GeneticOptions
    options: GeneticOptions

    def __init__(self, context: SearchContext) -> None:
        super().__init__(context)
        lowest = {name: values[0] for name, values in RANGES.items()}
        context.check_constraints(
            self.decode(Genes(learning_rate=1e-3, **lowest)), "the smallest network in GA-UNet's space"
        )

    def decode(self, genes: Genes, crop: int | None = None) -> Genome:
        task = self.brief.task
        base = compact.SEGMENTATION_RECIPE if task.segmentation else compact.CLASSIFICATION_RECIPE
        recipe = base.replace(weight_decay=0.0, crop=crop)
        genome = ga_unet(
            genes, self.brief.channel_count, task.outputs, recipe, task.segmentation, self.brief.spatial_rank
        )
        return self.brief.settled(genome)

    def init(self, key: Array) -> GeneticState:
        return GeneticState()

    def ask(self, key: Array, state: GeneticState, budget: ComputeBudget) -> tuple[Sequence[Trial], GeneticState]:
        rng = generator(key)
        if state.generation == self.options.generations:
            return (), state
        if not state.generation and budget.work is not None:
            state = self._plan_budget(state, budget)
        trials, pending_genes, seen_digests = [], [], set(state.seen_digests)
        for genes, parent in self.propose(rng, state):
            for _ in range(MAX_ATTEMPTS):
                genome = self.decode(genes, state.crop)
                if genome.digest not in seen_digests and self.brief.fits(genome):
                    seen_digests.add(genome.digest)
                    pending_genes.append(genes)
                    steps = self.brief.steps(genome, state.work, self.brief.settings.epochs or EPOCHS)
                    trials.append(Trial(genome, steps, parent, note=_describe_genes(genes)))
                    break
                genes = self.mutate(rng, genes, 1.0 if parent is None else max(self.options.mutation_rate, 0.1))
        return trials, state._replace(pending_genes=tuple(pending_genes), seen_digests=frozenset(seen_digests))

    def propose(self, rng: np.random.Generator, state: GeneticState) -> Iterator[tuple[Genes, int | None]]:
        """A generation's genes, each with its first parent's id: children, or at the start, random ones."""
        options = self.options
        count = options.population - (options.survivors if state.generation else 0)
        if len(state.survivors) < 2:
            return ((self.sample(rng), None) for _ in range(count))
        children = (
            (child, parent.result.id)
            for pair in itertools.cycle(itertools.pairwise(state.survivors))
            for child, parent in zip(crossover(pair[0].genes, pair[1].genes, options.crossover_rate), pair, strict=True)
        )
        chosen = itertools.islice(children, count)
        return ((self.mutate(rng, child, options.mutation_rate), parent) for child, parent in chosen)

    def sample(self, rng: np.random.Generator) -> Genes:
        rates = (self.options.min_learning_rate, self.options.max_learning_rate)
        return Genes._make(sample_gene(rng, name, rates) for name in Genes._fields)

    def mutate(self, rng: np.random.Generator, genes: Genes, rate: float) -> Genes:
        """Resamples each gene with probability `rate`."""
        return Genes._make(
            new if rng.random() < rate else old for old, new in zip(genes, self.sample(rng), strict=True)
        )

    def tell(self, state: GeneticState, results: Sequence[Result]) -> GeneticState:
        children = map(Individual, state.pending_genes, results, strict=False)
        members = [*state.survivors, *(child for child in children if child.result.error is None)]
        members.sort(key=lambda member: (-member.result.score, member.result.genome.params))
        survivors = tuple(members[: self.options.survivors])
        return state._replace(survivors=survivors, pending_genes=(), generation=state.generation + 1)

    def finish(self, state: GeneticState, best: Result | None, budget: ComputeBudget) -> Sequence[Trial]:
        winner = state.survivors[0]
        crop = None if budget.work is None else self._get_largest_crop(winner.genes, budget.work, FINAL_STEPS)
        return [self.make_final_trial(self.decode(winner.genes, crop), budget, winner.result.id)]

    def _plan_budget(self, state: GeneticState, budget: ComputeBudget) -> GeneticState:
        options = self.options
        child_count = ((options.generations or GENERATIONS) - 1) * (options.population - options.survivors)
        work = max((budget.work or 0) / (options.population + child_count) - budget.overhead, budget.overhead / 2)
        typical = PUBLISHED["ga_unet_lung"]  # It lies in the middle of the space.
        steps = self.brief.count_epoch_steps(self.decode(typical), self.brief.settings.epochs or EPOCHS)
        return state._replace(work=work, crop=self._get_largest_crop(typical, work, steps))

    def _get_largest_crop(self, genes: Genes, work: float, steps: int) -> int | None:
        """The largest crop at which the work covers the steps, or else the smallest."""
        if not self.brief.task.segmentation:
            return None
        crops = [crop for crop in CROPS if (crop or 0) < max(self.brief.image_shape[-2:])]
        return next((c for c in crops if self.brief.steps(self.decode(genes, c), work, math.inf) >= steps), crops[-1])


def _describe_genes(genes: Genes) -> str:
    return " ".join(f"{name}={value}" for name, value in genes._asdict().items())
