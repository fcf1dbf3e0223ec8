"""Random search over GA-UNet's space: the control for the genetic algorithm."""

from collections.abc import Iterator

import numpy as np

from medsearch_jax.networks.ga_unet import Genes
from medsearch_jax.search.strategies.genetic import Genetic, GeneticState


class RandomSearch(Genetic):
    """The genetic strategy with every child drawn afresh: the same space, training and number of trials."""

    def propose(self, rng: np.random.Generator, state: GeneticState) -> Iterator[tuple[Genes, int | None]]:
        return super().propose(rng, state._replace(survivors=()))
