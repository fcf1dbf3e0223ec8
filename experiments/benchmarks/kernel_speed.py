"""Compares each tuned CPU kernel with its plain `lax` or Flax form, in the CPU time of a value and its gradients.

taskset -c 0 python experiments/benchmarks/kernel_speed.py
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from absl import app, flags
from jax import Array

from medsearch_jax.genome import BatchNorm, Context, kernels
from medsearch_jax.genome.kernels import convolution, depthwise, pooling
from medsearch_jax.genome.window import Window, make_window
from medsearch_jax.model import runtime

REPEATS = flags.DEFINE_integer("repeats", 10, "Timings of each form, of which the minimum counts.", lower_bound=1)
MATCH = flags.DEFINE_string("match", "", "Runs only the cases whose name contains this text.")

Shape = tuple[int, ...]


class Case(NamedTuple):
    """Two forms of one operation, and the shapes of their arguments."""

    name: str
    tuned: Callable[..., Array]
    plain: Callable[..., Array]
    shapes: tuple[Shape, ...]


def list_cases() -> Iterator[Case]:
    """Yields layers with the shapes that the compact networks and GA-UNet have."""
    for shape, size, stride, features in (
        ((4, 32, 32, 16), 3, 1, 16),
        ((4, 128, 128, 16), 3, 1, 16),
        ((16, 14, 14, 32), 3, 1, 32),
        ((4, 128, 128, 8), 7, 1, 8),
        ((4, 16, 16, 64), 7, 1, 64),
        ((4, 256, 256, 1), 4, 2, 16),
        ((2, 16, 24, 24, 16), 3, 1, 16),
    ):
        window = make_window(len(shape) - 2, size, stride)
        tuned = functools.partial(kernels.convolve, window=window)
        plain = functools.partial(convolution.convolve_with_lax, window)
        yield Case(f"convolve, stride {stride}", tuned, plain, (shape, (*window.shape, shape[-1], features)))
    for shape in ((4, 32, 32, 24), (4, 128, 128, 16)):
        window, block, channels = make_window(2, 3), make_window(2, 2, 2), shape[-1]
        tuned = functools.partial(kernels.convolve_depthwise, window=window)
        plain = functools.partial(depthwise.convolve_depthwise_with_lax, window)
        yield Case("convolve_depthwise", tuned, plain, (shape, (3, 3, channels)))
        plain = functools.partial(convolution.convolve_transposed_with_lax, block.shape)
        yield Case("convolve_transposed", kernels.convolve_transposed, plain, (shape, (2, 2, channels, 8), (8,)))
        for pool_window in (block, make_window(2, 3, 2)):
            for name, pool, lax_pool in (
                ("max_pool", kernels.max_pool, apply_flax_max_pool),
                ("sum_pool", kernels.sum_pool, pooling.sum_pool_with_lax),
            ):
                tuned, plain = functools.partial(pool, window=pool_window), functools.partial(lax_pool, pool_window)
                yield Case(f"{name}, window {pool_window.shape[0]}", tuned, plain, (shape,))
        tuned = functools.partial(kernels.repeat_pixels, factors=block.shape)
        yield Case("repeat_pixels", tuned, functools.partial(pooling.repeat_pixels_with_lax, block.shape), (shape,))
        yield Case("normalize_batch", apply_batch_norm, apply_flax_batch_norm, (shape, (channels,), (channels,)))
        yield Case("elu", kernels.elu, jax.nn.elu, (shape,))
        yield Case("sample_uniform", multiply_by_hashed_noise, multiply_by_jax_noise, (shape,))


def apply_flax_max_pool(window: Window, x: Array) -> Array:
    """Applies Flax's max pooling."""
    return nn.max_pool(x, window.shape, window.strides, window.padding)


def apply_batch_norm(x: Array, scale: Array, bias: Array) -> Array:
    """Applies the project's batch norm in training mode."""
    weights = {"scale": scale, "bias": bias} | jax.lax.stop_gradient(BatchNorm().statistics([x]))
    return BatchNorm().forward(weights, [x], Context(x.shape[1:-1], training=True))


def apply_flax_batch_norm(x: Array, scale: Array, bias: Array) -> Array:
    """Applies Flax's batch norm in training mode."""
    layer = nn.BatchNorm(use_running_average=False, use_fast_variance=False)
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x, mutable=True)[0]


def multiply_by_hashed_noise(x: Array) -> Array:
    """Multiplies `x` by `sample_uniform`, with a seed that XLA cannot treat as a constant."""
    return x * kernels.sample_uniform(jax.lax.optimization_barrier(np.uint32(1)), x.shape)


def multiply_by_jax_noise(x: Array) -> Array:
    """Multiplies `x` by `jax.random.uniform`, with a seed that XLA cannot treat as a constant."""
    return x * jax.random.uniform(jax.random.key(jax.lax.optimization_barrier(np.uint32(1))), x.shape)


def compute_value_and_gradients(
    function: Callable[..., Array], cotangent: Array, *arguments: Array
) -> tuple[Array, ...]:
    """Returns the output of `function` and the gradient of each argument."""
    value, backward = jax.vjp(function, *arguments)
    return value, *backward(cotangent)


def measure_milliseconds(case: Case, repeats: int) -> tuple[float, float]:
    """Returns the minimum CPU times of the tuned and the plain form, which run alternately."""
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
    cotangent = rng.standard_normal(jax.eval_shape(case.plain, *arguments).shape, np.float32)
    arrays = jax.device_put([cotangent, *arguments])
    functions = [jax.jit(functools.partial(compute_value_and_gradients, form)) for form in (case.tuned, case.plain)]
    seconds = np.zeros((1 + repeats, 2))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.process_time()
        jax.block_until_ready(functions[index](*arrays))
        seconds[repeat, index] = time.process_time() - start
    tuned, plain = 1000 * seconds[1:].min(0)  # The first call compiles.
    return tuned, plain


def main(_: list[str]) -> None:
    """Prints a Markdown table with a row for each case."""
    runtime.configure()
    print("| Kernel | Shapes | Tuned, ms | Plain, ms | Plain / tuned |\n|---|---|---|---|---|")
    for case in list_cases():
        if MATCH.value in case.name:
            tuned, plain = measure_milliseconds(case, REPEATS.value)
            shapes = ", ".join("x".join(map(str, shape)) for shape in case.shapes[:2])
            print(f"| {case.name} | {shapes} | {tuned:.2f} | {plain:.2f} | {plain / tuned:.1f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
