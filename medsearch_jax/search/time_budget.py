"""Converts wall-clock time into cost and steps, from measurements of this machine."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from medsearch_jax.genome import Genome
from medsearch_jax.search.cost import estimate_image_cost
from medsearch_jax.search.trial_training import SegmentPlan
from medsearch_jax.training.loader import TrainLoader

SPEED_WINDOW, OVERHEAD_WINDOW = 20, 10  # In trials.
SPEED_QUANTILE = 0.75  # Background compilation slows some trials. Their lost time counts as overhead.
MIN_OVERHEAD_SECONDS = 0.05
FIRST_SEGMENT_STEPS = 4
MIN_SEGMENT_SECONDS, MAX_SEGMENT_SECONDS = 0.5, 20.0
FINALIZATION_SECONDS = 3.0
FINALIZATION_SECONDS_PER_MASK_PIXEL = 1e-7
FINALIZATION_SECONDS_PER_MASK_SLICE = 1e-3
EVALUATED_TRAIN_IMAGE_COUNT = 256


class Throughput(NamedTuple):
    """How fast this machine runs trials.

    Attributes:
      speed: the cost of the steps that it takes in a second.
      overhead_seconds: what a trial takes besides its steps.
    """

    speed: float = 1.0
    overhead_seconds: float = MIN_OVERHEAD_SECONDS

    def update(self, records: Sequence[dict[str, Any]]) -> Throughput:
        """Returns the estimate from the latest lines of trials.jsonl, with this one as the first sample."""
        timed = [record for record in records if record["busy_seconds"] and record["work"]]
        speeds = [self.speed, *(record["work"] / record["busy_seconds"] for record in timed)]
        speed = float(np.quantile(speeds[-SPEED_WINDOW:], SPEED_QUANTILE))
        overheads = [record["seconds"] - record["work"] / speed for record in records if record["stage"] == "search"]
        overhead = statistics.fmean([self.overhead_seconds, *overheads][-OVERHEAD_WINDOW:])
        return Throughput(speed, max(overhead, MIN_OVERHEAD_SECONDS))


def estimate_finalization_seconds(loader: TrainLoader, genome: Genome, speed: float) -> float:
    """Returns the time to save the models, evaluate `genome` and write the report."""
    counts = {split: len(loader.examples.get_rows(split)) for split in ("train", "val", "test")}
    slice_count, pixel_count = math.prod(loader.image_shape[:-2]), math.prod(loader.image_shape)
    example_count = counts["val"] + counts["test"] + min(counts["train"], EVALUATED_TRAIN_IMAGE_COUNT / slice_count)
    forward_seconds = estimate_image_cost(genome, loader.image_shape) / 3 / speed
    mask_seconds = slice_count * FINALIZATION_SECONDS_PER_MASK_SLICE + pixel_count * FINALIZATION_SECONDS_PER_MASK_PIXEL
    return FINALIZATION_SECONDS + example_count * (forward_seconds + loader.task.segmentation * mask_seconds)


def plan_segment(
    progress: float, step_seconds: float | None, remaining_seconds: float, planned_steps: int
) -> SegmentPlan:
    """Plans the next steps so that training ends on time.

    The learning rate follows the progress, so it reaches zero as time runs out, whatever a step costs.

    Args:
      progress: so far, from 0 to 1.
      step_seconds: measured in the previous segment, or None before the first.
      remaining_seconds: for this training.
      planned_steps: the cost model's estimate for the whole training.
    """
    if step_seconds is None:
        step_count, remaining_steps = FIRST_SEGMENT_STEPS, max(planned_steps, 10 * FIRST_SEGMENT_STEPS)
    else:
        remaining_steps = max(1, round(remaining_seconds / step_seconds))
        seconds = np.clip(remaining_seconds * min(0.3, 0.02 + progress), MIN_SEGMENT_SECONDS, MAX_SEGMENT_SECONDS)
        step_count = min(remaining_steps, math.ceil(seconds / step_seconds))
    return SegmentPlan(step_count, round(progress + (1 - progress) * step_count / remaining_steps, 6))
