"""Each command's flags and handler. A handler imports its dependencies only when it runs."""

import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import medsearch_jax
from medsearch_jax.cli.flags import Flag, from_fields
from medsearch_jax.data.options import DataOptions
from medsearch_jax.errors import UserError
from medsearch_jax.settings import Settings

DATA = Flag("data", "A manifest, a directory, a MedMNIST .npz, tfds:NAME or demo.", required=True)
WORKDIR = Flag("workdir", "The directory that holds the run. The same command on it resumes.", required=True)
MODEL = Flag("model", "A saved model's directory, such as WORKDIR/best.", required=True)
CACHE_DIR = Flag("cache_dir", "A directory to keep decoded pixels in.")
JSON = Flag("json", "Print JSON.", bool)
DECISIONS = Flag("decisions", "An earlier run's timing decisions, as its replay.flags gives them.")
RAY_ADDRESS = Flag("ray_address", "Run the trials on this Ray cluster.")
ALLOW_MISMATCH = Flag(
    "allow_mismatch", "Accept images whose bit depth, intensity scale or color differs from the training images.", bool
)
DATA_FLAGS = from_fields(dataclasses.fields(DataOptions))
# A saved model fixes the preprocessing, and `evaluate` makes no split.
EVALUATION_DATA_FLAGS = [
    flag for flag in DATA_FLAGS if flag.name not in ("image_size", "intensity", "spacing", "split_seed")
]
PREDICTION_DATA_FLAGS = [
    flag for flag in DATA_FLAGS if flag.name in ("image_column", "image_root", "image_pattern", "mask_pattern")
]


class Command(NamedTuple):
    """A command's one-line description, its flags, and the handler that takes their values as keywords."""

    summary: str
    flags: list[Flag]
    run: Callable[..., None]


def _print_message(text: str) -> None:
    print(text, file=sys.stderr)


def _execute_run(command: str, data: str, workdir: str, decisions: str | None = None, **options: Any) -> None:
    started = time.monotonic()
    from medsearch_jax.api.runs import execute
    from medsearch_jax.cli.progress import open_progress_bar
    from medsearch_jax.report import format_summary

    try:
        replayed_decisions = None if decisions is None else dict(json.loads(decisions))
    except ValueError, TypeError:
        raise UserError("--decisions is corrupt. Copy replay.flags whole, or drop the flag.") from None
    try:
        with open_progress_bar() as on_progress:
            callbacks: dict[str, Any] = {"observe": on_progress, "say": _print_message}
            run = execute(command, data, workdir, decisions=replayed_decisions, started=started, **callbacks, **options)
    except KeyboardInterrupt:
        best_path = Path(workdir) / "best"
        model_message = f" The best model so far is in {best_path}." if best_path.is_dir() else ""
        _print_message(f"Stopped.{model_message} The same command resumes the run.")
        raise
    print(format_summary(run.result))
    print(f"Model: {run.workdir / 'best'}\nReport: {run.workdir / 'report.html'}")


def _inspect_data(data: str, cache_dir: str | None = None, sheet: str | None = None, **options: Any) -> None:
    from medsearch_jax.api.preview import check_preview_path, write_preview
    from medsearch_jax.data import describe, load

    as_json = options.pop("json", False)
    if sheet:
        check_preview_path(Path(sheet), data)
    dataset = load(data, DataOptions(**options), cache_dir=cache_dir)
    print(json.dumps(dataset.summary(), indent=1) if as_json else describe(dataset.summary()))
    if sheet:
        write_preview(dataset, Path(sheet))


def _predict_files(model: str, data: str, out: str, **options: Any) -> None:
    loaded_model = medsearch_jax.load_model(model)
    paths = medsearch_jax.predict_files(loaded_model, data, out, say=_print_message, **options)
    print(f"Wrote {len(paths):,} masks to {out}" if loaded_model.task.segmentation else f"Wrote {paths[0]}")


def _evaluate_model(model: str, data: str, **options: Any) -> None:
    from medsearch_jax.report import format_evaluation

    as_json = options.pop("json", False)
    result = medsearch_jax.evaluate(medsearch_jax.load_model(model), data, **options)
    print(json.dumps(result, indent=1) if as_json else format_evaluation(result))
    if "out" in options:
        _print_message(f"Report: {Path(options['out']) / 'report.html'}")


def _export_model(model: str, out: str) -> None:
    print(f"Wrote {medsearch_jax.export_onnx(medsearch_jax.load_model(model), Path(out))}")


def _write_report(workdir: str) -> None:
    from medsearch_jax.report import write_report

    print(f"Wrote {write_report(Path(workdir))}")


def _list_run_flags(command: str) -> list[Flag]:
    settings = from_fields(Settings.list_fields(command))
    if command == "train":
        settings = [dataclasses.replace(flag, required=flag.name == "genome") for flag in settings]
    return [DATA, WORKDIR, *settings, *DATA_FLAGS, CACHE_DIR, DECISIONS]


COMMANDS = {
    "search": Command(
        "Finds and trains a small network for the data.",
        [*_list_run_flags("search"), RAY_ADDRESS],
        functools.partial(_execute_run, "search"),
    ),
    "train": Command(
        "Trains the network that --genome names.", _list_run_flags("train"), functools.partial(_execute_run, "train")
    ),
    "inspect": Command(
        "Checks the data, and shows its task, classes, sizes, splits and leaks.",
        [DATA, JSON, Flag("sheet", "Also write a grid of samples to this image file."), *DATA_FLAGS, CACHE_DIR],
        _inspect_data,
    ),
    "predict": Command(
        "Writes a model's masks or class probabilities.",
        [
            MODEL,
            Flag("data", "An image, a directory or a manifest.", required=True),
            Flag("out", "The directory to write into.", required=True),
            ALLOW_MISMATCH,
            *PREDICTION_DATA_FLAGS,
        ],
        _predict_files,
    ),
    "evaluate": Command(
        "Scores a model on labeled data.",
        [
            MODEL,
            DATA,
            JSON,
            Flag("out", "Also write cases.csv, result.json and report.html into this directory."),
            Flag("surface_tolerance", "For surface Dice: in mm, or in pixels without a spacing.", float, 2.0),
            Flag("group_by", "Also score the images of each value of these manifest columns, such as site.", tuple),
            ALLOW_MISMATCH,
            *EVALUATION_DATA_FLAGS,
            CACHE_DIR,
        ],
        _evaluate_model,
    ),
    "export": Command(
        "Writes a model as ONNX.", [MODEL, Flag("out", "The .onnx file to write.", required=True)], _export_model
    ),
    "report": Command("Writes report.html for a run, finished or not.", [WORKDIR], _write_report),
}
