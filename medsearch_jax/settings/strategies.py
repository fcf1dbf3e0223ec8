"""The options of the built-in strategies."""

import dataclasses

from medsearch_jax.errors import UserError
from medsearch_jax.settings.fields import check_options, define_option


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """For a strategy that has none."""


@dataclasses.dataclass(frozen=True)
class GeneticOptions:
    """For `genetic` and `random`."""

    population: int = define_option(10, "Genomes in a generation.", minimum=3)
    survivors: int = define_option(5, "The best genomes that are kept and crossed.", minimum=2)
    generations: int | None = define_option(None, "Stop after this many generations.")
    crossover_rate: float = define_option(
        0.5, "The fraction of genes before the crossover point.", minimum=0, maximum=1
    )
    mutation_rate: float = define_option(0.1, "The probability that a child's gene is resampled.", minimum=0, maximum=1)
    min_learning_rate: float = define_option(1e-3, "The gene's lowest value.", minimum=1e-9)
    max_learning_rate: float = define_option(2e-2, "The gene's highest value.", minimum=1e-9)

    def __post_init__(self) -> None:
        check_options(self)
        if self.survivors >= self.population:
            raise UserError(f"--survivors must be below --population={self.population}, not {self.survivors}.")
        if self.min_learning_rate > self.max_learning_rate:
            raise UserError(
                f"--min_learning_rate must be at most --max_learning_rate={self.max_learning_rate}, "
                f"not {self.min_learning_rate}."
            )


@dataclasses.dataclass(frozen=True)
class HillClimbOptions:
    """For `hill_climb`."""

    climbs: int | None = define_option(None, "Stop after this many iterations.")
    children: int | None = define_option(None, "Children in an iteration (default 10, or what the budget allows).")
    mutations: int | None = define_option(None, "Morphisms in a child (default 5, or what the budget allows).")
    seed_epochs: int | None = define_option(None, "Epochs for the initial network (default: twice --epochs).")

    def __post_init__(self) -> None:
        check_options(self)


STRATEGY_OPTIONS: dict[str, type] = {
    "genetic": GeneticOptions,
    "random": GeneticOptions,
    "hill_climb": HillClimbOptions,
}
