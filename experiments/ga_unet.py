"""Reproduces the GA-UNet paper on one of its data sets, with the published values beside ours.

    python -m experiments.ga_unet --dataset=lung --data=DATA/lung_ct/manifest.csv --workdir=runs/ga_unet_lung

It takes every flag of `medsearch search`, which overrides flagfiles/ga_unet.flags. The runs are:

  search     the genetic search, and its best genome trained from random weights;
  published  the network that the paper found, with its optimizer, learning rate and batch size;
  unet       the original U-Net, with those of our best genome, or without a search, of the published network.
             It needs a GPU.

The workdir gets a directory for each run, tables.md (the paper's Table 3, 5 or 6), curves.png and
examples.png. The same command resumes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags

from experiments import binary, figures
from experiments.study import FinishedRun, Study, format_duration, parse_search_options
from experiments.tables import format_table
from medsearch_jax.errors import UserError
from medsearch_jax.model import get_task
from medsearch_jax.networks import named_genome

METRICS = ("dice", "precision", "recall", "iou", "accuracy", "auc")
HEADER = ("Network", "Parameters", "MB", "Dice", "Precision", "Recall", "IoU", "Accuracy", "AUC", "Training time")


class PublishedResults(NamedTuple):
    """What the paper reports for a data set. The two rows follow `HEADER`."""

    table_number: int
    image_size: int
    network: str
    ga_unet: tuple[Any, ...]
    unet: tuple[Any, ...]


PUBLISHED_RESULTS = {
    "lung": PublishedResults(
        3,
        256,
        "ga_unet_lung",
        ("0.076 M", "1.02", 0.9812, 0.9726, 0.9915, 0.9632, 0.9878, 0.9922, "00:02:23"),
        ("31.03 M", "363.8", 0.9843, 0.9777, 0.9932, 0.9691, 0.9890, 0.9889, "00:15:20"),
    ),
    "nuclei": PublishedResults(
        5,
        128,
        "ga_unet_dsb",
        ("0.148 M", "1.95", 0.9018, 0.9199, 0.9041, 0.8213, 0.9596, 0.9836, "00:02:23"),
        ("31.03 M", "363.8", 0.9197, 0.9262, 0.9141, 0.8514, 0.9635, 0.9518, "00:12:24"),
    ),
    "liver": PublishedResults(
        6,
        256,
        "ga_unet_liver",
        ("0.207 M", "2.73", 0.9788, 0.9837, 0.9923, 0.9584, 0.9858, 0.9869, "00:06:24"),
        ("31.03 M", "363.8", 0.9886, 0.9892, 0.9952, 0.9775, 0.9858, 0.9736, "00:22:24"),
    ),
}
RUN_NAMES = ("published", "search", "unet")
CAVEATS = (
    "The paper's splits are unpublished, so its test images are not ours. Its times are on a Tesla P100. "
    "Its file sizes seem to include optimizer state, so smaller files here are no gain."
)

DATASET = flags.DEFINE_enum("dataset", None, list(PUBLISHED_RESULTS), "Which of the paper's data sets --data is.")
RUNS = flags.DEFINE_list("runs", list(RUN_NAMES), "What to run. With none, only the tables are written.")


def _make_row(name: str, run: FinishedRun) -> list[Any]:
    scores = [(run.result["test"] or {}).get(metric) for metric in METRICS]
    return [
        f"{name}, ours",
        run.result["params"],
        f"{run.model_megabytes:.2f}",
        *scores,
        format_duration(run.best_trial["seconds"]),
    ]


def _describe_search(run: FinishedRun) -> str:
    search_trial = run.trials[run.best_trial["parent"]] if run.best_trial["stage"] == "final" else run.best_trial
    epochs, result = run.count_epochs(run.best_trial["steps"]), run.result
    return (
        f"The search tried {result['trials']} genomes, and took {format_duration(result['seconds'])} with its final "
        f"training. Its model, trained for {epochs:g} epochs, has `{search_trial['note']}`."
    )


def main(arguments: Sequence[str]) -> None:
    if DATASET.value is None:
        raise UserError(f"--dataset is missing. Give one of: {', '.join(PUBLISHED_RESULTS)}.")
    binary.check_choices(RUNS, RUN_NAMES, allow_empty=True)
    paper = PUBLISHED_RESULTS[DATASET.value]
    study = Study(
        "segmentation", **parse_search_options("ga_unet.flags", [f"--image_size={paper.image_size}", *arguments])
    )
    channel_and_logit_counts = study.dataset.schema.channels, get_task(study.dataset.schema).outputs
    if "published" in RUNS.value:
        study.run_training("published", paper.network)
    recipe_source, recipe = "published", named_genome(paper.network, *channel_and_logit_counts).recipe
    if "search" in RUNS.value:
        recipe_source, recipe = "search", study.run_search("search").best.genome.recipe
    if "unet" in RUNS.value:
        settings = {name: getattr(recipe, name) for name in ("optimizer", "learning_rate", "batch_size")}
        study.run_training(
            f"unet_as_{recipe_source}", named_genome("unet", *channel_and_logit_counts).with_recipe(**settings)
        )

    runs = study.read_finished_runs()
    if not runs:
        raise UserError(f"{study.directory} contains no finished run. Name some in --runs.")
    ours = [_make_row(name, run) for name, run in runs.items()]
    rows = [["GA-UNet, paper", *paper.ga_unet], ["U-Net, paper", *paper.unet], *ours]
    search_summary = [_describe_search(runs["search"])] if "search" in runs else []
    study.write_tables(
        f"Table {paper.table_number}: {DATASET.value}, test split", format_table(HEADER, rows), *search_summary, CAVEATS
    )
    figures.plot_learning_curves(runs, study.options["fitness"], study.directory / "curves.png")
    figures.plot_examples(runs, study.dataset, study.directory / "examples.png")


if __name__ == "__main__":
    binary.run_with_unknown_flags(main)
