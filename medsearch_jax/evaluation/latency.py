"""A model's inference latency on this machine."""

import os
import platform
import statistics
import time
from typing import Any

import jax
import numpy as np

from medsearch_jax.model.inference import VOLUME_TILE_SIDE, get_max_batch_size
from medsearch_jax.model.trained import Model

_MAX_TIMED_SECONDS = 0.1
_MAX_REPEAT_COUNT = 9


def measure_latency(model: Model, image: np.ndarray) -> dict[str, Any]:
    """Times `model.probabilities` on a preprocessed [*spatial, channels] image or volume, after compilation.

    Of a large volume, it times one tile.

    Returns:
      The median milliseconds for one image alone (`single_ms`) and per image in a batch (`batched_ms`), with the
      image's `size`, the `batch` size and the `hardware`.
    """
    if image.ndim == 4 and model.task.segmentation:
        image = image[(slice(VOLUME_TILE_SIDE),) * 3]
    batch_size = get_max_batch_size(image.shape[:-1])
    return {
        "size": image.shape[:-1],
        "single_ms": _time_per_image(model, [image]),
        "batched_ms": _time_per_image(model, [image] * batch_size),
        "batch": batch_size,
        "hardware": f"{jax.devices()[0].device_kind} ({platform.machine()} host, {os.process_cpu_count()} CPU cores)",
    }


def _time_per_image(model: Model, images: list[np.ndarray]) -> float:
    list(model.probabilities(images))  # Compiles for this batch size.
    durations: list[float] = []
    while len(durations) < _MAX_REPEAT_COUNT and sum(durations) < _MAX_TIMED_SECONDS:
        start = time.perf_counter()
        list(model.probabilities(images))
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations) / len(images)
