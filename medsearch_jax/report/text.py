"""Results as terminal text."""

from collections.abc import Mapping, Sequence
from typing import Any

from medsearch_jax.data import describe_patients
from medsearch_jax.report import formatting
from medsearch_jax.report.formatting import Metrics, format_number, format_si, get_metric_name


def format_summary(result: Mapping[str, Any]) -> str:
    """Returns the summary of a run, given the content of its result.json."""
    cost = formatting.format_run_cost(result["trials"], result["seconds"])
    lines = [
        f"Finished: {cost}." if result.get("finished", True) else f"Unfinished: {cost}. This is the best model so far.",
        f"Model: {result['params']:,} parameters, {format_si(result['flops'], 'FLOPs')} an image.",
        describe_patients(dict(result)),
    ]
    if skipped_count := result.get("skipped_file_count"):
        lines.append(f"Skipped {formatting.format_count(skipped_count, 'invalid file')}: see skipped_files.csv.")
    lines.append("")
    if test := result.get("test"):
        if duplicate_count := (result.get("near_copies") or {}).get("test"):
            lines.append(formatting.format_leak_warning(duplicate_count, test, "test"))
        lines += _format_test_metrics("Test", test, result.get("test_without_near_copies"))
    else:
        lines.append("Test: not scored.")
    if val := result.get("val"):
        lines += ["", f"Validation ({formatting.VALIDATION_CAVEAT}): {_format_primary_metrics(val)}."]
    if folds := result.get("folds"):
        spreads = [
            f"{get_metric_name(key)} {format_number(folds['mean'][key])} +/- {format_number(folds['std'].get(key))}"
            for key in _list_primary_keys(result["val"])
            if key in folds["mean"]
        ]
        lines.append(f"{folds['count']} folds (mean +/- standard deviation): {', '.join(spreads)}.")
    if len(front := result.get("front") or []) > 1:
        rows = [[str(p["path"]), f"{p['params']:,}", format_si(p["flops"]), format_number(p["score"])] for p in front]
        table = _format_table([["Model", "Parameters", "FLOPs", "Score"], *rows])
        lines += ["", f"Pareto front (scored on {formatting.VALIDATION_CAVEAT}):", *table]
    return "\n".join(lines)


def format_evaluation(result: Mapping[str, Any]) -> str:
    """Returns the text for what `medsearch_jax.evaluate` returned."""
    lines = [formatting.format_training_overlap(result), describe_patients(dict(result)), *result["notes"]]
    lines += [f"Skipped {name}: {reason}" for name, reason in result["skipped_files"]]
    lines += ["", *_format_test_metrics("Scored images", result, result["test_without_near_copies"])]
    for column, metrics_by_value in result["subgroups"].items():
        lines += ["", *_format_subset_table(column, metrics_by_value, result, "count")]
    return "\n".join(lines)


def _format_test_metrics(label: str, metrics: Metrics, deduplicated_metrics: Metrics | None) -> list[str]:
    """Returns all metrics without near-duplicates, and then the primary ones with them."""
    (label, metrics), *others = formatting.label_test_metrics(label, metrics, deduplicated_metrics).items()
    positive_class = (
        "" if metrics["positive_class"] is None else f"; the positive class is {metrics['positive_class']!r}"
    )
    lines = [f"{label}: {formatting.format_sample_size(metrics)}{positive_class}", *_format_metrics(metrics)]
    for label, metrics in others:
        lines += ["", f"{label}, all {formatting.format_sample_size(metrics)}: {_format_primary_metrics(metrics)}."]
    return lines


def _format_metrics(metrics: Metrics) -> list[str]:
    """Returns every metric with its interval, and the main ones for each class."""
    rows = []
    for key in formatting.list_metric_keys(metrics):
        interval = formatting.format_interval(metrics, key)
        rows.append(
            [get_metric_name(key, metrics), format_number(metrics[key], key), interval and f"(95%: {interval})"]
        )
    lines = _format_table(rows)
    if "objects_found" in metrics:
        lines.append(f"  Objects: {formatting.format_object_counts(metrics)}")
    if metrics["positive_class"] is None:
        lines += ["", *_format_subset_table("Class", metrics["per_class"], metrics, "support")]
    return lines + formatting.list_caveats(metrics)


def _format_subset_table(heading: str, subsets: Mapping[str, Metrics], overall: Metrics, count_key: str) -> list[str]:
    """Returns a table of the main metrics of each class or subgroup."""
    keys = formatting.list_subset_metric_keys(overall)
    rows = [[heading, "Images", *(get_metric_name(key, overall) for key in keys)]]
    for name, metrics in subsets.items():
        label = formatting.get_subset_label(name, metrics, overall)
        rows.append([label, f"{metrics[count_key]:,}", *(format_number(metrics.get(key), key) for key in keys)])
    return _format_table(rows)


def _list_primary_keys(metrics: Metrics) -> list[str]:
    primary_key, second_key, *_ = formatting.list_metric_keys(metrics)
    return [primary_key, "dice" if "dice" in metrics else second_key]


def _format_primary_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{get_metric_name(key)} {format_number(metrics[key])}" for key in _list_primary_keys(metrics))


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", heading.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]).rstrip()
        for heading, *cells in rows
    ]
