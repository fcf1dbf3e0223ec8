"""Charts of one split: its cases for segmentation, its curves for classification."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from medsearch_jax.evaluation.thumbnails import COLORS
from medsearch_jax.report.charts import ACCENT_COLOR, MUTED_COLOR, Axis, Chart, Point, Series, layout_chart
from medsearch_jax.report.formatting import Metrics, format_number, get_metric_name

_MAX_POINT_COUNT = 400


def build_breakdown_charts(breakdown: Mapping[str, Any], metrics: Metrics) -> list[Chart | None]:
    """Returns the charts of a scorer's `breakdown` and `metrics`; None for one without points."""
    if "cases" in breakdown:
        return [_build_case_chart(breakdown["cases"], key, metrics) for key in ("dice", "hd95")]
    return _build_curve_charts(breakdown["curves"], metrics["per_class"]) if breakdown["curves"] else []


def _build_case_chart(cases: list[dict[str, Any]], key: str, metrics: Metrics) -> Chart | None:
    is_distance = key == "hd95"
    ranked_cases = sorted((case for case in cases if case[key] is not None), key=lambda c: c[key], reverse=is_distance)
    points = [
        Point(rank, case[key], f"{case['name']}: {format_number(case[key], key)}", 3)
        for rank, case in enumerate(ranked_cases, 1)
    ]
    noun, name = "volume" if metrics["volumes"] else "image", get_metric_name(key, metrics) if is_distance else "Dice"
    series = [Series("", points[:: max(1, math.ceil(len(points) / _MAX_POINT_COUNT))], ACCENT_COLOR)]
    x_axis = Axis(f"{noun.capitalize()}s, worst first", low=0, integer_ticks=True)
    return layout_chart(f"{name} of each {noun}", x_axis, Axis(name, low=0 if is_distance else None), series, 260)


def _build_curve_charts(curves: Mapping[str, Any], per_class: Mapping[str, Any]) -> list[Chart | None]:
    # Rare classes get only low probabilities, which would leave most of the unit square empty.
    axis_limit = min(1, 0.05 + max(max(x, y) for curve in curves.values() for x, y, _ in curve["calibration"]))
    roc_series, calibration_series = (
        [Series("", [Point(0, 0), Point(end, end)], MUTED_COLOR, "guide")] for end in (1, axis_limit)
    )
    colors = itertools.cycle([ACCENT_COLOR] if len(curves) == 1 else COLORS)
    for (name, curve), color in zip(curves.items(), colors, strict=False):
        auc, recall, specificity = (per_class[name][key] for key in ("auc", "recall", "specificity"))
        tooltip = f"{name}: recall {format_number(recall)}, specificity {format_number(specificity)}"
        roc_series.append(Series(f"{name} ({format_number(auc)})", [Point(*p) for p in curve["roc"]], color, "line"))
        roc_series.append(Series("", [Point(1 - specificity, recall, tooltip, 4.5)], color))
        max_count = max(count for *_, count in curve["calibration"])
        points = [
            Point(x, y, f"{name}: {y:.0%} of {count:,.0f} images", round(2 + 5 * math.sqrt(count / max_count), 1))
            for x, y, count in curve["calibration"]
        ]
        calibration_series.append(Series(name, points, color, "linked"))
    roc_axes = Axis("False positive rate", 0, 1), Axis("True positive rate", 0, 1)
    calibration_axes = Axis("Predicted probability", 0, axis_limit), Axis("Fraction of positives", 0, axis_limit)
    return [
        layout_chart("ROC curve", *roc_axes, roc_series, 400),
        layout_chart("Calibration", *calibration_axes, calibration_series, 400),
    ]
