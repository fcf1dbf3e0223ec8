"""Measures the time and the peak anonymous memory of a call. That excludes memory-mapped files."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

POLL_INTERVAL_SECONDS = 0.02


def measure_in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Returns the seconds of `function(*arguments)` in a new process, and that process's peak in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_call, function, *arguments).result()


def _measure_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    process, stop_event, peak_bytes = psutil.Process(), threading.Event(), 0

    def poll_memory() -> None:
        nonlocal peak_bytes
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            memory = process.memory_info()
            peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))

    threading.Thread(target=poll_memory, daemon=True).start()
    start_time = time.perf_counter()
    function(*arguments)
    stop_event.set()
    return time.perf_counter() - start_time, peak_bytes / 1e9
