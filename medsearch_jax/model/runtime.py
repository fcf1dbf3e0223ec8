"""Process-wide settings that make JAX fast. Training or predicting applies them; importing the package does not."""

import ctypes
import functools
import os
import platform
import warnings
from pathlib import Path

import jax

# glibc's mallopt(3) parameters.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX, M_ARENA_MAX = -1, -2, -4, -8


@functools.cache
def configure() -> None:
    """Enables the persistent compilation cache, and keeps glibc from unmapping XLA's buffers between steps.

    If JAX has not computed anything yet, CPU executables will also run in the thread that calls them.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "medsearch_jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
        # A thread can read an entry that another is still writing. JAX then compiles, so nothing is lost. Its own
        # lock comes with a size limit that scans the whole directory at every write.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry", UserWarning)
    if libc := _load_glibc():
        libc.mallopt(M_ARENA_MAX, 1)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_TOP_PAD, 2**26)


def release_memory() -> None:
    """Returns to the operating system the free pages that `configure` makes glibc keep."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
