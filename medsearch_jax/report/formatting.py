"""Names and number formats that the terminal and the page share."""

from collections.abc import Mapping
from typing import Any

from medsearch_jax.metrics import MIN_GROUP_COUNT

type Metrics = Mapping[str, Any]

# In display order: means over cases come first, and pooled pixel metrics last.
METRIC_NAMES = {
    "dice_per_volume": "Dice per volume",
    "dice_per_image": "Dice per image",
    "surface_dice": "Surface Dice",
    "hd95": "HD95",
    "mean_surface_distance": "Mean surface distance",
    "dice": "Pooled Dice",
    "iou": "Pooled IoU",
    "auc": "AUC",
    "auc_weighted": "Weighted AUC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "mcc": "MCC",
    "precision": "Precision",
    "recall": "Recall",
    "specificity": "Specificity",
    "accuracy": "Accuracy",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
}
DISTANCE_METRICS = ("hd95", "mean_surface_distance")
PIXEL_METRIC_NAMES = {"auc": "Pixel AUC", "accuracy": "Pixel accuracy"}
SUBSET_METRICS = ("surface_dice", "hd95", "auc", "f1", "precision", "recall", "specificity")
VALIDATION_CAVEAT = "the data that chose the model"
WITHOUT_DUPLICATES = "without near-duplicates"
UNDEFINED = "n/a"


def list_metric_keys(metrics: Metrics) -> list[str]:
    """Returns the keys to display, the primary metric first. For one class, the weighted AUC repeats the AUC."""
    redundant_key = "auc_weighted" if metrics.get("positive_class") is not None else None
    keys = [key for key in METRIC_NAMES if key in metrics and key != redundant_key]
    return sorted(keys, key=lambda key: _is_pixel_metric(key, metrics))


def list_subset_metric_keys(metrics: Metrics) -> list[str]:
    """Returns the keys to display for each class or subgroup."""
    primary_key, *keys = list_metric_keys(metrics)
    return [primary_key, *(key for key in keys if key in SUBSET_METRICS and not _is_pixel_metric(key, metrics))]


def get_subset_label(name: str, metrics: Metrics, overall: Metrics) -> str:
    """Returns the label of a class or subgroup, with its distance unit if that is not the one of `overall`."""
    unit = metrics.get("hd95_unit", overall.get("hd95_unit"))
    return (name or "(empty)") + ("" if unit == overall.get("hd95_unit") else f" (distances in {unit})")


def _is_pixel_metric(key: str, metrics: Metrics) -> bool:
    return key in PIXEL_METRIC_NAMES and "dice" in metrics


def get_metric_name(key: str, metrics: Metrics | None = None) -> str:
    """Returns a metric's display name, with the unit or tolerance that `metrics` states for it."""
    if metrics is None:
        return METRIC_NAMES.get(key, key)
    if key in DISTANCE_METRICS:
        return f"{METRIC_NAMES[key]} ({metrics['hd95_unit']})"
    if key == "surface_dice":
        return f"{METRIC_NAMES[key]} at {metrics['surface_tolerance']:g} {metrics['hd95_unit']}"
    return (PIXEL_METRIC_NAMES if _is_pixel_metric(key, metrics) else METRIC_NAMES)[key]


def format_number(value: float | None, key: str = "") -> str:
    """Formats a score with four decimals, or a distance with two."""
    return UNDEFINED if value is None else f"{value:.{2 if key in DISTANCE_METRICS else 4}f}"


def format_interval(metrics: Metrics, key: str) -> str:
    """Formats a metric's 95% interval, or returns an empty string."""
    return " to ".join(format_number(bound, key) for bound in metrics.get("intervals", {}).get(key) or ())


