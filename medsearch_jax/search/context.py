"""What a strategy knows of the problem: a few statistics of the data, the constraints and the settings."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from medsearch_jax.data import Dataset, Examples
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome, Size, Task
from medsearch_jax.genome.recipe import DECOUPLED
from medsearch_jax.model import get_task
from medsearch_jax.morphisms import Morphism
from medsearch_jax.search import cost
from medsearch_jax.settings import Settings
from medsearch_jax.training.config import get_patch_shape
from medsearch_jax.training.loader import get_input_shape

MAX_MEASURED_MASKS = 128
FEW_PATIENTS_THRESHOLD = 10


@dataclasses.dataclass(frozen=True)
class SearchContext:
    """The problem, without its pixels. A strategy has it as `self.brief`.

    Attributes:
      task: what to predict.
      channel_count: of the images.
      image_shape: a typical example's spatial shape: its height and width, and in 3D its slices before them.
      train_image_count: the number of training examples: images, slices or volumes.
      min_thickness: for segmentation, 2 * area / perimeter of the thinnest class, in pixels: a disc's radius.
      settings: the user's.
      genome: the network that the user named, if any.
      operators: the morphisms that the user named, if any.
      strategy_options: an instance of the strategy's `Options`, or None for their defaults.
      is_cpu: whether training runs on a CPU.
      has_few_patients: whether the training images come from too few patients to show how people differ.
      anisotropy: in 3D, the spacing between slices over that between pixels; 1 if it is unknown.
    """

    task: Task
    channel_count: int
    image_shape: Size
    train_image_count: int
    min_thickness: float = 0.0
    settings: Settings = dataclasses.field(default_factory=Settings)
    genome: Genome | None = None
    operators: tuple[Morphism, ...] = ()
    strategy_options: Any = None
    is_cpu: bool = True
    has_few_patients: bool = False
    anisotropy: float = 1.0

    @classmethod
    def from_dataset(cls, dataset: Dataset, settings: Settings, spatial_rank: int = 2) -> SearchContext:
        """Measures the training split."""
        task, rows = get_task(dataset.schema), dataset.indices("train")
        examples, spacing = Examples(dataset, spatial_rank), dataset.schema.describe_spacing() or []
        return cls(
            task=task,
            channel_count=dataset.schema.channels,
            image_shape=get_input_shape(examples),
            train_image_count=len(examples.get_rows("train")),
            min_thickness=_measure_min_thickness(dataset, rows, task.classes) if task.segmentation else 0.0,
            settings=settings,
            is_cpu=jax.default_backend() == "cpu",
            has_few_patients=len(np.unique(dataset.sample_groups.patients[rows])) < FEW_PATIENTS_THRESHOLD,
            anisotropy=spacing[2] / max(spacing[:2]) if len(spacing) == 3 else 1.0,
        )

    @property
    def spatial_rank(self) -> int:
        """The spatial axes that every network must have: 2 or 3."""
        return len(self.image_shape)

    def settled(self, genome: Genome) -> Genome:
        """The genome with the recipe fields that the user has fixed. On an accelerator, a batch is one microbatch.

        A decoupled weight decay is set to zero for an optimizer that would add it to the gradient, and dominate that.
        """
        implied: dict[str, float] = {} if self.is_cpu else {"parts": 1}
        if genome.recipe.optimizer in DECOUPLED and self.settings.optimizer not in (None, *DECOUPLED):
            implied["weight_decay"] = 0.0
        return genome.with_recipe(**implied | self.settings.recipe_overrides)

    def fits(self, genome: Genome, limit_fraction: float = 1.0) -> bool:
        """Whether the genome satisfies `--max_params` and `--max_flops`, each multiplied by `limit_fraction`."""
        max_params, max_flops = self.settings.max_params, self.settings.max_flops
        if max_params is not None and genome.params > limit_fraction * max_params:
            return False
        return max_flops is None or genome.flops(self.image_shape) <= limit_fraction * max_flops

    def check_constraints(self, genome: Genome, description: str) -> None:
        """Raises `UserError` if the size limits exclude the genome, which the message calls `description`."""
        if not self.fits(genome):
            limits = [name for name in ("max_params", "max_flops") if getattr(self.settings, name)]
            flags = " and ".join(f"--{name}={getattr(self.settings, name)}" for name in limits)
            raise UserError(
                f"No network satisfies {flags}: {description} has {genome.params:,} parameters and "
                f"{genome.flops(self.image_shape):,} FLOPs. Raise the limit."
            )

    def estimate_step_cost(self, genome: Genome) -> float:
        """The cost of one training step, in the unit of `ComputeBudget.work`."""
        return cost.estimate_step_cost(genome, get_patch_shape(self.task, self.image_shape, genome.recipe))

    def count_epoch_steps(self, genome: Genome, epochs: float) -> int:
        """The steps in `epochs` epochs. An epoch samples one patch of each training image."""
        return max(1, round(epochs * genome.recipe.steps_per_epoch(self.train_image_count)))

    def steps(self, genome: Genome, work: float | None, epochs: float = math.inf) -> int:
        """The steps in `epochs` epochs, or as many as cost `work` if that is fewer."""
        max_steps = math.inf if work is None else max(1, work // self.estimate_step_cost(genome))
        return int(max_steps if epochs == math.inf else min(max_steps, self.count_epoch_steps(genome, epochs)))


def _measure_min_thickness(dataset: Dataset, rows: np.ndarray, class_count: int) -> float:
    areas, perimeters = np.zeros((2, IGNORE_INDEX + 1))
    for row in np.random.default_rng(0).permutation(rows)[:MAX_MEASURED_MASKS]:
        mask = dataset.mask(row)
        areas += np.bincount(mask.ravel(), minlength=len(areas))
        for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            is_boundary = first != second
            perimeters += np.bincount(np.concatenate([first[is_boundary], second[is_boundary]]), minlength=len(areas))
    classes = np.flatnonzero(perimeters[1:class_count]) + 1
    return float((2 * areas[classes] / perimeters[classes]).min()) if len(classes) else 1.0
