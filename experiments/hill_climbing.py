"""Reproduces the hill-climbing paper on CheXpert, or on any classification data.

    python -m experiments.hill_climbing --data=CheXpert-v1.0-small --workdir=runs/hill_climbing

It takes every flag of `medsearch search`, which overrides flagfiles/hill_climbing.flags. It searches from
each initial network, trains the network with the best validation score again for 21 and for 69 epochs,
and trains the baselines. Every training from random weights is repeated on each fold.

The workdir gets a directory for each run, tables.md (the paper's Tables 1 and 2), climbs.png (its
Figure 5) and curves.png. The same command resumes.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from experiments import binary, figures
from experiments.study import FinishedRun, Study, format_duration, parse_search_options
from experiments.tables import format_table
from medsearch_jax.errors import UserError

METRICS = {"recall": "Recall", "precision": "Precision", "accuracy": "Accuracy", "auc_weighted": "Weighted AUC"}
PAPER_QUALITY = ("paper, on CheXpert", "val", None, None, "0.732", "0.845")
PAPER_COST = ("paper, on CheXpert", None, None, None, None, None, "28 GPU hours")
CAVEATS = (
    "Only these values of the paper's tables are known to us. Validation images chose our networks and their "
    "thresholds, and the folds contain images that the search trained on, so only the test rows are unbiased."
)

SEED_NETWORKS = flags.DEFINE_list("seed_networks", ["seed_small", "seed_large"], "The initial networks.")
OTHER_EPOCHS = flags.DEFINE_list("other_epochs", ["21", "69"], "Further epoch counts to train the best network for.")
BASELINES = flags.DEFINE_list("baselines", ["vgg19", "resnet18", "densenet121"], "The networks to compare with.")
CROSS_VALIDATE = flags.DEFINE_boolean("cross_validate", True, "Repeat the final trainings on each fold.")


def format_quality_table(runs: Mapping[str, FinishedRun]) -> str:
    rows: list[Sequence[Any]] = [PAPER_QUALITY]
    for name, run in runs.items():
        if folds := run.result["folds"]:
            cells = (f"{folds['mean'][m]:.4f} ± {folds['std'][m]:.4f}" if m in folds["std"] else None for m in METRICS)
            rows.append([name, f"{folds['count']} folds", *cells])
        rows += [[name, split, *map(run.result[split].get, METRICS)] for split in ("val", "test") if run.result[split]]
    return format_table(["Network", "Scored on", *METRICS.values()], rows)


def format_cost_table(runs: Mapping[str, FinishedRun]) -> str:
    rows: list[Sequence[Any]] = [PAPER_COST]
    for name, run in runs.items():
        search_seconds = [trial["seconds"] for trial in run.trials if trial["stage"] == "search"]
        size = [run.result["params"], f"{run.model_megabytes:.2f}"]
        training = [f"{run.count_epochs(run.best_trial['steps']):g}", format_duration(run.best_trial["seconds"])]
        rows.append(
            [
                name,
                *size,
                *training,
                *([len(search_seconds), format_duration(sum(search_seconds))] if search_seconds else [None, None]),
            ]
        )
    return format_table(["Network", "Parameters", "MB", "Epochs", "Training time", "Trials", "Search time"], rows)


def main(arguments: Sequence[str]) -> None:
    if not all(epochs.isdecimal() and int(epochs) for epochs in OTHER_EPOCHS.value):
        raise UserError(f"--other_epochs={','.join(OTHER_EPOCHS.value)} must list positive integers.")
    options = parse_search_options("hill_climbing.flags", arguments)
    if not CROSS_VALIDATE.value:
        options["folds"] = None
    study = Study("classification", **options)
    for initial_network in SEED_NETWORKS.value:
        study.run_search(f"climb_{Path(initial_network).stem}", genome=initial_network)
    searches = {name: run for name, run in study.read_finished_runs().items() if run.result["trials"]}
    if searches:
        best = max(searches, key=lambda name: searches[name].best_trial["score"])
        for epochs in OTHER_EPOCHS.value:
            study.run_training(f"{best}_{epochs}_epochs", searches[best].genome, int(epochs))
        figures.plot_iterations(searches, options["fitness"], study.directory / "climbs.png")
    for baseline in BASELINES.value:
        study.run_training(Path(baseline).stem, baseline)

    runs = study.read_finished_runs()
    if not runs:
        raise UserError(f"{study.directory} contains no finished run. Name some --seed_networks or --baselines.")
    study.write_tables(
        "Table 1: quality", format_quality_table(runs), "Table 2: cost", format_cost_table(runs), CAVEATS
    )
    figures.plot_learning_curves(runs, options["fitness"], study.directory / "curves.png")


if __name__ == "__main__":
    binary.run_with_unknown_flags(main)
