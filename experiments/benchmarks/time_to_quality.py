"""Whether the default search reaches a baseline's test score in a fraction of the baseline's time.

    python -m experiments.benchmarks.time_to_quality --peer_python=BASELINES/bin/python --data_root=DATA

Each baseline gets ten minutes, and we get a tenth or a half of that: about 80 minutes for all six comparisons.
Our time is the whole command's, from an empty compilation cache. The baseline's starts with its framework
imported and the arrays decoded. Finished runs are skipped, and the table is written to OUT/SECONDS/table.md.
"""

import itertools
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from experiments import binary, commands
from experiments.benchmarks import baselines, spaces
from experiments.rows import DATASETS, DatasetConfig
from experiments.tables import format_table
from medsearch_jax.data import load
from medsearch_jax.settings.run import MIN_BUDGET_SECONDS
from medsearch_jax.store import files

OPTUNA = "third_party.optuna_pytorch.search"
AUTOKERAS = "third_party.autokeras_cnn.search"


class Comparison(NamedTuple):
    """A data set and a baseline: `autokeras`, or Optuna over the `ga_unet` or the `compact` space."""

    dataset_name: str
    baseline: str
    target_speedup: int


COMPARISONS = {
    f"{comparison.dataset_name}_{comparison.baseline}": comparison
    for comparison in (
        Comparison("lung", "ga_unet", 10),
        Comparison("nuclei", "ga_unet", 10),
        Comparison("pneumonia", "autokeras", 10),
        *(Comparison(name, "compact", 2) for name in ("lung", "nuclei", "pneumonia")),
    )
}

DATA_ROOT = flags.DEFINE_string("data_root", None, "The directory of the data sets.", required=True)
OUT = flags.DEFINE_string("out", "runs/time_to_quality", "The output directory for the runs and the table.")
SELECTED_COMPARISONS = flags.DEFINE_list("comparisons", list(COMPARISONS), "The comparisons to run.")
SEEDS = flags.DEFINE_list("seeds", ["0"], "The seeds, of both sides.")
SECONDS = flags.DEFINE_integer("baseline_seconds", 600, "Each baseline's time budget.", lower_bound=1)
SPEEDUP = flags.DEFINE_float("speedup", None, "Overrides the ratio of the baseline's budget to ours.", lower_bound=0.01)

HEADER = (
    "Comparison",
    "Seed",
    "Metric",
    "Baseline",
    "Parameters",
    "Trials",
    "Seconds",
    "Ours",
    "Parameters",
    "Seconds",
)


def run_baseline(data_path: Path, config: DatasetConfig, baseline: str, seed: int, seconds: int) -> dict[str, Any]:
    """Returns the baseline's `val` and `test` scores, `params`, `trials` and `seconds`."""
    dataset, module = load(data_path), AUTOKERAS if baseline == "autokeras" else OPTUNA
    channel_count, side = dataset.schema.channels, int(dataset.shapes.max())
    with tempfile.TemporaryDirectory() as directory, baselines.start_driver(module) as call:
        paths = {"data": baselines.write_arrays(dataset, Path(directory) / "data.npz")}
        if baseline != "autokeras":
            if baseline == "ga_unet":
                space = spaces.make_ga_unet_space(channel_count)
            else:
                assert config.max_params is not None
                space = spaces.make_compact_space(dataset.masks is not None, channel_count, side, config.max_params)
            paths["space"] = Path(directory) / "space.json"
            files.write_json(paths["space"], space)
        response = call("search", seconds=seconds, seed=seed, **paths)
    return response.value | {"seconds": response.seconds}


def run_comparison(comparison: Comparison, seed: int, directory: Path) -> list[Any]:
    """Runs whichever side is unfinished, and returns the table's cells from the metric on."""
    config, baseline_path = DATASETS[comparison.dataset_name], directory / f"baseline_{seed}.json"
    data_path = Path(DATA_ROOT.value) / config.path
    if not baseline_path.is_file():
        directory.mkdir(parents=True, exist_ok=True)
        files.write_json(baseline_path, run_baseline(data_path, config, comparison.baseline, seed, SECONDS.value))
    budget = f"{max(math.floor(SECONDS.value / (SPEEDUP.value or comparison.target_speedup)), MIN_BUDGET_SECONDS)}s"
    max_params = config.max_params if comparison.baseline == "compact" else None
    workdir = directory / f"ours_{budget}_{seed}"
    arguments = commands.format_flags(data=data_path, budget=budget, max_params=max_params, seed=seed)
    commands.run_to_completion([*commands.MEDSEARCH, "search", *arguments], workdir)
    baseline, ours = files.read_json(baseline_path), commands.read_finished_result(workdir)
    assert ours is not None
    score, speedup = ours["test"][config.metric], baseline["seconds"] / ours["wall_seconds"]
    outcome = f"{'reached' if score >= baseline['test'] else 'missed'} in 1/{speedup:.1f} of the time"
    baseline_cells = [baseline["test"], baseline["params"], baseline["trials"], round(baseline["seconds"])]
    return [config.metric, *baseline_cells, score, ours["params"], round(ours["wall_seconds"]), outcome]


def main() -> None:
    binary.check_choices(SELECTED_COMPARISONS, COMPARISONS)
    directory, rows = Path(OUT.value) / f"{SECONDS.value}s", []
    for seed, name in itertools.product(map(int, SEEDS.value), SELECTED_COMPARISONS.value):
        rows.append([name, seed, *run_comparison(COMPARISONS[name], seed, directory / name)])
        files.write_text(directory / "table.md", format_table([*HEADER, "The baseline's score"], rows) + "\n")
    print((directory / "table.md").read_text(encoding="utf-8"), end="")


if __name__ == "__main__":
    binary.run(main)
