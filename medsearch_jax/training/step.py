"""The training step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from medsearch_jax.training.batches import Batch, TrainData, sample_microbatch
from medsearch_jax.training.losses import compute_loss
from medsearch_jax.training.optimizers import one_cycle_schedule
from medsearch_jax.training.state import TrainState

Metrics = dict[str, Array]


class MicrobatchOutput(NamedTuple):
    """A microbatch's loss, its gradients, and the batch-norm statistics that normalized it."""

    loss: Array
    gradients: Any
    batch_stats: Any


def train_step(
    state: TrainState, data: TrainData, key: Array, *, use_running_average: bool = False
) -> tuple[TrainState, Metrics]:
    """Samples and augments a batch, and updates the state by its gradient. It is pure.

    Args:
      state: the weights, the optimizer's state and the hyperparameters.
      data: the images and the training rows.
      key: the training run's key, the same at every step. The step's index is folded into it.
      use_running_average: whether batch norm is frozen at `state.batch_stats`. It must be static.

    Returns:
      The next state, and the scalar `loss` and `learning_rate`.
    """
    config, augmentation = state.config.batch, state.hyperparameters.augmentation
    outputs = []
    for index in range(config.microbatch_count):
        batch = sample_microbatch(config, data, augmentation, key, state.step, index)
        outputs.append(compute_gradients(state, batch, data.split.class_weights, use_running_average))
    return apply_updates(state, outputs)


def compute_gradients(
    state: TrainState, batch: Batch, class_weights: Array, use_running_average: bool = False
) -> MicrobatchOutput:
    """The forward and backward pass of one microbatch. `class_weights` is `[logit_count]`."""
    config, hyperparameters = state.config, state.hyperparameters
    class_weights = jnp.where(hyperparameters.is_balanced, class_weights, 1)

    def loss_fn(params: Any) -> tuple[Array, Any]:
        logits, mutated = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            batch.images,
            train=True,
            use_running_average=use_running_average,
            dropout_rate=hyperparameters.dropout_rate,
            rngs={"dropout": batch.dropout_key},
            mutable="batch_stats",
        )
        return compute_loss(config.batch.task, config.loss, logits, batch.targets, class_weights), mutated

    (loss, mutated), gradients = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return MicrobatchOutput(loss, gradients, mutated["batch_stats"])


def apply_updates(state: TrainState, outputs: Sequence[MicrobatchOutput]) -> tuple[TrainState, Metrics]:
    """Applies the mean gradient of the microbatches, and adds their statistics to the running averages."""
    hyperparameters = state.hyperparameters
    rate_fraction = one_cycle_schedule(state.segment.get_progress(state.step))
    learning_rate = hyperparameters.learning_rate * jnp.where(hyperparameters.is_one_cycle, rate_fraction, 1)
    opt_state = optax.tree.set(state.opt_state, learning_rate=learning_rate, weight_decay=hyperparameters.weight_decay)

    loss, gradients = jax.tree.map(lambda *values: sum(values) / len(values), *(output[:2] for output in outputs))
    momentum = jnp.minimum(hyperparameters.batch_norm_momentum, state.step / (state.step + 1))
    batch_stats = {
        node: _average_statistics(stored, [output.batch_stats[node] for output in outputs], momentum)
        for node, stored in state.batch_stats.items()
    }
    state = state.replace(opt_state=opt_state).apply_gradients(grads=gradients, batch_stats=batch_stats)
    return state, {"loss": loss, "learning_rate": learning_rate}


def _average_statistics(stored: dict[str, Array], measured: list[dict[str, Array]], momentum: Array) -> Any:
    """The statistics of a mixture: `stored` with weight `momentum`, and `measured` with equal parts of the rest.

    If all are equal, as when batch norm is frozen, the result is `stored` exactly.
    """

    def average(old: Array, new: list[Array]) -> Array:
        return old + (1 - momentum) * sum(value - old for value in new) / len(new)

    result = {name: average(old, [stats[name] for stats in measured]) for name, old in stored.items()}
    if {"mean", "var"} <= stored.keys():  # A mixture's variance includes that of its components' means.
        old, *new = ((stats["mean"] - result["mean"]) ** 2 for stats in (stored, *measured))
        result["var"] += average(old, new)
    return result
