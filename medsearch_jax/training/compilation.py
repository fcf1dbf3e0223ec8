"""Compiles XLA executables ahead of time on host threads, and keeps the most recently used."""

import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.stages import Compiled

from medsearch_jax.model import runtime

# Each executable holds megabytes and dozens of memory mappings, of which Linux allows a process 65,530.
MAX_EXECUTABLES = 96
EVICTIONS_PER_CLEANUP = 96
GPU_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "deterministic": {"xla_gpu_deterministic_ops": True},  # It also disables autotuning.
    "heuristic": {"xla_gpu_autotune_level": 0},
    "autotuned": {},
}

_pool = ThreadPoolExecutor(os.process_cpu_count(), thread_name_prefix="medsearch-compile")
_executables: collections.OrderedDict[Hashable, Future[Compiled]] = collections.OrderedDict()
_lock = threading.Lock()
_eviction_counter = itertools.count(1)


def get_compiler_options(gpu_kernels: str) -> dict[str, Any]:
    """XLA's options for the default backend. They apply to one executable, and not to the process."""
    if jax.default_backend() == "cpu":
        return {"xla_backend_optimization_level": 2}  # Level 3 compiles 60% longer, and runs no faster.
    return GPU_COMPILER_OPTIONS[gpu_kernels]


def compile_async(
    function: Callable[..., Any], *arguments: Any, gpu_kernels: str = "deterministic", **static_arguments: Hashable
) -> Future[Compiled]:
    """Starts compiling `function`, unless it is cached or already compiling.

    Args:
      function: a pure function.
      *arguments: pytrees of arrays or `jax.ShapeDtypeStruct`s. Only their structure, shapes and dtypes are used.
      gpu_kernels: a key of `GPU_COMPILER_OPTIONS`.
      **static_arguments: keyword arguments to compile in.

    Returns:
      The future executable, which takes values like `arguments`.
    """
    leaves, tree = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    options = get_compiler_options(gpu_kernels)
    cache_key = (function, tuple(static_arguments.items()), tuple(options.items()), tree, shapes)
    with _lock:
        future = _executables.pop(cache_key, None)
        if future is None or (future.done() and (future.cancelled() or future.exception())):
            # JAX's own caches refer to this wrapper weakly, so they release the executable when it is evicted.
            jitted = jax.jit(functools.partial(function, **static_arguments), compiler_options=options)
            future = _pool.submit(lambda: jitted.lower(*jax.tree.unflatten(tree, shapes)).compile())
        _executables[cache_key] = future
        if len(_executables) > MAX_EXECUTABLES:
            _evict_oldest()
    return future


def cancel_pending_compilations() -> None:
    """Cancels the compilations that have not started."""
    with _lock:
        for future in _executables.values():
            future.cancel()


def clear_executables() -> None:
    """Drops all cached executables."""
    with _lock:
        _executables.clear()


def _evict_oldest() -> None:
    _executables.popitem(last=False)
    if next(_eviction_counter) % EVICTIONS_PER_CLEANUP == 0:
        jax.clear_caches()  # The traces of `jax.numpy` functions, for every shape seen so far.
        runtime.release_memory()
