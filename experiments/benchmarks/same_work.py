"""The time of one search round: the same candidates built, compiled, trained and scored by each system.

    python -m experiments.benchmarks.same_work --peer_python=BASELINES/bin/python
    python -m experiments.benchmarks.same_work --peer_python=BASELINES/bin/python --workloads=ga_unet --count=3

The workloads are random GA-UNet genomes for 20 epochs, and hill-climbing children of `seed_large` for 5, on synthetic
data and without augmentation. The time is proportional to --count and to the number of systems. The systems run one
after another, each in a new process with empty compilation caches, and without the time to start or to import.

Our trials run as in a search: the next ones compile in the background while one trains. Ours also calibrate their
batch-norm statistics, and our children inherit their weights and are scored before training too. The baselines start
from random weights, and are scored once.

If JAX finds a GPU, PyTorch uses it too. For the papers' image sizes there, add
`--segmentation_side=256 --classification_side=320 --classification_images=10000`.
"""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags

from experiments import binary
from experiments.benchmarks import baselines, timing, workloads
from experiments.tables import format_table
from medsearch_jax.data import Dataset
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.model import init_variables
from medsearch_jax.networks import named_genome
from medsearch_jax.search import Trial
from medsearch_jax.search.strategies import genetic, hill_climb
from medsearch_jax.search.trial_runner import TrialRunner

WORKLOAD_TITLES = {"ga_unet": "GA-UNet genomes", "hill_climb": "Hill-climbing children"}
CPU_SETTINGS: dict[str, dict[str, Any]] = {"channels_last": {}, "channels_first": {"layout": "channels_first"}}
PYTORCH_SETTINGS: dict[str, dict[str, Any]] = {
    **CPU_SETTINGS,
    "bfloat16": {"precision": "bfloat16"},
    "cuda_graph": {"cuda_graph": True},
    "cuda_graph_bfloat16": {"cuda_graph": True, "precision": "bfloat16"},
    "inductor_bfloat16": {"compile_backend": "inductor", "precision": "bfloat16"},
}

WORKLOADS = flags.DEFINE_list("workloads", list(WORKLOAD_TITLES), "Any of ga_unet and hill_climb.")
COUNT = flags.DEFINE_integer("count", 12, "The trials in each workload.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", None, "Samples the networks. By default a random one, which is printed.", 0)
SEGMENTATION_SIDE = flags.DEFINE_integer("segmentation_side", 128, "GA-UNet's image side: a multiple of 8.", 8)
SEGMENTATION_IMAGES = flags.DEFINE_integer("segmentation_images", 200, "GA-UNet's training images.", 2)
CLASSIFICATION_SIDE = flags.DEFINE_integer("classification_side", 64, "Hill climbing's image side.", 8)
CLASSIFICATION_IMAGES = flags.DEFINE_integer("classification_images", 200, "Hill climbing's training images.", 2)
PYTORCH = flags.DEFINE_multi_enum(
    "pytorch", None, list(PYTORCH_SETTINGS), "PyTorch's settings: by default all, or on a CPU the two layouts."
)
KERAS = flags.DEFINE_boolean("keras", False, "Also time Keras, on the CPU.")


class Workload(NamedTuple):
    """A round's trials, the size of their data set, and for hill climbing, the parent that they inherit from."""

    trials: Sequence[Trial]
    side: int
    train_image_count: int
    parent: Genome | None = None

    def make_dataset(self) -> Dataset:
        return workloads.make_discs(self.side, segmentation=self.parent is None, train_count=self.train_image_count)


def sample_workload(name: str, rng: np.random.Generator) -> Workload:
    """Samples `--count` trials of the workload `ga_unet` or `hill_climb`."""
    if name == "ga_unet":
        image_count, genomes = SEGMENTATION_IMAGES.value, workloads.sample_ga_unet_genomes(rng, COUNT.value)
        trials = [Trial(genome, genetic.EPOCHS * genome.recipe.steps_per_epoch(image_count)) for genome in genomes]
        return Workload(trials, SEGMENTATION_SIDE.value, image_count)
    parent = named_genome("seed_large").with_recipe(flips="none", shift=0.0, rotation=0.0)
    step_count = hill_climb.EPOCHS * parent.recipe.steps_per_epoch(CLASSIFICATION_IMAGES.value)
    children = workloads.sample_children(rng, parent, COUNT.value)
    trials = [Trial(child, step_count, edits=edits) for edits, child in children]
    return Workload(trials, CLASSIFICATION_SIDE.value, CLASSIFICATION_IMAGES.value, parent)


def time_our_round(workload: Workload) -> float:
    """Returns the seconds of the whole round, without generating the data and the parent's weights."""
    runner = TrialRunner(workload.make_dataset(), "auc" if workload.parent else "accuracy")
    parent = (workload.parent, init_variables(jax.random.key(0), workload.parent)) if workload.parent else None
    start_time = time.perf_counter()
    for output in timing.run_round(runner, workload.trials, parent):
        if output.error:
            raise UserError(f"A trial failed, so the work is not the same: {output.error}. Use another --seed.")
    return time.perf_counter() - start_time


def time_systems(workload: Workload, directory: Path) -> Iterator[tuple[str, float]]:
    """Yields each system's name and its seconds for the round, ours first."""
    with timing.start_cold_process() as process:
        yield "ours", process.submit(time_our_round, workload).result()
    data_path = baselines.write_arrays(workload.make_dataset(), directory / "data.npz")

    def time_round(call: baselines.DriverCall, **options: Any) -> float:
        return sum(baselines.time_trial(call, trial, data_path, **options) for trial in workload.trials)

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    for setting in PYTORCH.value or (CPU_SETTINGS if device == "cpu" else PYTORCH_SETTINGS):
        with baselines.start_driver(baselines.PYTORCH) as call:
            yield f"PyTorch, {setting}", time_round(call, device=device, **PYTORCH_SETTINGS[setting])
    if KERAS.value:
        with baselines.start_driver(baselines.KERAS) as call:
            yield "Keras", time_round(call)
    with baselines.start_extra_drivers() as calls:
        yield from ((name, time_round(call)) for name, call in calls.items())


def main() -> None:
    binary.check_choices(WORKLOADS, WORKLOAD_TITLES)
    baselines.get_command(baselines.PYTORCH)  # Reports a missing --peer_python before our round runs.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    seed = secrets.randbits(32) if SEED.value is None else SEED.value
    print(f"--seed={seed}\n", flush=True)
    rows = []
    for name in WORKLOADS.value:
        workload, seconds = sample_workload(name, np.random.default_rng(seed)), {}
        title = f"{COUNT.value} x {WORKLOAD_TITLES[name]}, {workload.train_image_count} images of {workload.side} px"
        with tempfile.TemporaryDirectory() as directory:
            for system, system_seconds in time_systems(workload, Path(directory)):
                seconds[system] = system_seconds
                print(f"{name}, {system}: {system_seconds:.1f} s", file=sys.stderr, flush=True)
        rows += [[title, system, f"{value:.1f}", f"{value / seconds['ours']:.2f}"] for system, value in seconds.items()]
    print(format_table(["Workload", "System", "Seconds", "Its time / ours"], rows))


if __name__ == "__main__":
    binary.run(main)
