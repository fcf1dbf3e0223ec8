"""The strategies, by the names that `--strategy` takes."""

from collections.abc import Callable
from typing import Any

from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.protocol import Strategy
from medsearch_jax.search.strategies.genetic import Genetic
from medsearch_jax.search.strategies.hill_climb import HillClimb
from medsearch_jax.search.strategies.pareto import Pareto
from medsearch_jax.search.strategies.random_search import RandomSearch

STRATEGIES: dict[str, Callable[[SearchContext], Strategy[Any]]] = {
    "pareto": Pareto,
    "hill_climb": HillClimb,
    "genetic": Genetic,
    "random": RandomSearch,
}
