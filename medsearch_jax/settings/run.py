"""The settings that `search` and `train` have with any strategy."""

import dataclasses
import functools
import re
from typing import Any

from medsearch_jax.errors import UserError
from medsearch_jax.settings.fields import check_options, define_option

DEFAULT_BUDGET = "5m"
MIN_BUDGET_SECONDS = 20
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_search_option = functools.partial(define_option, search=True)  # `train` does not take it.
_recipe_option = functools.partial(define_option, None, minimum=0, recipe=True)  # It overrides that recipe field.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of `search` and `train`. None leaves the choice to the strategy, the genome or the backend."""

    strategy: str = _search_option("pareto", "pareto, hill_climb, genetic, random, or your own as module:Class.")
    operators: tuple[str, ...] = _search_option((), "The morphisms of pareto and hill_climb: names or module:Class.")
    budget: str | None = define_option(None, "Total time, as in 90s, 5m, 2h or 1d. A search without --trials gets 5m.")
    trials: int | None = _search_option(None, "Total number of candidates. Nothing then depends on wall-clock time.")
    max_params: int | None = define_option(None, "The most parameters of a model, batch-norm statistics included.")
    max_flops: int | None = define_option(None, "The most operations that a model may spend on a typical image.")
    seed: int = define_option(0, "Seeds the search, the weights and the batches.", minimum=0, maximum=2**32 - 1)
    genome: str | None = define_option(
        None, "The network to train, or to start the search from: a name, a .json file or module:name."
    )
    spatial_dims: str = define_option(
        "auto", "Train on volumes as slices or in 3D: auto, 2 or 3.", choices=("auto", "2", "3")
    )
    epochs: int | None = define_option(None, "Epochs for each candidate; in train, for the network (default 100).")
    final_epochs: int | None = _search_option(None, "Epochs for the winner, unless a budget sets them.")
    folds: int | None = define_option(None, "Also train the final network from scratch on this many folds.", minimum=2)
    fitness: str | None = define_option(
        None, "The validation score that ranks models.", choices=("smooth", "dice", "accuracy", "auc", "auc_weighted")
    )

    optimizer: str | None = _recipe_option("muon, adamw, adam, adamax, rmsprop or sgd.")
    schedule: str | None = _recipe_option("one_cycle or constant.")
    loss: str | None = _recipe_option("For segmentation: dice, cross_entropy, or mixed, their sum.")
    learning_rate: float | None = _recipe_option("The peak learning rate.")
    weight_decay: float | None = _recipe_option("Weight decay on kernels.")
    batch_size: int | None = _recipe_option("Images in a step.", minimum=1)
    parts: int | None = _recipe_option("Microbatches in a batch. Each runs on its own CPU core.", minimum=1)
    crop: int | None = _recipe_option("For segmentation: the side of the training patches, in pixels.", minimum=1)
    crop_depth: int | None = _recipe_option("For 3D segmentation: the slices in a training patch.", minimum=1)
    flips: str | None = _recipe_option("Random flips: none, horizontal or all.")
    rotation: float | None = _recipe_option("The largest random rotation, in degrees.")
    shift: float | None = _recipe_option("The largest random translation, as a fraction of the side.")
    zoom: float | None = _recipe_option("The largest random zoom, as a natural logarithm.")
    jitter: float | None = _recipe_option("The largest random change of brightness and log contrast.")
    mixup: float | None = _recipe_option("For classification: the alpha of mixup.")
    settle: float | None = _recipe_option("The last fraction of the final training, in which batch norm is frozen.")
    balance: bool | None = _recipe_option("Give rare classes more weight.")

    together: str = define_option(
        "auto", "Train networks of one shape under vmap, or in a loop.", choices=("auto", "vmap", "loop")
    )
    steps_per_dispatch: int | None = define_option(
        None, "Training steps in one call of an XLA executable (default: 1 on a CPU, 50 on a GPU)."
    )
    precision: str = define_option("float32", "The dtype of activations in training.", choices=("float32", "bfloat16"))
    gpu_kernels: str = define_option(
        "deterministic",
        "How XLA selects GPU kernels. Only deterministic is bitwise reproducible.",
        choices=("deterministic", "heuristic", "autotuned"),
    )

    def __post_init__(self) -> None:
        if self.seconds is not None and self.seconds < MIN_BUDGET_SECONDS:
            raise UserError(f"--budget={self.budget} is too short for one trial. Give {MIN_BUDGET_SECONDS}s or more.")
        object.__setattr__(self, "spatial_dims", str(self.spatial_dims))
        check_options(self)
        object.__setattr__(self, "operators", tuple(self.operators))
        if self.budget is not None and self.trials is not None:
            raise UserError("--budget and --trials each say when to stop. Give one of them.")

    @classmethod
    def list_fields(cls, command: str) -> list[dataclasses.Field[Any]]:
        """Returns the fields that `search` or `train` takes."""
        return [field for field in dataclasses.fields(cls) if command == "search" or not field.metadata.get("search")]

    @property
    def seconds(self) -> float | None:
        """The budget in seconds."""
        if self.budget is None:
            return None
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd])", str(self.budget).strip().lower())
        if not match:
            raise UserError(f"--budget={self.budget} is no duration. Write a number and a unit: 90s, 5m, 2h or 1d.")
        return float(match[1]) * SECONDS_PER_UNIT[match[2]]

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        """The recipe's fields that the user has fixed."""
        names = (field.name for field in dataclasses.fields(self) if field.metadata.get("recipe"))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