def format_count(count: int, noun: str) -> str:
    """Formats a count with its noun.

    >>> format_count(1, "image"), format_count(1200, "image")
    ('1 image', '1,200 images')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_sample_size(metrics: Metrics) -> str:
    """Formats the number of images, or of slices and volumes, that were scored."""
    if metrics.get("volumes") == metrics["count"]:
        return format_count(metrics["count"], "volume")
    if metrics.get("volumes"):
        return f"{format_count(metrics['count'], 'slice')} of {format_count(metrics['volumes'], 'volume')}"
    return format_count(metrics["count"], "image")


def format_object_counts(metrics: Metrics) -> str:
    """Formats the counts of connected components."""
    return "{objects_found:,} found, {objects_missed:,} missed, {objects_false:,} false".format_map(metrics)


def list_caveats(metrics: Metrics) -> list[str]:
    """Returns sentences on what the metrics omit."""
    caveats = []
    if metrics["groups"] < MIN_GROUP_COUNT:
        groups = format_count(metrics["groups"], "independent group")
        caveats.append(f"No intervals: {groups}, and resampling needs {MIN_GROUP_COUNT}.")
    elif metrics.get("hd95") is not None and not metrics["intervals"]["hd95"]:
        caveats.append(f"No intervals by volume: the volumes form fewer than {MIN_GROUP_COUNT} independent groups.")
    if any(bounds and bounds[0] == bounds[1] for bounds in metrics["intervals"].values()):
        caveats.append("An interval of zero width means that all resamples agreed. It understates the uncertainty.")
    if absent_classes := [name for name, values in metrics["per_class"].items() if not values["support"]]:
        caveats.append(f"Absent from this data, so without recall or AUC: {', '.join(absent_classes)}.")
    if missing_count := metrics.get("hd95_missing"):
        masks = format_count(missing_count, "mask")
        caveats.append(f"Distances omit {masks} where only the truth or the prediction is empty.")
    return caveats


def label_test_metrics(label: str, metrics: Metrics, deduplicated_metrics: Metrics | None) -> dict[str, Metrics]:
    """Returns the metrics to display by label: first those without near-duplicates, if they are of fewer images."""
    if deduplicated_metrics and deduplicated_metrics["count"] < metrics["count"]:
        return {f"{label} {WITHOUT_DUPLICATES}": deduplicated_metrics, label: metrics}
    return {label: metrics}


def format_leak_warning(duplicate_count: int, metrics: Metrics, split: str) -> str:
    """Formats a warning that `duplicate_count` of a split's images have a near-duplicate among the training images."""
    return (
        f"{duplicate_count:,} of {metrics['count']:,} {split} images have a near-duplicate in the training set, "
        f"which inflates the metrics of the full {split} split."
    )


def format_training_overlap(result: Metrics) -> str:
    """Formats which rows `evaluate` scored, and how many of them the model trained on."""
    rows = "the test rows" if result["rows"] == "test" else "all rows, as the data marks none as test"
    overlap = f"Scored {rows}. The model trained on {result['trained_on']:,} of these images"
    if not result["near_copies_checked"]:
        return f"{overlap}; it stores no perceptual hashes, so only identical images are detected."
    identical = f" ({result['trained_on_identical']:,} identical)" if result["trained_on"] else ""
    return f"{overlap} or on near-duplicates of them{identical}."


def format_si(value: float, unit: str = "") -> str:
    """Formats three significant digits and an SI prefix.

    >>> format_si(76553), format_si(999_900, "B"), format_si(12)
    ('76.6 k', '1 MB', '12')
    """
    rounded = float(f"{value:.3g}")
    exponent = sum(rounded >= 1000**power for power in range(1, 5))
    return f"{rounded / 1000**exponent:g} {('', 'k', 'M', 'G', 'T')[exponent]}{unit}".strip()


def format_duration(seconds: float) -> str:
    """Formats a duration in its two largest units.

    >>> format_duration(4.26), format_duration(119.7), format_duration(7500)
    ('4.3 s', '2 min 0 s', '2 h 5 min')
    """
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {remaining_seconds} s" if minutes else f"{seconds:.1f} s"


def format_run_cost(trial_count: int, seconds: float) -> str:
    """Formats a run's search trials, if it had any, and its duration."""
    duration = format_duration(seconds)
    return f"{format_count(trial_count, 'trial')} in {duration}" if trial_count else duration


def format_milliseconds(value: float) -> str:
    """Formats a latency with two significant digits."""
    return f"{float(f'{value:.2g}'):,g} ms"


def format_setting(value: Any, exact: bool = False) -> str:
    """Formats a value as a flag takes it; floats with three significant digits unless `exact`.

    >>> format_setting(["a", "b"]), format_setting(False), format_setting(1 / 3), format_setting(1 / 8, exact=True)
    ('a,b', 'false', '0.333', '0.125')
    """
    if isinstance(value, list):
        return ",".join(map(str, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.3g}" if isinstance(value, float) and not exact else str(value)
