"""Trains one network, or a population of one architecture. It counts steps, and never reads a clock."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.serialization
import jax
import numpy as np
from jax import Array

from medsearch_jax.genome import Genome, Recipe
from medsearch_jax.model import Variables, make_variable_template
from medsearch_jax.training.batches import Teacher, TrainData
from medsearch_jax.training.compilation import compile_async
from medsearch_jax.training.config import Hyperparameters, TrainConfig
from medsearch_jax.training.executors import Executor, FusedExecutor, ThreadedExecutor
from medsearch_jax.training.loader import TrainLoader
from medsearch_jax.training.state import Segment, TrainState, create_train_state
from medsearch_jax.training.streaming import ChunkConfig, ImageStream

STEPS_PER_DISPATCH_ON_ACCELERATOR = 50
STREAMED_STEPS_ON_CPU = 8
MIN_CALIBRATION_STEPS, MAX_CALIBRATION_STEPS = 6, 48
TRAIN_STEPS_PER_CALIBRATION_STEP = 30


@dataclasses.dataclass(frozen=True)
class ExecutionOptions:
    """How steps are compiled and dispatched.

    Attributes:
      precision: the dtype of activations.
      steps_per_dispatch: the steps in one call of an executable. None chooses by the backend.
      gpu_kernels: `deterministic`, `heuristic` or `autotuned`. Only the first is bitwise reproducible.
    """

    precision: str = "float32"
    steps_per_dispatch: int | None = None
    gpu_kernels: str = "deterministic"


class Member(NamedTuple):
    """One network of a population: its genome, its training split, and the key of its batches and dropout."""

    genome: Genome
    loader: TrainLoader
    key: Array


class Trainer:
    """Trains members with equal `TrainConfig`s under `vmap`. Each ends as it would alone, within float tolerance.

    Constructing a trainer starts compiling in the background. The state then stays on the device from `initialize`
    until `compute_variables`.

    Args:
      members: one or more. Their recipes may differ in `Hyperparameters`.
      options: how to compile and dispatch.
      teacher: a network to distill.
      will_freeze: whether to compile the step with frozen batch norm ahead of time too.

    Attributes:
      step: the number of steps taken.
    """

    def __init__(
        self,
        members: Sequence[Member],
        options: ExecutionOptions = ExecutionOptions(),
        teacher: Teacher | None = None,
        will_freeze: bool = False,
    ) -> None:
        self.members, self.step = members, 0
        genome, loader, _ = members[0]
        config = TrainConfig.from_genome(genome, loader.task, loader.image_shape, options.precision)
        self._options, self._buffer, self._is_frozen = options, loader.buffer, False
        self._has_statistics = genome.params > genome.trainable_parameter_count
        self._key = self._stack_keys([member.key for member in members])
        hyperparameters = self._stack([Hyperparameters.from_recipe(member.genome.recipe) for member in members])
        self._initial_values = (hyperparameters, self._stack([Segment.create(range(1))] * len(members)))
        split, teacher = jax.device_put((self._stack([member.loader.split for member in members]), teacher))

        default_step_count = 1 if jax.default_backend() == "cpu" else STEPS_PER_DISPATCH_ON_ACCELERATOR
        self._steps_per_dispatch = options.steps_per_dispatch or default_step_count
        self._is_threaded = jax.default_backend() == "cpu" and self._steps_per_dispatch == len(members) == 1
        self._stream = None
        if self._buffer.streamed:
            max_log_zoom = max(member.genome.recipe.zoom for member in members)
            step_count = STREAMED_STEPS_ON_CPU if self._is_threaded else self._steps_per_dispatch
            self._chunk_config = ChunkConfig.create(
                loader.dataset, config.batch, max_log_zoom, len(members), step_count
            )
            self._steps_per_dispatch = min(self._steps_per_dispatch, self._chunk_config.step_count)
            self._stream = ImageStream(self._buffer, self._chunk_config, split, hyperparameters.augmentation, self._key)
        images = self._stream.get_chunk_shapes() if self._stream else self._buffer.resident_images
        self._data = TrainData(images, self._buffer.labels, split, teacher)

        arguments = (self._stack([make_variable_template(genome)] * len(members)), *self._initial_values)
        self.state: TrainState = jax.eval_shape(functools.partial(_create_states, config=config), *arguments)
        self._executor = self._make_executor(use_running_average=False)
        self._create_states = compile_async(_create_states, *arguments, config=config)
        if will_freeze and self._has_statistics:
            self._make_executor(use_running_average=True)

    def initialize(self, variables: Sequence[Variables]) -> None:
        """Sets each member's initial weights, and waits for the compilation."""
        self.state = self._create_states.result()(self._stack(variables), *self._initial_values)
        self._executor.wait_until_compiled()

    def begin_segment(self, step_count: int, start_progress: float = 0.0, stop_progress: float = 1.0) -> None:
        """Plans the next steps, over which the schedule's progress rises linearly within 0 to 1."""
        self._stop_step = self.step + step_count
        self.state = self._with_segment(self.state, range(self.step, self._stop_step), start_progress, stop_progress)

    def run_segment(self, should_stop: Callable[[], bool] = bool) -> list[Array]:
        """Takes the planned steps, or fewer once `should_stop` is true. Resident data needs no host-device transfer.

        Returns:
          For each dispatch, the sum of its losses: a scalar, or `[member_count]` for a population.
        """
        steps = range(self.step, self._stop_step)
        self.state, self.step, losses = self._run(self.state, self._key, self._stream, steps, should_stop)
        return losses

    def freeze_batch_norm(self) -> None:
        """Calibrates the batch-norm statistics, and uses them in all later steps.

        A small batch's statistics tell the network about the other images in it. Training on without them fits it to
        the statistics that it will have in use.
        """
        self.state = self.state.replace(batch_stats=self._calibrate())
        self._use_running_average()

    def compute_variables(self, calibrate: bool = True) -> list[Variables]:
        """Each member's weights on the host, with calibrated batch-norm statistics or else the running averages."""
        batch_stats = self._calibrate() if calibrate else self.state.batch_stats
        return self._unstack({"params": self.state.params, "batch_stats": batch_stats})

    def get_checkpoints(self) -> list[dict[str, np.ndarray]]:
        """For each member, the arrays from which `restore` continues bitwise identically."""
        contents = (flax.serialization.to_bytes(jax.tree.leaves(state)) for state in self._unstack(self.state))
        return [{"state": np.frombuffer(content, np.uint8)} for content in contents]

    def restore(self, checkpoints: Sequence[dict[str, np.ndarray]], is_frozen: bool) -> None:
        """Continues from `get_checkpoints`. `is_frozen` says whether `freeze_batch_norm` had been called."""
        template, tree = jax.tree.flatten(self.state)
        leaves = self._stack(
            [flax.serialization.from_bytes(template, checkpoint["state"].tobytes()) for checkpoint in checkpoints]
        )
        state = jax.tree.unflatten(tree, leaves)
        self.state, self.step = jax.device_put(state), int(np.max(state.step))
        if is_frozen:
            self._use_running_average()

    def _run(
        self, state: TrainState, key: Array, stream: ImageStream | None, steps: range, should_stop: Callable[[], bool]
    ) -> tuple[TrainState, int, list[Array]]:
        step, data = steps.start, self._data
        losses: list[Array] = []
        while step < steps.stop:
            if stream:
                data = data._replace(images=stream.get_chunk(step))
                step -= step % self._steps_per_dispatch  # A dispatch ends with its chunk.
            state, loss = self._executor(state, data, key)
            step = min(step + self._steps_per_dispatch, steps.stop)
            jax.block_until_ready(losses[-1:])  # At most one dispatch is queued behind the running one.
            losses.append(loss)
            if should_stop():
                break
        return jax.block_until_ready(state), step, losses

    def _calibrate(self) -> Any:
        """The batch-norm statistics of the current weights, averaged over steps with a learning rate of zero.

        A running average would lag behind a short training, and the search would rank that lag.
        """
        if self._is_frozen or not self._has_statistics:
            return self.state.batch_stats
        step_count = np.clip(
            self.step // TRAIN_STEPS_PER_CALIBRATION_STEP, MIN_CALIBRATION_STEPS, MAX_CALIBRATION_STEPS
        )
        hyperparameters = self._stack([_get_calibration_hyperparameters(m.genome.recipe) for m in self.members])
        first_step = self._stack([np.int32(0)] * len(self.members))
        state = self.state.replace(step=jax.device_put(first_step), hyperparameters=jax.device_put(hyperparameters))
        key = self._stack_keys([jax.random.fold_in(member.key, 2**31) for member in self.members])
        stream = self._stream and ImageStream(
            self._buffer, self._chunk_config, self._data.split, hyperparameters.augmentation, key
        )
        state, _, _ = self._run(self._with_segment(state, range(step_count)), key, stream, range(step_count), bool)
        return state.batch_stats

    def _use_running_average(self) -> None:
        if self._has_statistics:
            self._is_frozen, self._executor = True, self._make_executor(use_running_average=True)
            self._executor.wait_until_compiled()

    def _make_executor(self, use_running_average: bool) -> Executor:
        arguments = (self.state, self._data, self._key, use_running_average)
        if self._is_threaded:
            return ThreadedExecutor(*arguments)
        return FusedExecutor(*arguments, self._steps_per_dispatch, self._options.gpu_kernels)

    def _with_segment(self, state: TrainState, steps: range, *progress: float) -> TrainState:
        return state.replace(
            segment=jax.device_put(self._stack([Segment.create(steps, *progress)] * len(self.members)))
        )

    def _stack(self, trees: Sequence[Any]) -> Any:
        """Adds a leading axis of members. A single network has none."""
        return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    def _stack_keys(self, keys: Sequence[Array]) -> Array:
        return jax.random.wrap_key_data(jax.device_put(self._stack([jax.random.key_data(key) for key in keys])))

    def _unstack(self, tree: Any) -> list[Any]:
        tree = jax.device_get(tree)
        if len(self.members) == 1:
            return [tree]
        return [
            jax.tree.map(lambda leaf, index=index: np.asarray(leaf[index]), tree) for index in range(len(self.members))
        ]


def _create_states(
    variables: Variables, hyperparameters: Hyperparameters, segment: Segment, config: TrainConfig
) -> Any:
    if segment.start_step.ndim:
        return jax.vmap(create_train_state, in_axes=(None, 0, 0, 0))(config, variables, hyperparameters, segment)
    return create_train_state(config, variables, hyperparameters, segment)


def _get_calibration_hyperparameters(recipe: Recipe) -> Hyperparameters:
    """Without mixup, whose images have less contrast than any real one. A momentum of 1 gives the plain mean."""
    hyperparameters = Hyperparameters.from_recipe(recipe.replace(learning_rate=0.0, dropout=0.0, mixup=0.0))
    return hyperparameters._replace(batch_norm_momentum=np.float32(1))
