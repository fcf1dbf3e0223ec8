"""The trials' part of the page: the Pareto front, progress over time, and the best trial's lineage and training."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from medsearch_jax.evaluation.thumbnails import COLORS
from medsearch_jax.report.charts import (
    ACCENT_COLOR,
    HIGHLIGHT_COLOR,
    MUTED_COLOR,
    Axis,
    Chart,
    Point,
    Series,
    layout_chart,
)
from medsearch_jax.report.formatting import format_duration, format_number, get_metric_name

type Trial = Mapping[str, Any]

_MAX_CURVE_COUNT = 6


def summarize_trials(trials: Sequence[Trial], result: Mapping[str, Any] | None, fitness: str) -> dict[str, Any]:
    """Returns the context of trials.html.

    Args:
      trials: the lines of trials.jsonl.
      result: the content of result.json, if it exists. Without the saved model's trial, the best one is shown.
      fitness: the key or name of the trials' score.
    """
    scored_trials = [t for t in trials if t["stage"] != "fold" and _is_finite(t["score"]) and not t["error"]]
    trials_by_id = {trial["id"]: trial for trial in trials}
    selected = trials_by_id.get(result["best_trial"]) if result else None
    best = selected or max(scored_trials, key=lambda trial: (trial["score"], -trial["params"]), default=None)
    front = (result or {}).get("front") or _find_pareto_front(scored_trials)
    axis_minimum = _choose_axis_minimum([t["score"] for t in scored_trials], [point["score"] for point in front])
    score_axis = Axis(f"Validation {get_metric_name(fitness)}", low=axis_minimum)
    return {
        "best": best,
        "is_selected": selected is not None,
        "fitness": get_metric_name(fitness),
        "front": front,
        "charts": [
            _build_front_chart(scored_trials, front, best, score_axis),
            _build_progress_chart(scored_trials, score_axis),
        ],
        "lineage": _trace_lineage(best, trials_by_id),
        "curves": _build_training_charts(best, trials, score_axis.label) if best else [],
        "failures": collections.Counter(trial["error"] for trial in trials if trial["error"]).most_common(),
    }


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _find_pareto_front(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    front: list[dict[str, Any]] = []
    for trial in sorted(trials, key=lambda trial: (trial["params"], -trial["score"])):
        if not front or trial["score"] > front[-1]["score"]:
            front.append({"trial": trial["id"], "path": None} | {k: trial[k] for k in ("params", "flops", "score")})
    return front


def _choose_axis_minimum(scores: Sequence[float], visible_scores: Sequence[float]) -> float | None:
    """Returns a lower limit below all `visible_scores`, if low outliers would compress the other `scores`."""
    if len(scores) < 5:
        return None
    lowest_visible = min([sorted(scores)[len(scores) // 4], *visible_scores])
    minimum = lowest_visible - 0.5 * (max(scores) - lowest_visible)
    return minimum if min(scores) < minimum < lowest_visible else None


def _make_point(x: float, trial: Trial) -> Point:
    trial_id, score = trial.get("id", trial.get("trial")), trial["score"]
    return Point(x, score, f"Trial {trial_id}: {format_number(score)}, {trial['params']:,} parameters")


def _build_front_chart(
    trials: Sequence[Trial], front: Sequence[Trial], best: Trial | None, score_axis: Axis
) -> Chart | None:
    front_points = sorted(_make_point(point["params"], point) for point in front)
    best_points = [_make_point(trial["params"], trial)._replace(radius=8) for trial in trials if trial is best]
    series = [
        Series("Trials", [_make_point(trial["params"], trial) for trial in trials], MUTED_COLOR),
        Series("", front_points, ACCENT_COLOR, "steps"),
        Series("Pareto front", front_points, ACCENT_COLOR),
        Series("Selected", best_points, HIGHLIGHT_COLOR, "ring"),
    ]
    return layout_chart("Score against size", Axis("Parameters", log=True, integer_ticks=True), score_axis, series)


def _build_progress_chart(trials: Sequence[Trial], score_axis: Axis) -> Chart | None:
    trials = sorted(trials, key=lambda trial: trial["clock"])
    elapsed = max((trial["clock"] for trial in trials), default=0)
    unit, unit_seconds = ("Hours", 3600) if elapsed > 10800 else ("Minutes", 60) if elapsed > 180 else ("Seconds", 1)
    points = [_make_point(trial["clock"] / unit_seconds, trial) for trial in trials]
    running_maxima = itertools.accumulate((point.y for point in points), max)
    stages = [(point, trial["stage"]) for point, trial in zip(points, trials, strict=True)]
    series = [
        Series("Search trials", [point for point, stage in stages if stage == "search"], MUTED_COLOR),
        Series(
            "Best so far", [Point(p.x, y) for p, y in zip(points, running_maxima, strict=True)], ACCENT_COLOR, "steps"
        ),
        Series("Final and front training", [point for point, stage in stages if stage != "search"], HIGHLIGHT_COLOR),
    ]
    return layout_chart("Best score over time", Axis(f"{unit} into the run", low=0), score_axis, series)


def _trace_lineage(trial: Trial | None, trials_by_id: Mapping[int, Trial]) -> list[dict[str, Any]]:
    ancestors: dict[int, dict[str, Any]] = {}
    while trial is not None and trial["id"] not in ancestors:
        operator_counts = collections.Counter[str](trial["operators"])
        changes = [name if count == 1 else f"{name} ({count})" for name, count in operator_counts.items()]
        ancestors[trial["id"]] = {**trial, "changes": changes, "duration": format_duration(trial["seconds"])}
        trial = trials_by_id.get(trial["parent"])
    return list(ancestors.values())[::-1]


def _build_training_charts(best: Trial, trials: Sequence[Trial], score_label: str) -> list[Chart | None]:
    other_trials = [t for t in trials if t["stage"] != "search" and t is not best][: _MAX_CURVE_COUNT - 1]
    charts = []
    for key, title, label in (("loss", "Training loss", "Loss"), ("score", "Score during training", score_label)):
        series = []
        for trial, color in zip([best, *other_trials], (ACCENT_COLOR, *COLORS), strict=False):
            values = [(entry["step"], entry[key]) for entry in trial["curve"] if _is_finite(entry[key])]
            points = [Point(step, value, f"Step {step:,}: {format_number(value)}", 2.5) for step, value in values]
            name = f"Trial {trial['id']} ({'selected' if trial is best else trial['stage']})"
            series.append(Series(name, points, color, "linked" if len(points) < 25 else "line"))
        charts.append(layout_chart(title, Axis("Step", low=0, integer_ticks=True), Axis(label), series[::-1], 260))
    return charts
