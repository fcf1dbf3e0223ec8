"""Scores a saved model on labeled data."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medsearch_jax.api.spatial_rank import require_volumes
from medsearch_jax.api.subgroups import find_subgroups
from medsearch_jax.api.tables import format_cases
from medsearch_jax.data import DataOptions, Dataset, load, match_perceptual_hashes
from medsearch_jax.errors import UserError
from medsearch_jax.evaluation import assessment
from medsearch_jax.evaluation.estimates import to_json_value
from medsearch_jax.genome import to_json
from medsearch_jax.model import Model
from medsearch_jax.report import render_evaluation_report
from medsearch_jax.store.output_directory import require_replaceable_outputs, write_outputs

OUTPUT_FILENAMES = ("cases.csv", "result.json", "report.html")


def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    allow_mismatch: bool = False,
    surface_tolerance: float = assessment.DEFAULT_SURFACE_TOLERANCE,
    group_by: str | Sequence[str] = (),
    **options: Any,
) -> dict[str, Any]:
    """Scores a model on the rows that the data marks as test, or on all rows if it marks none.

    Args:
      model: the model to score.
      data: what `--data` takes.
      out: a directory to write cases.csv, result.json and report.html into.
      cache_dir: a directory to keep decoded pixels in.
      allow_mismatch: whether to score images of another intensity scale or channel count than the training images.
      surface_tolerance: for surface Dice, in mm, or in pixels where the spacing is unknown.
      group_by: manifest columns, for each of whose values the images are also scored separately.
      **options: fields of `DataOptions`.

    Returns:
      The metrics of docs/report.md on all scored rows, and the keys that docs/commands.md lists for `evaluate`.
    """
    if not 0 <= surface_tolerance < np.inf:
        raise UserError(f"--surface_tolerance must be finite and at least 0, not {surface_tolerance}.")
    if out is not None:
        require_replaceable_outputs(Path(out), OUTPUT_FILENAMES)
    dataset = load(
        data, DataOptions(**options), cache_dir=cache_dir, reference_schema=model.schema, allow_mismatch=allow_mismatch
    )
    if model.genome.spatial_rank == 3 and not allow_mismatch:
        require_volumes(dataset, "Give it volumes, or pass --allow_mismatch.")
    test_rows = dataset.indices("test")
    rows = test_rows if len(test_rows) else np.arange(len(dataset))
    is_identical = assessment.resolve_blank_slices(dataset, np.isin(dataset.hashes, model.trained_on))
    is_duplicate = is_identical.copy()
    is_duplicate[rows] |= match_perceptual_hashes(dataset.perceptual_hashes[rows], model.perceptual_hashes)
    is_duplicate = assessment.resolve_duplicates(model, dataset, is_duplicate)
    primary_rows = rows if is_duplicate[rows].all() else rows[~is_duplicate[rows]]
    subgroups = find_subgroups(dataset, primary_rows, group_by.split(",") if isinstance(group_by, str) else group_by)
    scorer = assessment.make_scorer(model, dataset, rows, surface_tolerance)
    metrics = to_json_value(scorer.compute_metrics())
    result = metrics | {
        "rows": "test" if len(test_rows) else "all",
        "trained_on": int(is_duplicate[rows].sum()),
        "trained_on_identical": int(is_identical[rows].sum()),
        "near_copies_checked": bool(model.perceptual_hashes.size),
        "test_without_near_copies": assessment.compute_metrics_without_duplicates(
            model, dataset, rows, is_duplicate, metrics
        ),
        "subgroups": {
            column: {
                value: assessment.compute_metrics(model, dataset, subgroup_rows, surface_tolerance)
                for value, subgroup_rows in rows_by_value.items()
            }
            for column, rows_by_value in subgroups.items()
        },
        "patient_source": dataset.patient_source,
        "notes": list(dataset.notes),
        "skipped_files": to_json_value(dataset.skipped_files),
    }
    if out is not None:
        details = _collect_details(model, dataset, scorer)
        contents = (
            format_cases(to_json_value(list(scorer.list_cases(is_duplicate)))).encode(errors="surrogateescape"),
            f"{json.dumps(result, indent=1)}\n".encode(),
            render_evaluation_report(result, details, Path(out).resolve().name),
        )
        write_outputs(Path(out), dict(zip(OUTPUT_FILENAMES, contents, strict=True)))
    return result


def _collect_details(model: Model, dataset: Dataset, scorer: assessment.Scorer) -> dict[str, Any]:
    details = {
        "data": dataset.summary(),
        "breakdown": {"split": "test"} | scorer.compute_breakdown(),
        "worst": {"test": scorer.render_worst_cases(assessment.WORST_CASE_COUNT)},
        "model": {"params": model.params, "flops": model.flops, "genome": to_json(model.genome)},
    }
    return to_json_value(details)
