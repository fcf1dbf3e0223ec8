"""Runs trials on this process's device: from a trial, a key and its parent's weights to an output."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import psutil

from medsearch_jax.data import Dataset
from medsearch_jax.errors import UserError
from medsearch_jax.evaluation.validation import Evaluator
from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables, init_variables, make_variable_template, runtime
from medsearch_jax.morphisms import apply_edits, join
from medsearch_jax.search.cost import estimate_step_cost
from medsearch_jax.search.protocol import Trial
from medsearch_jax.search.trial_io import GenomeWithVariables, TrialInput, TrialOutput
from medsearch_jax.search.trial_training import (
    PopulationTraining,
    SegmentPlan,
    StepScheduler,
    get_finite,
    get_freeze_progress,
)
from medsearch_jax.store.workdir import Workdir
from medsearch_jax.training.batches import Teacher
from medsearch_jax.training.config import TrainConfig
from medsearch_jax.training.loader import TrainLoader
from medsearch_jax.training.trainer import ExecutionOptions, Member, Trainer

MAX_SEGMENT_COST = 8.0
CURVE_POINT_COUNTS = {"search": 4, "front": 4, "member": 4, "final": 20, "fold": 20}
TIMED_VALIDATION_COUNT = 4
MIN_PROBE_SECONDS = 0.15
BYTES_PER_PARAMETER = 24  # The weights, their gradients and the optimizer's moments, before and after a step.
MAX_MEMORY_FRACTION = 0.8


class StepTiming(NamedTuple):
    """The seconds of a training step, and those that a trial takes besides its steps with nothing compiled."""

    step_seconds: float
    overhead_seconds: float


class TrialRunner:
    """What all trials of a run share: the data on the device, the validation set and the execution options.

    Args:
      dataset: the data.
      fitness: the name of the validation score.
      options: how to compile and dispatch.
      folds: the data sets that `Trial.fold` indexes.
      spatial_rank: that of all trials' networks.
    """

    def __init__(
        self,
        dataset: Dataset,
        fitness: str = "smooth",
        options: ExecutionOptions | None = None,
        folds: Sequence[Dataset] = (),
        spatial_rank: int = 2,
    ) -> None:
        runtime.configure()
        for split in ("train", "val"):
            if not len(dataset.indices(split)):
                raise UserError(f"The data has no {split} images. Add images, or mark some rows as {split}.")
        self.dataset, self.fitness, self.options, self.folds = dataset, fitness, options or ExecutionOptions(), folds
        self.loader = TrainLoader(dataset, spatial_rank=spatial_rank)
        self._loaders = {None: self.loader} | {
            i: TrainLoader(fold, self.loader.buffer, spatial_rank) for i, fold in enumerate(folds)
        }
        # A fold's metrics come from its validation rows, so its thresholds must not.
        self._evaluators = {
            fold: Evaluator(loader, fitness, fit_thresholds=fold is None, gpu_kernels=self.options.gpu_kernels)
            for fold, loader in self._loaders.items()
        }

    def get_population_key(self, trial: Trial) -> Hashable:
        """Returns a value that is equal for trials that can train as one population."""
        schedule = (trial.steps, trial.stage, trial.time_weight, get_freeze_progress(trial))
        return self._get_config(trial), schedule, trial.teacher, trial.ensemble_member_ids

    def compile(self, trials: Sequence[Trial], teacher: Genome | None = None) -> None:
        """Starts compiling, in the background, what `run` needs for a population that distills `teacher`."""
        if self._get_memory_error(trials):
            return
        if not trials[0].ensemble_member_ids:
            keys = [jax.random.key(0)] * len(trials)
            self._make_trainer(trials, keys, (teacher, make_variable_template(teacher)) if teacher else None)
        for trial in trials:
            self._evaluators[trial.fold].compile(trial.genome)

    def run(
        self,
        inputs: Sequence[TrialInput],
        should_stop: Callable[[], bool] = bool,
        make_scheduler: Callable[[Sequence[int]], StepScheduler] | None = None,
        workdir: Workdir | None = None,
        on_step_progress: Callable[[float], None] = lambda _: None,
    ) -> list[TrialOutput]:
        """Runs one trial, or several with equal population keys under `vmap`.

        Running out of memory and diverging are outputs. Any other error is a bug, and is raised.

        Args:
          inputs: what to train.
          should_stop: polled after each dispatch. Once it is true, the weights are scored as they are.
          make_scheduler: decides the steps in place of `trial.steps`. It takes the ids of the trials that train
            together, since a population that runs out of memory is retried member by member.
          workdir: where to store checkpoints to resume from.
          on_step_progress: is given the progress, from 0 to 1.
        """
        trials, trial_ids = [trial_input.trial for trial_input in inputs], [trial_input.id for trial_input in inputs]
        error = self._get_memory_error(trials)
        try:
            if trials[0].ensemble_member_ids:
                return [self._score_ensemble(trial_input) for trial_input in inputs]
            if not error:
                scheduler = make_scheduler(trial_ids) if make_scheduler else None
                return self._train(inputs, should_stop, scheduler, workdir, on_step_progress)
        except (MemoryError, jax.errors.JaxRuntimeError) as exception:
            error = _describe_memory_error(exception)
        if len(inputs) > 1:
            return [
                self.run([trial_input], should_stop, make_scheduler, workdir, on_step_progress)[0]
                for trial_input in inputs
            ]
        return [TrialOutput(error=error)]

    def measure_step(self, trial: Trial) -> StepTiming | None:
        """Times a few steps of a trial's network from random weights. Returns None if it runs out of memory."""
        if self._get_memory_error([trial]):
            return None
        start_time, key, evaluator = time.monotonic(), jax.random.key(0), self._evaluators[None]
        try:
            trainer = self._make_trainer([Trial(trial.genome, trial.steps)], [key], None)
            evaluator.compile(trial.genome)
            variables = init_variables(key, trial.genome)
            trainer.initialize([variables])
            evaluator.score(trial.genome, variables)
            return StepTiming(
                overhead_seconds=time.monotonic() - start_time, step_seconds=measure_step_seconds(trainer)
            )
        except (MemoryError, jax.errors.JaxRuntimeError) as exception:
            _describe_memory_error(exception)
            return None

    def _train(
        self,
        inputs: Sequence[TrialInput],
        should_stop: Callable[[], bool],
        scheduler: StepScheduler | None,
        workdir: Workdir | None,
        on_step_progress: Callable[[float], None],
    ) -> list[TrialOutput]:
        trials, keys = (
            [trial_input.trial for trial_input in inputs],
            [jax.random.wrap_key_data(trial_input.key_data) for trial_input in inputs],
        )
        trainer = self._make_trainer(trials, [jax.random.fold_in(key, 1) for key in keys], inputs[0].teacher)
        evaluators = [self._evaluators[trial.fold] for trial in trials]
        for trial, evaluator in zip(trials, evaluators, strict=True):
            evaluator.compile(trial.genome)
        variables = [
            _get_initial_variables(trial_input, jax.random.fold_in(key, 0))
            for trial_input, key in zip(inputs, keys, strict=True)
        ]
        start_scores = [
            get_finite(evaluator.score(trial_input.trial.genome, initial).value)
            if trial_input.parent and trial_input.trial.edits
            else None
            for trial_input, evaluator, initial in zip(inputs, evaluators, variables, strict=True)
        ]
        trainer.initialize(variables)
        validation_count = TIMED_VALIDATION_COUNT if scheduler else CURVE_POINT_COUNTS["final"]
        outputs = PopulationTraining(trainer, evaluators, [trial_input.id for trial_input in inputs], workdir).run(
            scheduler or self._make_fixed_scheduler(trials[0]),
            get_freeze_progress(trials[0]),
            validation_count if trials[0].stage == "final" else 1,
            should_stop,
            on_step_progress,
        )
        return [output._replace(start_score=score) for output, score in zip(outputs, start_scores, strict=True)]

    def _make_trainer(
        self, trials: Sequence[Trial], keys: Sequence[jax.Array], teacher: GenomeWithVariables | None
    ) -> Trainer:
        members = [Member(t.genome, self._loaders[t.fold], key) for t, key in zip(trials, keys, strict=True)]
        will_freeze = get_freeze_progress(trials[0]) < 1
        return Trainer(members, self.options, Teacher(teacher[0].nodes, teacher[1]) if teacher else None, will_freeze)

    def _make_fixed_scheduler(self, trial: Trial) -> StepScheduler:
        max_length = MAX_SEGMENT_COST / estimate_step_cost(trial.genome, self._get_config(trial).batch.patch_shape)
        length = math.ceil(min(trial.steps / CURVE_POINT_COUNTS[trial.stage], max_length))

        def plan_segment(index: int, progress: float, step_seconds: float | None) -> SegmentPlan:
            stop_step = min(trial.steps, (index + 1) * length)
            return SegmentPlan(stop_step - index * length, stop_step / trial.steps)

        return plan_segment

    def _score_ensemble(self, trial_input: TrialInput) -> TrialOutput:
        assert trial_input.parent is not None
        genome, variables = join([trial_input.parent, *trial_input.ensemble_members])
        return TrialOutput(variables, self._evaluators[None].score(genome, variables))

    def _get_config(self, trial: Trial) -> TrainConfig:
        loader = self._loaders[trial.fold]
        return TrainConfig.from_genome(trial.genome, loader.task, loader.image_shape, self.options.precision)

    def _get_memory_error(self, trials: Sequence[Trial]) -> str | None:
        """A process that exhausts host memory is killed, so on a CPU the requirement is estimated beforehand."""
        genome, batch = trials[0].genome, self._get_config(trials[0]).batch
        activation_bytes = batch.batch_size * genome.activation_bytes(batch.patch_shape)
        required_bytes = len(trials) * (activation_bytes + BYTES_PER_PARAMETER * genome.params)
        if jax.default_backend() == "cpu" and required_bytes > MAX_MEMORY_FRACTION * psutil.virtual_memory().total:
            return f"out of memory: it needs {required_bytes / 2**30:.0f} GiB; a smaller --batch_size needs less"
        return None


