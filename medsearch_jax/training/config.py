"""A recipe, split into what a compiled step depends on and what it takes as arrays."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from medsearch_jax.genome import Genome, Node, Recipe, Size, Task

MAX_PATCH_SIDE = 512
MAX_VOLUME_PATCH_SHAPE = (48, 128, 128)
MIN_MICROBATCH_SIZE = 2
BATCH_NORM_MOMENTUM = 0.9
FOREGROUND_PROBABILITY = 1 / 3
MIXUP_QUANTILE_COUNT = 256


@dataclasses.dataclass(frozen=True)
class BatchConfig:
    """The static description of a training batch.

    Attributes:
      task: what the targets mean.
      patch_shape: the spatial shape of each example.
      batch_size: the examples in a step.
      microbatch_count: the equal slices of a batch. Each has its own batch-norm statistics and Dice loss.
      precision: the dtype of the images, and so of all activations.
    """

    task: Task
    patch_shape: Size
    batch_size: int
    microbatch_count: int
    precision: str = "float32"

    @property
    def slice_count(self) -> int:
        """The slices in a patch: 1 in 2D."""
        return math.prod(self.patch_shape[:-2])


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """All that a compiled step depends on. Genomes with equal configs share executables, and can be vmapped."""

    nodes: tuple[Node, ...]
    batch: BatchConfig
    optimizer: str
    loss: str

    @classmethod
    def from_genome(cls, genome: Genome, task: Task, image_shape: Size, precision: str = "float32") -> TrainConfig:
        """The config that trains `genome` on images whose typical spatial shape is `image_shape`."""
        recipe = genome.recipe
        patch_shape = get_patch_shape(task, image_shape, recipe)
        batch = BatchConfig(task, patch_shape, recipe.batch_size, get_microbatch_count(recipe), precision)
        return cls(genome.nodes, batch, recipe.optimizer, recipe.loss)


class Augmentation(NamedTuple):
    """The strengths of sampling and augmentation, as float32 arrays.

    Attributes:
      max_rotation: in radians.
      max_translation: as a fraction of the patch's side.
      max_log_zoom: the natural logarithm of the largest scale factor.
      intensity_jitter: the largest bias and log gain, in standard deviations.
      flip_probabilities: `[3]`, of a vertical flip, a horizontal flip and a transposition. The slice order is
        reversed with the first probability.
      foreground_probability: of centering a patch on a rare class, if there is one.
      mixup_quantiles: `[MIXUP_QUANTILE_COUNT]`, equally likely weights of an example's mixup partner.
    """

    max_rotation: Any
    max_translation: Any
    max_log_zoom: Any
    intensity_jitter: Any
    flip_probabilities: Any
    foreground_probability: Any
    mixup_quantiles: Any


class Hyperparameters(NamedTuple):
    """The part of a recipe that a step takes as arrays: no value recompiles, and all can differ under `vmap`.

    Attributes:
      learning_rate: the peak of the schedule.
      is_one_cycle: whether the schedule is `one_cycle` or `constant`.
      weight_decay: on kernels.
      dropout_rate: of every `Dropout` node.
      batch_norm_momentum: the weight of the stored statistics in their running average.
      is_balanced: whether the loss applies the data's class weights.
      augmentation: the strengths of sampling and augmentation.
    """

    learning_rate: Any
    is_one_cycle: Any
    weight_decay: Any
    dropout_rate: Any
    batch_norm_momentum: Any
    is_balanced: Any
    augmentation: Augmentation

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Hyperparameters:
        """The recipe's values as NumPy scalars and arrays."""
        flips = [recipe.flips == "all", recipe.flips != "none", recipe.flips == "all"]
        augmentation = Augmentation(
            max_rotation=np.float32(math.radians(recipe.rotation)),
            max_translation=np.float32(recipe.shift),
            max_log_zoom=np.float32(recipe.zoom),
            intensity_jitter=np.float32(recipe.jitter),
            flip_probabilities=np.array(flips, np.float32) / 2,
            foreground_probability=np.float32(FOREGROUND_PROBABILITY * recipe.balance),
            mixup_quantiles=_compute_mixup_quantiles(recipe.mixup),
        )
        return cls(
            learning_rate=np.float32(recipe.learning_rate),
            is_one_cycle=np.bool(recipe.schedule == "one_cycle"),
            weight_decay=np.float32(recipe.weight_decay),
            dropout_rate=np.float32(recipe.dropout),
            batch_norm_momentum=np.float32(BATCH_NORM_MOMENTUM),
            is_balanced=np.bool(recipe.balance),
            augmentation=augmentation,
        )


def get_max_patch_shape(spatial_rank: int) -> Size:
    """The largest region that is trained on by default, or scored during a search."""
    return MAX_VOLUME_PATCH_SHAPE if spatial_rank == 3 else (MAX_PATCH_SIDE, MAX_PATCH_SIDE)


def get_patch_shape(task: Task, image_shape: Size, recipe: Recipe) -> Size:
    """The spatial shape of training examples: the image's for classification, and at most the crop for segmentation."""
    if not task.segmentation:
        return image_shape
    crops = (recipe.crop_depth, recipe.crop, recipe.crop)[-len(image_shape) :]
    limits = get_max_patch_shape(len(image_shape))
    return tuple(min(side, crop or limit) for side, crop, limit in zip(image_shape, crops, limits, strict=True))


def get_microbatch_count(recipe: Recipe) -> int:
    """`recipe.parts`, or fewer where the microbatches would be unequal or too small for batch norm."""
    count = math.gcd(recipe.parts, recipe.batch_size)
    return count if recipe.batch_size >= MIN_MICROBATCH_SIZE * count else 1


def _compute_mixup_quantiles(alpha: float) -> np.ndarray:
    """Quantiles of min(w, 1 - w) for w ~ Beta(alpha, alpha). A lookup avoids `jax.random.beta`'s rejection loops."""
    if not alpha:
        return np.zeros(MIXUP_QUANTILE_COUNT, np.float32)
    probabilities = (np.arange(MIXUP_QUANTILE_COUNT) + 0.5) / MIXUP_QUANTILE_COUNT / 2
    return scipy.special.betaincinv(alpha, alpha, probabilities).astype(np.float32)
