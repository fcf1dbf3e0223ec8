"""Everything that a user can set about a run. Each field is also a flag.

This package imports no JAX, so that `--help` responds at once.
"""

from medsearch_jax.settings.run import DEFAULT_BUDGET, Settings
from medsearch_jax.settings.strategies import STRATEGY_OPTIONS, GeneticOptions, HillClimbOptions, NoOptions

__all__ = ["DEFAULT_BUDGET", "STRATEGY_OPTIONS", "GeneticOptions", "HillClimbOptions", "NoOptions", "Settings"]