def _get_initial_variables(trial_input: TrialInput, key: jax.Array) -> Variables:
    trial = trial_input.trial
    if trial_input.parent is None:
        return init_variables(key, trial.genome)
    genome, variables = apply_edits(*trial_input.parent, trial.edits)
    if genome.nodes != trial.genome.nodes:
        raise ValueError(f"Trial {trial_input.id} inherits, but its edits do not turn its parent into its genome.")
    return variables


def measure_step_seconds(trainer: Trainer, min_seconds: float = MIN_PROBE_SECONDS) -> float:
    """Returns the seconds of a step, from the first segment of 1, 2, 4, ... steps that lasts `min_seconds`."""
    _time_steps(trainer, 1)  # The first dispatch also allocates memory and loads kernels.
    step_count = 1
    while (seconds := _time_steps(trainer, step_count)) < min_seconds:
        step_count *= 2
    return seconds / step_count


def _time_steps(trainer: Trainer, step_count: int) -> float:
    trainer.begin_segment(step_count)
    start_time = time.monotonic()
    trainer.run_segment()
    return time.monotonic() - start_time


def _describe_memory_error(exception: Exception) -> str:
    """Returns a trial's error for an allocation failure, and raises any other exception again."""
    message = str(exception).lower()
    if isinstance(exception, MemoryError) or "resource_exhausted" in message or "out of memory" in message:
        return "out of memory"
    raise exception
