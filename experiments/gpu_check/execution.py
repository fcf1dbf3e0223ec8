"""The time of a training step under each execution choice, beside PyTorch."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import flags

from experiments.benchmarks import baselines, workloads
from experiments.tables import format_table
from medsearch_jax.data import Dataset
from medsearch_jax.genome import Genome
from medsearch_jax.model import init_variables
from medsearch_jax.networks import named_genome
from medsearch_jax.search.trial_runner import measure_step_seconds
from medsearch_jax.training.loader import TrainLoader
from medsearch_jax.training.trainer import ExecutionOptions, Member, Trainer

DEFAULT = ExecutionOptions(steps_per_dispatch=50)


class Choice(NamedTuple):
    """One way to execute a step."""

    options: ExecutionOptions = DEFAULT
    member_count: int = 1


CHOICES = {
    "default": Choice(),
    "1 step a dispatch": Choice(dataclasses.replace(DEFAULT, steps_per_dispatch=1)),
    "200 steps a dispatch": Choice(dataclasses.replace(DEFAULT, steps_per_dispatch=200)),
    "bfloat16": Choice(dataclasses.replace(DEFAULT, precision="bfloat16")),
    "heuristic kernels": Choice(dataclasses.replace(DEFAULT, gpu_kernels="heuristic")),
    "autotuned kernels": Choice(dataclasses.replace(DEFAULT, gpu_kernels="autotuned")),
    "population of 4": Choice(member_count=4),
    "population of 16": Choice(member_count=16),
    "population of 16 in autotuned bfloat16": Choice(ExecutionOptions("bfloat16", 50, "autotuned"), 16),
}
GENOMES = flags.DEFINE_list("genomes", ["compact_unet", "ga_unet_lung"], "The segmentation networks to time.")
CHOICE_NAMES = flags.DEFINE_list("choices", list(CHOICES), "The execution choices to time.")
MIN_SECONDS = flags.DEFINE_float("min_seconds", 0.5, "The shortest timed run of steps.", lower_bound=0)


def list_pytorch_settings() -> dict[str, dict[str, Any]]:
    """Returns the options of PyTorch's driver for each setting that is worth timing on JAX's default backend."""
    if jax.default_backend() == "cpu":
        return {"float32": {}}
    graph = {"device": "cuda", "cuda_graph": True, "cudnn_benchmark": True}
    return {f"CUDA graph, {precision}": graph | {"precision": precision} for precision in ("float32", "bfloat16")}


def time_execution_choices(side: int) -> str:
    """Returns a table of each network's step under each choice, on images of `side` pixels."""
    dataset, rows = workloads.make_discs(side), []
    for name in GENOMES.value:
        genome = named_genome(name).with_recipe(parts=1)
        pytorch_seconds = dict(_time_pytorch(dataset, genome)) if baselines.PEER_PYTHON.value else {}
        for label, compile_seconds, step_seconds in _time_choices(TrainLoader(dataset), genome):
            ratio = f"{min(pytorch_seconds.values()) / step_seconds:.2f}" if pytorch_seconds else None
            rows.append([name, label, f"{compile_seconds:.1f}", f"{1000 * step_seconds:.3f}", ratio])
        rows += [[name, f"PyTorch, {label}", None, f"{1000 * s:.3f}", None] for label, s in pytorch_seconds.items()]
    return format_table(["Network", "Execution", "Compiled after, s", "A member's step, ms", "PyTorch / ours"], rows)


def _time_choices(loader: TrainLoader, genome: Genome) -> Iterator[tuple[str, float, float]]:
    """Yields each choice's name, the seconds until it had compiled beside all others, and a member's step time."""
    start_time, trainers, compile_seconds = time.perf_counter(), {}, {}
    for name in CHOICE_NAMES.value:
        options, member_count = CHOICES[name]
        trainers[name] = Trainer([Member(genome, loader, jax.random.key(i)) for i in range(member_count)], options)
    for name, trainer in trainers.items():
        trainer.initialize([init_variables(member.key, genome) for member in trainer.members])
        compile_seconds[name] = time.perf_counter() - start_time
    for name, trainer in trainers.items():
        yield name, compile_seconds[name], measure_step_seconds(trainer, MIN_SECONDS.value) / len(trainer.members)


def _time_pytorch(dataset: Dataset, genome: Genome) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as directory, baselines.start_driver(baselines.PYTORCH) as call:
        data_path = baselines.write_arrays(dataset, Path(directory) / "data.npz")
        for label, options in list_pytorch_settings().items():
            step_count = 1 + int(200 * MIN_SECONDS.value)
            time_step = baselines.make_step_timer(call, label, genome, data_path, step_count, **options)
            yield label, min(time_step(), time_step())
