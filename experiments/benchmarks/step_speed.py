"""The time of one training step, against PyTorch at its faster memory layout.

    python -m experiments.benchmarks.step_speed --peer_python=BASELINES/bin/python
    python -m experiments.benchmarks.step_speed --peer_python=BASELINES/bin/python --steps=2 \\
        --networks=ga_unet_lung,ga_unet_dsb,ga_unet_liver --keras

The default networks are compact ones with their default recipes: Muon, affine and intensity augmentation, and Dice
plus cross-entropy, or for the classifier, mixup and cross-entropy. The GA-UNet networks have the paper's image sizes
and recipes. The data is synthetic, and the machine must be otherwise idle. The systems run in round-robin order, and
each time is the median over the rounds. Besides our default, the table has the alternatives to its CPU executor.

On both sides, a step samples and augments a batch of resident data, and updates the weights. The differences:

- We split a batch into the recipe's microbatches, each with its own thread, batch-norm statistics and Dice loss.
  PyTorch runs the whole batch on its intra-op threads.
- PyTorch's images are normalized beforehand, and it does not interpolate if the recipe has no augmentation. We
  normalize and interpolate raw pixels in every step.
- PyTorch's learning rate is constant, and it has no class balancing, which changes nothing on this data.
- The Keras driver has neither Muon nor augmentation, so it runs only the GA-UNet networks.
"""

import contextlib
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from experiments import binary
from experiments.benchmarks import baselines, timing, workloads
from experiments.tables import format_table
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.model import runtime
from medsearch_jax.networks import compact, named_genome
from medsearch_jax.training.loader import TrainLoader
from medsearch_jax.training.trainer import ExecutionOptions


class Workload(NamedTuple):
    """A network with its recipe, and the side of its images or volumes."""

    genome: Genome
    side: int


COMPACT_WORKLOADS = {
    "unet_64": Workload(compact.compact_unet(compact.Design(1, (12, 16, 20)), 1, 1), 64),
    "unet_256": Workload(compact.compact_unet(compact.Design(4, (8, 12, 12, 16)), 1, 1), 256),
    "classifier_28": Workload(named_genome("compact_classifier"), 28),
}
GA_UNET_WORKLOADS = {
    "ga_unet_lung": Workload(named_genome("ga_unet_lung"), 256),
    "ga_unet_dsb": Workload(named_genome("ga_unet_dsb", 3), 128),
    "ga_unet_liver": Workload(named_genome("ga_unet_liver"), 256),
}
WORKLOADS = COMPACT_WORKLOADS | GA_UNET_WORKLOADS | {"unet_3d": Workload(named_genome("compact_unet_3d"), 32)}
FUSED_STEP_COUNT = 10

NETWORKS = flags.DEFINE_list("networks", list(COMPACT_WORKLOADS), f"Any of {', '.join(WORKLOADS)}.")
ROUNDS = flags.DEFINE_integer("rounds", 7, "The measurements of each system.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "The steps in a measurement.", lower_bound=1)
DOWNSCALE = flags.DEFINE_integer("downscale", 1, "Divide the images' sides by 2, 4 or 8, for a smoke test.", 1, 8)
ALTERNATIVES = flags.DEFINE_boolean("alternatives", True, "Also time one microbatch, and the fused loop.")
KERAS = flags.DEFINE_boolean("keras", False, "Also time Keras, on GA-UNet networks.")
KERAS_XLA = flags.DEFINE_boolean("keras_xla", False, "Also time Keras with XLA, which it disables on a CPU.")

Baselines = dict[str, tuple[baselines.DriverCall, dict[str, Any]]]  # Each row's driver and build options.


def measure_step_seconds(workload: Workload, systems: Baselines, directory: Path) -> dict[str, float]:
    """Returns the median seconds of a step for each of our variants and each baseline."""
    genome, step_count = workload.genome, STEPS.value
    side, rank = workload.side // DOWNSCALE.value, genome.spatial_rank
    dataset = workloads.make_discs(side, genome.channels, not genome.output.is_global, spatial_rank=rank)
    loader = TrainLoader(dataset, spatial_rank=rank)
    data_path = baselines.write_arrays(dataset, directory / "data.npz", rank)
    timers = {"ours": timing.make_step_timer(loader, genome, step_count)}
    if ALTERNATIVES.value:
        timers["ours, parts=1"] = timing.make_step_timer(loader, genome.with_recipe(parts=1), step_count)
        timers[f"ours, steps_per_dispatch={FUSED_STEP_COUNT}"] = timing.make_step_timer(
            loader, genome, step_count, ExecutionOptions(steps_per_dispatch=FUSED_STEP_COUNT)
        )
    for name, (call, options) in systems.items():
        timers[name] = baselines.make_step_timer(call, name, genome, data_path, step_count, **options)
    return timing.measure_interleaved(timers, ROUNDS.value)


def format_results(seconds_by_network: dict[str, dict[str, float]]) -> str:
    """Returns a row for each system: its milliseconds, and the time of PyTorch's faster layout divided by its own."""
    columns = list(seconds_by_network.values())
    pytorch_seconds = [min(column[name] for name in column if name.startswith("PyTorch")) for column in columns]
    rows = []
    for name in columns[0]:
        speedups = [seconds / column[name] for seconds, column in zip(pytorch_seconds, columns, strict=True)]
        cells = (f"{1000 * column[name]:.1f} ({ratio:.2f}x)" for column, ratio in zip(columns, speedups, strict=True))
        rows.append([name, *cells, f"{statistics.geometric_mean(speedups):.2f}x"])
    return format_table(["Step in ms (PyTorch's best time / this time)", *seconds_by_network, "Geometric mean"], rows)


def main() -> None:
    binary.check_choices(NETWORKS, WORKLOADS)
    keras_rows = {name: flag is KERAS_XLA for name, flag in (("Keras", KERAS), ("Keras, XLA", KERAS_XLA)) if flag.value}
    if keras_rows and not set(NETWORKS.value) <= GA_UNET_WORKLOADS.keys():
        raise UserError(f"With Keras, --networks must list some of {', '.join(GA_UNET_WORKLOADS)}.")
    runtime.configure()
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        pytorch = stack.enter_context(baselines.start_driver(baselines.PYTORCH))
        systems: Baselines = {
            f"PyTorch, {layout}": (pytorch, {"layout": layout}) for layout in ("channels_last", "channels_first")
        }
        if keras_rows:
            keras = stack.enter_context(baselines.start_driver(baselines.KERAS))
            systems |= {name: (keras, {"xla": use_xla}) for name, use_xla in keras_rows.items()}
        systems |= {name: (call, {}) for name, call in stack.enter_context(baselines.start_extra_drivers()).items()}
        results = {
            f"{name}, {WORKLOADS[name].genome.params:,} parameters": measure_step_seconds(
                WORKLOADS[name], systems, Path(directory)
            )
            for name in NETWORKS.value
        }
    print(format_results(results))


if __name__ == "__main__":
    binary.run(main)
