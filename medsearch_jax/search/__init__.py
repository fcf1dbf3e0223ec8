"""The ask/tell protocol, the strategies, and the one driver that runs them."""

from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.protocol import ComputeBudget, Result, Strategy, Trial

__all__ = ["ComputeBudget", "Result", "SearchContext", "Strategy", "Trial"]
