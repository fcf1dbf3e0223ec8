"""Plots the papers' figures from finished runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.study import FinishedRun
from medsearch_jax.data import Dataset
from medsearch_jax.store.models import load_model

EXAMPLE_COUNT = 4


def plot_learning_curves(runs: Mapping[str, FinishedRun], fitness: str, path: Path) -> None:
    """Plots the training loss and the validation score of each saved model, by epoch."""
    figure = Figure((10, 4), layout="constrained")
    for key, label, axes in zip(
        ("loss", "score"), ("Training loss", f"Validation {fitness}"), figure.subplots(1, 2), strict=True
    ):
        for name, run in runs.items():
            points = [point for point in run.best_trial["curve"] if point[key] is not None]
            epochs = [run.count_epochs(point["step"]) for point in points]
            axes.plot(epochs, [point[key] for point in points], ".-", label=name)
        axes.set(xlabel="Epoch", ylabel=label)
        axes.legend()
    figure.savefig(path)


def plot_examples(runs: Mapping[str, FinishedRun], dataset: Dataset, path: Path) -> None:
    """Plots `EXAMPLE_COUNT` validation images, each with its ground truth and every run's prediction."""
    rows, schema = np.random.default_rng(0).permutation(dataset.indices("val"))[:EXAMPLE_COUNT], dataset.schema
    images = [dataset.image(row) for row in rows]
    masks = {"ground truth": [dataset.mask(row) for row in rows]}
    for name, run in runs.items():
        model = load_model(run.workdir / "best")
        masks[name] = [model.decode_probabilities(probabilities) for probabilities in model.probabilities(images)]
    figure = Figure((2 * (1 + len(masks)), 2 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), 1 + len(masks), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for index, (image_axes, *mask_axes) in enumerate(grid):
        scaled_image = np.interp(images[index], (min(schema.low), max(schema.high)), (0, 1))
        image_axes.imshow(scaled_image if schema.channels == 3 else scaled_image[..., 0], cmap="gray", vmin=0, vmax=1)
        for axes, column_masks in zip(mask_axes, masks.values(), strict=True):
            axes.imshow(column_masks[index], cmap="gray", vmin=0, vmax=len(schema.classes) - 1, interpolation="nearest")
    for axes, title in zip(grid[0], ["image", *masks], strict=True):
        axes.set_title(title)
    figure.savefig(path)


def select_best_per_iteration(trials: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Returns the initial trial and the best trial of each hill-climbing iteration, whose trials share a parent."""
    scored = [trial for trial in trials if trial["stage"] == "search" and trial["error"] is None]
    ranked = sorted(scored, key=lambda trial: (trial["score"], -trial["params"], -trial["id"]))
    return sorted({trial["parent"]: trial for trial in ranked}.values(), key=lambda trial: trial["id"])


def plot_iterations(runs: Mapping[str, FinishedRun], fitness: str, path: Path) -> None:
    """Plots the score and the parameter count of each hill-climbing iteration's best trial, for each run."""
    figure = Figure((10, 4), layout="constrained")
    for key, label, axes in zip(
        ("score", "params"), (f"Validation {fitness}", "Parameters"), figure.subplots(1, 2), strict=True
    ):
        for name, run in runs.items():
            axes.plot([trial[key] for trial in select_best_per_iteration(run.trials)], ".-", label=name)
        axes.set(xlabel="Iteration", ylabel=label)
        axes.locator_params("x", integer=True)
        axes.legend()
    figure.savefig(path)
