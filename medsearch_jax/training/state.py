"""The state that a training step transforms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
from flax import struct
from flax.training import train_state

from medsearch_jax.genome import Genome
from medsearch_jax.model import Network, Variables
from medsearch_jax.training.config import Hyperparameters, TrainConfig
from medsearch_jax.training.optimizers import make_optimizer


class Segment(NamedTuple):
    """A range of steps, over which the schedule's progress rises linearly.

    A run of known length can be one segment from 0 to 1. Under a time budget, each is planned as the last one ends.

    Attributes:
      start_step: int32.
      stop_step: int32, exclusive.
      start_progress: float32, from 0 to 1.
      stop_progress: float32, from 0 to 1.
    """

    start_step: Any
    stop_step: Any
    start_progress: Any
    stop_progress: Any

    @classmethod
    def create(cls, steps: range, start_progress: float = 0.0, stop_progress: float = 1.0) -> Segment:
        """The segment of `steps`, with NumPy scalars."""
        return cls(np.int32(steps.start), np.int32(steps.stop), np.float32(start_progress), np.float32(stop_progress))

    def get_progress(self, step: Any) -> Any:
        """The progress at the middle of a step."""
        fraction = (step - self.start_step + 0.5) / (self.stop_step - self.start_step)
        return self.start_progress + fraction * (self.stop_progress - self.start_progress)


class TrainState(train_state.TrainState):
    """Flax's train state, with batch-norm statistics, the hyperparameters and the position in the schedule."""

    step: Any
    params: Any
    batch_stats: Any
    hyperparameters: Hyperparameters
    segment: Segment
    config: TrainConfig = struct.field(pytree_node=False)

    @property
    def variables(self) -> Variables:
        """The Flax variable tree."""
        return {"params": self.params, "batch_stats": self.batch_stats}


def create_train_state(
    config: TrainConfig, variables: Variables, hyperparameters: Hyperparameters, segment: Segment
) -> TrainState:
    """The state before the first step. It is pure, so it can be jitted and vmapped."""
    apply_fn, tx = _build_static_fields(config)
    params, batch_stats = variables["params"], variables["batch_stats"]
    return TrainState(np.int32(0), apply_fn, params, tx, tx.init(params), batch_stats, hyperparameters, segment, config)


@functools.lru_cache(maxsize=256)
def _build_static_fields(config: TrainConfig) -> tuple[Callable[..., Any], optax.GradientTransformation]:
    """Cached, because functions compare by identity, and states with equal configs must share executables."""
    genome = Genome(config.nodes)
    return Network(genome, momentum=0.0).apply, make_optimizer(config.optimizer, genome)
