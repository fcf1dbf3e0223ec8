"""Writes a run's outputs: the models, the metrics, the flags that replay it, and the report."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from medsearch_jax.api.request import GIVEN_GENOME, Request
from medsearch_jax.api.tables import format_cases, format_csv
from medsearch_jax.data import Dataset
from medsearch_jax.evaluation import compute_metrics, evaluate_model
from medsearch_jax.genome import to_json
from medsearch_jax.model import Model
from medsearch_jax.report import write_report
from medsearch_jax.search import Result, choice
from medsearch_jax.search.run_state import RunState
from medsearch_jax.store import files
from medsearch_jax.store.models import IGNORED_FILENAMES, require_replaceable, save_model
from medsearch_jax.store.records import DETAILS_VERSION, read_run

BYTES_PER_PARAMETER = 8  # Orbax stores small arrays twice.


def write_run_outputs(run: RunState, request: Request, finished: bool) -> None:
    """Writes the outputs. The test split is scored only if the run is `finished`, and only once.

    result.json is written last, before the report, so a run that is killed earlier writes everything again.
    """
    directory, results = run.workdir.path, run.store.results
    best, previous_result = choice.select_best(results), read_run(directory).result
    if best is None:
        return
    if previous_result and previous_result["finished"] and (directory / "best").is_dir():
        is_unchanged = (
            previous_result["records"] == len(results) if finished else previous_result["best_trial"] == best.id
        )
        if is_unchanged:
            if finished:  # The data or the workdir may have moved.
                _write_replay_flags(run, request)
            write_report(directory)
            return
    front_results = choice.get_pareto_front_through(best, results)
    _require_writable_models(directory, sum(result.genome.params for result in (best, *front_results)))
    (directory / "result.json").unlink(missing_ok=True)
    dataset = run.runner.dataset
    model = _build_model(run, best, dataset)
    save_model(model, directory / "best")
    front = _write_front(run, front_results, dataset)
    if finished:
        _write_replay_flags(run, request)
    details = evaluate_model(model, dataset, test=finished)
    test_without_near_copies = details.pop("test_without_near_copies")
    _write_tables(directory, dataset, details.pop("cases"))
    files.write_json(directory / "details.json", {"version": DETAILS_VERSION} | details)
    result = {
        "task": dataset.schema.task,
        "params": model.params,
        "flops": model.flops,
        "trials": len(run.store.search_results),
        "finished": finished,
        "val": details["val"],
        "test": details["test"],
        "test_without_near_copies": test_without_near_copies,
        "near_copies": dataset.near_copies,
        "patient_source": dataset.patient_source,
        "skipped_file_count": len(dataset.skipped_files),
        "folds": _compute_fold_metrics(run) if finished else None,
        "seconds": round(run.decision_log.elapsed_seconds, 1),
        "best_trial": best.id,
        "records": len(results),
        "front": front,
        "genome": to_json(best.genome),
    }
    files.write_json(directory / "result.json", result)
    write_report(directory)


def _require_writable_models(directory: Path, parameter_count: int) -> None:
    """Raises `UserError` before any output is replaced, if best/ or front/ holds a user's file or the disk is full."""
    front_paths = [path for path in (directory / "front").glob("*") if path.name not in IGNORED_FILENAMES]
    for path in (directory / "best", *front_paths):
        require_replaceable(path)
    files.require_space(directory, BYTES_PER_PARAMETER * parameter_count)


def _build_model(run: RunState, result: Result, dataset: Dataset) -> Model:
    genome, variables = run.store.load_network(result.id)
    model = Model(genome, variables, dataset.schema, run.runner.loader.image_shape, result.thresholds)
    return model.replace_variables(variables, dataset, dataset.indices("train"))


def _write_front(run: RunState, results: list[Result], dataset: Dataset) -> list[dict[str, Any]]:
    entries = []
    with files.replace_directory(run.workdir.path / "front") as temporary_path:
        for result in results:
            model = _build_model(run, result, dataset)
            path = save_model(model, temporary_path / f"params_{model.params}")
            entry = {"trial": result.id, "params": model.params, "flops": model.flops, "score": result.score}
            entries.append(entry | {"path": f"front/{path.name}"})
    return entries


def _write_tables(directory: Path, dataset: Dataset, cases: list[dict[str, Any]]) -> None:
    files.write_text(directory / "splits.csv", format_csv([("image", "split"), *dataset.split_rows()]))
    files.write_text(directory / "cases.csv", format_cases(cases))
    if dataset.skipped_files:
        files.write_text(directory / "skipped_files.csv", format_csv([("file", "reason"), *dataset.skipped_files]))


def _compute_fold_metrics(run: RunState) -> dict[str, Any] | None:
    """Returns the latest folds' metrics on their held-out rows, with each metric's mean and standard deviation."""
    latest_results = {result.trial.fold: result for result in run.store.results if result.trial.fold is not None}
    fold_metrics = [
        compute_metrics(
            _build_model(run, result, run.runner.folds[fold]),
            run.runner.folds[fold],
            run.runner.folds[fold].indices("val"),
        )
        for fold, result in latest_results.items()
        if result.error is None
    ]
    if not fold_metrics:
        return None
    names = [name for name in fold_metrics[0] if name != "surface_tolerance"]
    columns = {name: [fold[name] for fold in fold_metrics if isinstance(fold.get(name), float)] for name in names}
    return {
        "count": len(fold_metrics),
        "mean": {name: float(np.mean(values)) for name, values in columns.items() if values},
        "std": {name: float(np.std(values, ddof=1)) for name, values in columns.items() if len(values) > 1},
        "each": fold_metrics,
    }


def _write_replay_flags(run: RunState, request: Request) -> None:
    directory = run.workdir.path
    decisions = {"command": request.command} | run.decision_log.decisions
    flags = {"data": request.source} | request.flags | {"decisions": json.dumps(decisions, separators=(",", ":"))}
    for name in ("data", "image_root"):
        if flags[name] and (name, flags[name]) != ("data", "demo") and os.path.exists(os.path.expanduser(flags[name])):
            flags[name] = os.path.abspath(os.path.expanduser(flags[name]))
    if run.final_plan["budget"] != request.settings.seconds:  # It was raised by too little to extend the run.
        flags["budget"] = f"{run.final_plan['budget']}s"
    if request.genome is not None:
        files.write_json(directory / GIVEN_GENOME, to_json(request.genome))
        flags["genome"] = (directory / GIVEN_GENOME).resolve()
    lines = [f"# medsearch {request.command} --flagfile=replay.flags --workdir=NEW"]
    for name, value in flags.items():
        if value is not None and value != []:
            lines.append(
                f"--{name}={format_csv([value], allow_formulas=True).strip() if isinstance(value, list) else value}"
            )
    files.write_text(directory / "replay.flags", "\n".join(lines) + "\n")
