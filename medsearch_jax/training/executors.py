"""The two ways to run consecutive training steps: a loop inside one executable, and a Python loop over threads."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from medsearch_jax.training.batches import Batch, StreamedImages, TrainData, sample_microbatch
from medsearch_jax.training.compilation import compile_async
from medsearch_jax.training.config import Augmentation, BatchConfig
from medsearch_jax.training.state import TrainState
from medsearch_jax.training.step import MicrobatchOutput, apply_updates, compute_gradients, train_step

_microbatch_pool = ThreadPoolExecutor(thread_name_prefix="medsearch-microbatch")


class Executor(Protocol):
    """Compiled training steps. Compilation starts in the background when the executor is constructed."""

    def wait_until_compiled(self) -> None:
        """Blocks until a call would start without delay. Raises what compiling raised."""

    def __call__(self, state: TrainState, data: TrainData, key: Array) -> tuple[TrainState, Array]:
        """Takes the steps of one dispatch, and returns the next state and the sum of their losses."""


def train_steps(
    state: TrainState, data: TrainData, key: Array, *, max_step_count: int, use_running_average: bool = False
) -> tuple[TrainState, Array]:
    """Loops over `train_step`, up to the end of `state.segment` or of the streamed images. It is pure.

    For a population, `state`, `key`, `data.split` and streamed images have a leading axis of members, and the step
    is vmapped. The trip count is computed on the device, so that one executable serves segments of any length.

    Returns:
      The next state, and each member's sum of losses.
    """
    step_fn = functools.partial(train_step, use_running_average=use_running_average)
    is_streamed = isinstance(data.images, StreamedImages)
    if key.ndim:
        data_axes: Any = TrainData(images=0 if is_streamed else None, labels=None, split=0, teacher=None)  # type: ignore[arg-type]
        step_fn = jax.vmap(step_fn, in_axes=(0, data_axes, 0))

    def take_step(_: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, metrics = step_fn(carry[0], data, key)
        return state, carry[1] + metrics["loss"]

    first_step = data.images.first_step if isinstance(data.images, StreamedImages) else state.step
    step_count = jnp.min(jnp.minimum(first_step + max_step_count, state.segment.stop_step) - state.step)
    return jax.lax.fori_loop(0, step_count, take_step, (state, jnp.zeros(key.shape)))


class FusedExecutor:
    """Many steps of a whole population in one dispatch. It is the default on an accelerator.

    The arguments' arrays may be `jax.ShapeDtypeStruct`s.
    """

    def __init__(
        self,
        state: TrainState,
        data: TrainData,
        key: Array,
        use_running_average: bool,
        steps_per_dispatch: int,
        gpu_kernels: str,
    ) -> None:
        static_arguments = {"max_step_count": steps_per_dispatch, "use_running_average": use_running_average}
        self._train_steps = compile_async(train_steps, state, data, key, gpu_kernels=gpu_kernels, **static_arguments)

    def wait_until_compiled(self) -> None:
        self._train_steps.result()

    def __call__(self, state: TrainState, data: TrainData, key: Array) -> tuple[TrainState, Array]:
        return self._train_steps.result()(state, data, key)


class ThreadedExecutor:
    """`train_step` for one network on the CPU, with a thread for each microbatch.

    XLA spreads a small network over cores poorly, and runs convolutions more slowly inside a loop. The step's three
    stages are compiled separately, so that all architectures share the sampler. The arguments' arrays may be
    `jax.ShapeDtypeStruct`s.
    """

    def __init__(self, state: TrainState, data: TrainData, key: Array, use_running_average: bool) -> None:
        config, augmentation = state.config.batch, state.hyperparameters.augmentation
        self._indices = jax.device_put([np.int32(index) for index in range(config.microbatch_count)])
        sample_arguments = (data, augmentation, key, state.step, self._indices[0])
        batch = _sample.eval_shape(*sample_arguments, config=config)
        output = MicrobatchOutput(np.float32(0), state.params, state.batch_stats)  # type: ignore[arg-type]
        gradient_arguments = (state.replace(opt_state=None), batch, data.split.class_weights)
        self._stages = (
            compile_async(compute_gradients, *gradient_arguments, use_running_average=use_running_average),
            compile_async(_sample, *sample_arguments, config=config),
            compile_async(apply_updates, state, [output] * config.microbatch_count),
        )

    def wait_until_compiled(self) -> None:
        for stage in self._stages:
            stage.result()

    def __call__(self, state: TrainState, data: TrainData, key: Array) -> tuple[TrainState, Array]:
        compute, sample, apply = (stage.result() for stage in self._stages)
        model_state = state.replace(opt_state=None)

        def run_microbatch(index: Array) -> MicrobatchOutput:
            batch = sample(data, state.hyperparameters.augmentation, key, state.step, index)
            return compute(model_state, batch, data.split.class_weights)

        futures = [_microbatch_pool.submit(run_microbatch, index) for index in self._indices[1:]]
        next_state, metrics = apply(state, [run_microbatch(self._indices[0]), *(f.result() for f in futures)])
        return next_state, metrics["loss"]


@functools.partial(jax.jit, static_argnames="config")
def _sample(
    data: TrainData, augmentation: Augmentation, key: Array, step: Array, index: Array, config: BatchConfig
) -> Batch:
    return sample_microbatch(config, data, augmentation, key, step, index)
