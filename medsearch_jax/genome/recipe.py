"""The training settings of a genome."""

import dataclasses
import math
import numbers
from typing import Any

import jax

from medsearch_jax.errors import UserError

CHOICES = {
    "optimizer": ("muon", "adamw", "adam", "adamax", "rmsprop", "sgd"),
    "schedule": ("one_cycle", "constant"),
    "loss": ("mixed", "dice", "cross_entropy"),
    "flips": ("none", "horizontal", "all"),
}
DECOUPLED = ("muon", "adamw")  # Optimizers with decoupled weight decay, which takes far larger values.


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recipe:
    """The training settings. The floats are pytree leaves: changing one compiles nothing.

    Attributes:
      learning_rate: the peak of the schedule.
      weight_decay: on kernels. `muon` and `adamw` decouple it; the other optimizers add it to the gradient.
      dropout: the rate of every `Dropout` node.
      rotation: the largest random rotation, in degrees.
      shift: the largest random translation, as a fraction of the side.
      zoom: the largest random scale factor, as a natural logarithm.
      jitter: the largest random change of brightness and log contrast, in standard deviations.
      mixup: for classification, the alpha of the Beta(alpha, alpha) weights that interpolate pairs of examples.
      settle: the last fraction of a final training, in which batch-norm statistics are frozen.
      optimizer: `muon`, `adamw`, `adam`, `adamax`, `rmsprop` or `sgd`.
      schedule: `one_cycle` or `constant`.
      loss: for segmentation, `dice`, `cross_entropy` or `mixed`, their sum. Classification uses cross-entropy.
      flips: `none`, `horizontal`, or `all`: both flips and the transposition.
      batch_size: images in a step.
      parts: the microbatches in a batch. Each has its own batch-norm statistics and Dice loss, and its own CPU core.
      crop: the in-plane side of the patches that a segmentation network trains on. None: whole images, up to a limit.
      crop_depth: the slices in a 3D segmentation network's patches. None: whole volumes, up to a limit.
      balance: whether rare classes are weighted up (classification) or sampled more often (segmentation).
    """

    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    dropout: float = 0.0
    rotation: float = 0.0
    shift: float = 0.0
    zoom: float = 0.0
    jitter: float = 0.0
    mixup: float = 0.0
    settle: float = 0.0
    optimizer: str = _static("adam")
    schedule: str = _static("constant")
    loss: str = _static("mixed")
    flips: str = _static("none")
    batch_size: int = _static(8)
    parts: int = _static(1)
    crop: int | None = _static(None)
    crop_depth: int | None = _static(None)
    balance: bool = _static(False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in CHOICES and value not in CHOICES[name]:
                raise UserError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}.")
            if field.type is float and isinstance(value, numbers.Real):  # A leaf may also be traced.
                limit = 1 if name in ("dropout", "settle") else math.inf
                if not 0 <= float(value) < limit:
                    raise UserError(f"{name} must be at least 0 and below {limit}, not {value}.")
                object.__setattr__(self, name, float(value))
        for name in ("batch_size", "parts", "crop", "crop_depth"):
            value = getattr(self, name)
            if not (value is None and name.startswith("crop")) and not (isinstance(value, int) and value >= 1):
                raise UserError(f"{name} must be a positive integer, not {value!r}.")

    def steps_per_epoch(self, images: int) -> int:
        """Returns the steps in one pass over `images` examples. A partial last batch counts as one.

        >>> Recipe(batch_size=8).steps_per_epoch(17)
        3
        """
        return math.ceil(images / self.batch_size)

    def replace(self, **changes: Any) -> Recipe:
        """Returns a copy with the field values in `changes`."""
        return dataclasses.replace(self, **changes)
