"""The main results table: the default search on seven data sets, and its two controls.

    python -m experiments.headline --data_root=DATA --out=runs/headline
    python -m experiments.headline --data_root=DATA --out=runs/headline --arms=search,fixed,random \\
        --rows=lung,nuclei,pneumonia

Each run is one command with an empty compilation cache, and takes its budget: the two lines take 105 and a
further 90 minutes. Finished runs are skipped and an interrupted one resumes. After each run, the table of
all finished runs is written to OUT/BUDGET/table.md. The arms:

  search  `medsearch search`, with default flags besides --max_params;
  fixed   `medsearch train` for the whole budget, on the search's first initial architecture for that size limit;
  random  random search over the default search's space, with its recipe.
"""

import itertools
import statistics
from pathlib import Path
from typing import Any

from absl import flags

from experiments import binary, commands
from experiments.rows import DATASETS, DatasetConfig
from experiments.tables import format_table
from medsearch_jax.data import load
from medsearch_jax.errors import UserError
from medsearch_jax.genome import to_json
from medsearch_jax.search import SearchContext
from medsearch_jax.search.initial_genomes import build_initial_genomes
from medsearch_jax.settings import DEFAULT_BUDGET, Settings
from medsearch_jax.store import files

COMMANDS = {
    "search": (*commands.MEDSEARCH, "search"),
    "fixed": (*commands.MEDSEARCH, "train"),
    "random": (*commands.MEDSEARCH, "search", "--strategy=experiments.random_compact:RandomCompact"),
}

DATA_ROOT = flags.DEFINE_string("data_root", None, "The directory of the data sets. Without it, nothing runs.")
OUT = flags.DEFINE_string("out", "runs/headline", "The output directory for the runs and the table.")
ROWS = flags.DEFINE_list("rows", list(DATASETS), "The data sets.")
ARMS = flags.DEFINE_list("arms", ["search"], "Any of search, fixed and random.")
SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The seeds.")
BUDGET = flags.DEFINE_string("budget", DEFAULT_BUDGET, "The time budget of each run.")
VAL_ONLY = flags.DEFINE_boolean("val_only", False, "Omit the test scores, for choosing defaults.")


def write_fixed_genome(data_path: Path, settings: Settings, path: Path) -> Path:
    """Writes the fixed arm's genome unless `path` exists, so that all seeds and resumed runs train the same one."""
    if not path.is_file():
        genome = build_initial_genomes(SearchContext.from_dataset(load(data_path), settings), settings.seconds)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, to_json(genome))
    return path


def run_arm(config: DatasetConfig, arm: str, seed: str, data_root: Path, budget: str, workdir: Path) -> None:
    """Runs or resumes one arm on one data set with one seed."""
    data_path, settings = data_root / config.path, Settings(budget=budget, max_params=config.max_params)
    genome = write_fixed_genome(data_path, settings, workdir.with_name("fixed.json")) if arm == "fixed" else None
    arguments = commands.format_flags(
        data=data_path, budget=budget, max_params=config.max_params, seed=seed, genome=genome
    )
    commands.run_to_completion([*COMMANDS[arm], *arguments], workdir)


def read_run_summary(workdir: Path, metric: str) -> dict[str, Any] | None:
    """Returns the table's values for a finished run. `overhead` is the fraction of time outside training steps."""
    result = commands.read_finished_result(workdir)
    if result is None:
        return None
    train_seconds = sum(trial["busy_seconds"] for trial in files.read_lines(workdir / "trials.jsonl"))
    summary = {split: (result[split] or {}).get(metric) for split in ("test", "val")}
    summary |= {name: result[name] for name in ("params", "wall_seconds", "trials")}
    return summary | {"overhead": 1 - train_seconds / result["wall_seconds"]}


def format_results(directory: Path, val_only: bool) -> str:
    """Returns a row for each data set and arm with a finished run: the median over its seeds, and the range."""
    rows = []
    for (name, config), arm in itertools.product(DATASETS.items(), COMMANDS):
        runs = [run for path in (directory / name).glob(f"{arm}_*") if (run := read_run_summary(path, config.metric))]
        if not runs:
            continue
        keys = ("params", "wall_seconds", "trials", "overhead")
        median = {key: statistics.median(run[key] for run in runs) for key in keys}
        row = {"Data": name, "Arm": arm, "Metric": config.metric, "Val": _format_scores([run["val"] for run in runs])}
        if not val_only:
            row |= {"Test": _format_scores([run["test"] for run in runs]), "Target": f"{config.target}"}
            row |= {"Published": config.published_scores}
        row |= {"Parameters": f"{median['params']:,.0f}"}
        row |= {"Limit": f"{config.max_params:,}" if config.max_params else "none"}
        row |= {"Seconds": f"{median['wall_seconds']:.0f}", "Trials": f"{median['trials']:g}"}
        rows.append(row | {"Not training": f"{median['overhead']:.0%}", "Seeds": f"{len(runs)}"})
    if not rows:
        raise UserError(f"{directory} contains no finished run. Pass --data_root to start the runs.")
    return format_table(list(rows[0]), [list(row.values()) for row in rows])


def _format_scores(values: list[float | None]) -> str:
    scores = [value for value in values if value is not None]
    score_range = f" ({min(scores):.4f} to {max(scores):.4f})" if len(scores) > 1 else ""
    return f"{statistics.median(scores):.4f}{score_range}" if scores else ""


def main() -> None:
    binary.check_choices(ROWS, DATASETS)
    binary.check_choices(ARMS, COMMANDS)
    Settings(budget=BUDGET.value)  # Validates the budget before it names a directory.
    directory = Path(OUT.value) / BUDGET.value
    table_path = directory / ("val_table.md" if VAL_ONLY.value else "table.md")
    if DATA_ROOT.value:
        for seed, name, arm in itertools.product(SEEDS.value, ROWS.value, ARMS.value):
            run_arm(DATASETS[name], arm, seed, Path(DATA_ROOT.value), BUDGET.value, directory / name / f"{arm}_{seed}")
            files.write_text(table_path, format_results(directory, VAL_ONLY.value) + "\n")
    text = format_results(directory, VAL_ONLY.value)
    files.write_text(table_path, text + "\n")
    print(text)


if __name__ == "__main__":
    binary.run(main)
