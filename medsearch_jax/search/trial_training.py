"""Trains a population segment by segment, with its learning curves and checkpoints."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from medsearch_jax.evaluation.validation import Evaluator
from medsearch_jax.model import Variables
from medsearch_jax.search.protocol import Trial
from medsearch_jax.search.trial_io import TrialOutput
from medsearch_jax.store.workdir import Workdir
from medsearch_jax.training.trainer import Trainer

CHECKPOINT_INTERVAL_SECONDS = 25.0
DIVERGENCE_ERROR = "the loss became NaN, which a lower --learning_rate may avoid"


class SegmentPlan(NamedTuple):
    """The steps to take next, and the schedule's progress after them, from 0 to 1."""

    step_count: int
    stop_progress: float


# Takes a segment's index, the progress so far and the latest step's seconds, if one was measured.
StepScheduler = Callable[[int, float, float | None], SegmentPlan]


@dataclasses.dataclass
class _Position:
    """How far a population has trained. Its fields are the keys of a checkpoint's progress.json."""

    step: int = 0
    segment_index: int = 0
    progress: float = 0.0
    train_seconds: float = 0.0
    is_frozen: bool = False


def get_freeze_progress(trial: Trial) -> float:
    """Returns the progress from which batch norm is frozen: 1 if it never is."""
    return 1.0 if trial.stage == "search" else 1 - trial.genome.recipe.settle


class PopulationTraining:
    """The training of one or more trials in an initialized `Trainer`.

    Args:
      trainer: has a member for each trial.
      evaluators: each member's.
      trial_ids: each member's, under which its checkpoints are stored.
      workdir: where checkpoints are stored and resumed from, or None for no checkpoints.
    """

    def __init__(
        self, trainer: Trainer, evaluators: Sequence[Evaluator], trial_ids: Sequence[int], workdir: Workdir | None
    ) -> None:
        self._trainer, self._evaluators, self._trial_ids, self._workdir = trainer, evaluators, trial_ids, workdir
        self._position = _Position()
        self._curves: list[list[dict[str, Any]]] = [[] for _ in trial_ids]

    def run(
        self,
        scheduler: StepScheduler,
        freeze_progress: float,
        validation_count: int,
        should_stop: Callable[[], bool],
        on_step_progress: Callable[[float], None],
    ) -> list[TrialOutput]:
        """Trains until the progress reaches 1, all members have diverged, or `should_stop` is true.

        Args:
          scheduler: plans each segment.
          freeze_progress: the progress from which batch norm is frozen.
          validation_count: how often to score, at equal intervals of progress.
          should_stop: polled after each dispatch.
          on_step_progress: is given the progress before each segment.
        """
        self._restore_checkpoint()
        trainer, position = self._trainer, self._position
        step_seconds, checkpoint_time = None, time.monotonic()
        while position.progress < 1 and not should_stop() and not all(map(_has_diverged, self._curves)):
            on_step_progress(position.progress)
            step_count, stop_progress = scheduler(position.segment_index, position.progress, step_seconds)
            if position.progress >= freeze_progress and not position.is_frozen:
                trainer.freeze_batch_norm()
                position.is_frozen = True
            trainer.begin_segment(step_count, position.progress, stop_progress)
            start_time = time.monotonic()
            loss_sums = trainer.run_segment(should_stop)
            seconds, steps_taken = time.monotonic() - start_time, trainer.step - position.step
            step_seconds = seconds / steps_taken
            interval_indices = int(position.progress * validation_count), int(stop_progress * validation_count)
            should_score = interval_indices[0] < interval_indices[1] < validation_count and not should_stop()
            self._extend_curves(np.sum(jax.device_get(loss_sums), axis=0).reshape(-1) / steps_taken, should_score)
            position.step, position.progress = trainer.step, stop_progress
            position.segment_index += 1
            position.train_seconds += seconds / len(self._trial_ids)
            is_resumable = steps_taken == step_count and stop_progress < 1
            if is_resumable and time.monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint()
                checkpoint_time = time.monotonic()
        return [self._make_output(index, variables) for index, variables in enumerate(trainer.compute_variables())]

    def _extend_curves(self, losses: np.ndarray, should_score: bool) -> None:
        scores: list[float | None] = [None] * len(losses)
        if should_score:
            for index, variables in enumerate(self._trainer.compute_variables(calibrate=False)):
                scores[index] = self._evaluators[index].score(self._trainer.members[index].genome, variables).value
        for curve, loss, score in zip(self._curves, losses.tolist(), scores, strict=True):
            curve.append({"step": self._trainer.step, "loss": get_finite(loss), "score": get_finite(score)})

    def _make_output(self, index: int, variables: Variables) -> TrialOutput:
        curve = self._curves[index]
        if _has_diverged(curve) or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables)):
            return TrialOutput(error=DIVERGENCE_ERROR)
        score = self._evaluators[index].score(self._trainer.members[index].genome, variables)
        if not math.isfinite(score.value):
            return TrialOutput(error=DIVERGENCE_ERROR)
        curve = [*curve[:-1], *(point | {"score": score.value} for point in curve[-1:])]
        return TrialOutput(variables, score, None, curve, self._trainer.step, self._position.train_seconds)

    def _save_checkpoint(self) -> None:
        if self._workdir:
            for trial_id, arrays, curve in zip(
                self._trial_ids, self._trainer.get_checkpoints(), self._curves, strict=True
            ):
                self._workdir.save_checkpoint(trial_id, arrays, dataclasses.asdict(self._position) | {"curve": curve})

    def _restore_checkpoint(self) -> None:
        """Unless all members have a checkpoint of the same step, they start over."""
        if self._workdir is None:
            return
        loaded = (self._workdir.load_checkpoint(trial_id, {"state": 0}) for trial_id in self._trial_ids)
        checkpoints = [checkpoint for checkpoint in loaded if checkpoint]
        if len(checkpoints) == len(self._trial_ids) and len({record["step"] for _, record in checkpoints}) == 1:
            self._curves = [record.pop("curve") for _, record in checkpoints]
            self._position = _Position(**checkpoints[0][1])
            self._trainer.restore([arrays for arrays, _ in checkpoints], self._position.is_frozen)


def get_finite(value: float | None) -> float | None:
    """Returns `value`, or None for NaN and infinity, which JSON cannot hold."""
    return value if value is not None and math.isfinite(value) else None


def _has_diverged(curve: Sequence[dict[str, Any]]) -> bool:
    return any(point["loss"] is None for point in curve)
