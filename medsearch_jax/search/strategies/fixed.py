"""No search at all: what `medsearch train` runs."""

from collections.abc import Sequence

from jax import Array

from medsearch_jax.errors import UserError
from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.protocol import ComputeBudget, Result, Strategy, Trial


class Fixed(Strategy[None]):
    """Trains the genome that the user named."""

    def __init__(self, context: SearchContext) -> None:
        super().__init__(context)
        if context.genome is None:
            raise UserError("--genome is missing. Give a name, such as ga_unet_lung or resnet18, or a .json file.")
        self._genome = context.settled(context.genome)
        context.check_constraints(self._genome, "the genome")

    def init(self, key: Array) -> None:
        return None

    def ask(self, key: Array, state: None, budget: ComputeBudget) -> tuple[Sequence[Trial], None]:
        return (), None

    def tell(self, state: None, results: Sequence[Result]) -> None:
        return None

    def finish(self, state: None, best: Result | None, budget: ComputeBudget) -> Sequence[Trial]:
        return [self.make_final_trial(self._genome, budget)]
