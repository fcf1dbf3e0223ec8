"""The strategy protocol, and the values that pass between a strategy and the driver."""

import abc
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

from jax import Array

from medsearch_jax.genome import Genome
from medsearch_jax.morphisms import Edit
from medsearch_jax.search.context import SearchContext
from medsearch_jax.settings import NoOptions

DEFAULT_FINAL_EPOCHS = 100


@dataclasses.dataclass(frozen=True)
class Trial:
    """A training run that a strategy requests.

    Attributes:
      genome: the network and its recipe.
      steps: the number of training steps.
      parent: the id of the trial that it descends from.
      inherit: whether it starts from the parent's weights, or from random ones.
      edits: the morphisms that turn the parent's network into this one.
      teacher: the id of a trial to distill.
      note: for the log.
      stage: `search`; `final` for the winner; `member` for a member of its ensemble; `front` for a smaller model
        derived from it; or `fold`.
      time_weight: after the search and under a budget, the remaining time is divided in proportion to it. The
        wall-clock time then sets the steps.
      fold: the fold to train and score on.
      ensemble_member_ids: the trials to `join` with the parent. The ensemble is scored without training.
    """

    genome: Genome
    steps: int
    parent: int | None = None
    inherit: bool = False
    edits: tuple[Edit, ...] = ()
    teacher: int | None = None
    note: str = ""
    stage: str = "search"
    time_weight: float = 1.0
    fold: int | None = None
    ensemble_member_ids: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Result:
    """What came of a trial.

    Attributes:
      id: its index in the run.
      trial: what was requested.
      score: on the validation split; minus infinity if it failed.
      per_image_scores: a value for each validation image, whose mean is the score.
      thresholds: a sigmoid classifier's decision thresholds.
      error: why it failed, or None.
    """

    id: int
    trial: Trial
    score: float = -math.inf
    per_image_scores: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    error: str | None = None

    @property
    def genome(self) -> Genome:
        return self.trial.genome


class ComputeBudget(NamedTuple):
    """What a strategy may spend, in the unit of `SearchContext.estimate_step_cost`.

    Attributes:
      work: what remains for the search, or in `finish`, for the final trainings. None without a time budget.
      overhead: what a trial costs besides its steps: compiling, scoring and saving.
      reserved: what is set aside for the final trainings.
      first_id: the id of the next trial. Those after it count up.
    """

    work: float | None = None
    overhead: float = 0.0
    reserved: float | None = None
    first_id: int = 0


class Strategy[State](abc.ABC):
    """A search algorithm. Its methods are pure: no training, no files and no clock.

    Its state holds no weights. Resuming calls the methods again with the recorded results.

    Attributes:
      Options: a dataclass with defaults. Each field is a flag and a keyword of `run_search`.
      options: the instance of it that the user's flags give.
      brief: the problem and the settings.
    """

    Options: ClassVar[type] = NoOptions

    def __init__(self, context: SearchContext) -> None:
        self.brief = context
        self.options: Any = context.strategy_options or self.Options()

    @abc.abstractmethod
    def init(self, key: Array) -> State:
        """Returns the state before any trial."""

    @abc.abstractmethod
    def ask(self, key: Array, state: State, budget: ComputeBudget, /) -> tuple[Sequence[Trial], State]:
        """Returns the next round's trials, which may run concurrently, and the state. No trials end the search."""

    @abc.abstractmethod
    def tell(self, state: State, results: Sequence[Result]) -> State:
        """Takes in a round's results, in the order asked. The last are missing if the search ran out of time."""

    def needs(self, state: State) -> Collection[int]:
        """Returns the ids whose weights later trials may inherit. Other weights may be deleted."""
        return ()

    def get_default_fitness(self) -> str:
        """Returns the score to rank by, unless `--fitness` names one."""
        return "dice" if self.brief.task.segmentation else "auc"

    def get_final_fraction(self, total_work: float) -> float:
        """Returns the fraction of a budget of `total_work` to reserve for the final trainings."""
        return 0.5

    def finish(self, state: State, best: Result | None, budget: ComputeBudget, /) -> Sequence[Trial]:
        """Returns the final trainings, which run in order: by default, the best network from random weights."""
        assert best is not None
        return [self.make_final_trial(best.genome, budget, parent=best.id)]

    def tell_final(self, state: State, results: Sequence[Result]) -> State:
        """Takes in the final trainings' results, for a search that is extended later."""
        return state

    def make_final_trial(self, genome: Genome, budget: ComputeBudget, parent: int | None = None) -> Trial:
        """Returns a final training from random weights: for the remaining time, or else for `--final_epochs`."""
        epochs = self.brief.settings.final_epochs or DEFAULT_FINAL_EPOCHS
        steps = self.brief.steps(genome, budget.work, epochs if budget.work is None else math.inf)
        return Trial(genome, steps, parent, stage="final")
