"""What `medsearch inspect` says about a data set."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from medsearch_jax.data.dataset import Dataset

_SPLITS = ("train", "val", "test")
_INTENSITIES = {
    "8bit": "8-bit",
    "hounsfield": "Hounsfield units",
    "fixed": "one scale for all scans",
    "per_scan": "normalised per scan",
}


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Returns the dataset's statistics as JSON values."""
    schema, index = dataset.schema, dataset.decoded.index
    if dataset.labels is None:
        present = index["class_pixels"] > 0
        fractions = index["class_pixels"].sum(0, dtype=np.int64) / index["native_shapes"].prod(1).sum()
    else:
        present = dataset.labels == 1
        fractions = present[np.diff(dataset.scans, prepend=-1) > 0].mean(0)
    counts = Counter(split for _, split in dataset.split_rows())
    rows = {name: dataset.indices(name) for name in _SPLITS}
    return {
        "source": dataset.source,
        "task": schema.task,
        "multilabel": schema.multilabel,
        "classes": list(schema.classes),
        "samples": int(dataset.scans[-1]) + 1,
        "counts": {name: counts[name] for name in _SPLITS},
        "unused": counts["unused"],
        "slices": {name: len(indices) for name, indices in rows.items()},
        "groups": {name: len(np.unique(dataset.groups[indices])) for name, indices in rows.items()},
        "class_share": dict(zip(schema.classes, fractions.tolist(), strict=True)),
        "class_counts": {
            name: dict(zip(schema.classes, present[indices].sum(0).tolist(), strict=True))
            for name, indices in rows.items()
        },
        "channels": schema.channels,
        "sizes": _summarize_sizes(index["native_shapes"]),
        "sizes_used": _summarize_sizes(dataset.shapes),
        "intensity": {
            "kind": schema.intensity,
            "min": float(index["range"][0]),
            "max": float(index["range"][1]),
            "low": list(schema.low),
            "high": list(schema.high),
        },
        "spacing": schema.describe_spacing(),
        "patient_source": dataset.patient_source,
        "ignored_files": dict(dataset.ignored_files),
        "skipped_files": [list(item) for item in dataset.skipped_files],
        "near_copies": dict(dataset.near_copies),
        "notes": list(dataset.notes),
        "fingerprint": dataset.fingerprint,
    }


def _summarize_sizes(shapes: np.ndarray) -> dict[str, Any]:
    distinct = sorted(set(map(tuple, shapes.tolist())), key=lambda shape: (shape[0] * shape[1], shape))
    return {"distinct": len(distinct), "smallest": list(distinct[0]), "largest": list(distinct[-1])}


def _format_sizes(sizes: dict[str, Any]) -> str:
    smallest, largest = (f"{sizes[key][1]}x{sizes[key][0]}" for key in ("smallest", "largest"))
    return smallest if sizes["distinct"] == 1 else f"{sizes['distinct']} sizes, {smallest} to {largest}"


def describe_ignored_files(counts: Mapping[str, int]) -> str:
    """Returns a sentence on the files that were not read, given their number by reason."""
    return f"Ignored files: {'; '.join(f'{reason}: {count:,}' for reason, count in sorted(counts.items()))}."


def describe_patients(summary: dict[str, Any]) -> str:
    """Returns a sentence on what identifies the patients of a `Dataset.summary()`."""
    if "patient_source" not in summary:  # Stored by a version 1 workdir.
        return "The source of patient identity was not recorded."
    if summary["patient_source"] is None:
        return "Patients are unknown, so one patient's images may be in several splits."
    return f"Patients are identified by {summary['patient_source']}."


def describe(summary: dict[str, Any]) -> str:
    """Formats a `Dataset.summary()`, including one that a version 1 workdir stored, for a terminal."""
    intensity, slices, spacing = summary["intensity"], summary["slices"], summary.get("spacing")
    size = _format_sizes(summary["sizes"])
    if summary["sizes_used"] != summary["sizes"]:
        size += f", resized to {_format_sizes(summary['sizes_used'])}"
    groups = {name: f"{count:,} group{'s' * (count != 1)}" for name, count in summary["groups"].items()}
    splits = [f"{name} {count:,} ({groups[name]})" for name, count in summary["counts"].items()]
    duplicates = [f"{count:,} of {slices[name]:,} {name}" for name, count in summary["near_copies"].items() if count]
    fields = {
        "Data": summary["source"],
        "Task": summary["task"] + (", findings that may occur together" if summary["multilabel"] else ""),
        "Samples": f"{summary['samples']:,}"
        + (f" ({sum(slices.values()):,} slices in use)" if slices != summary["counts"] else ""),
        "Size": size,
        "Spacing": " x ".join(f"{value:g}" for value in spacing) + " mm" if spacing else "",
        "Channels": summary["channels"],
        "Intensity": f"{intensity['min']:g} to {intensity['max']:g}, {_INTENSITIES[intensity['kind']]}",
        "Splits": ", ".join(splits + ([f"left out {summary['unused']:,}"] if summary["unused"] else [])),
        "Patients": describe_patients(summary),
        "Duplicates": f"{' and '.join(duplicates)} images have a near-duplicate in train"
        if duplicates
        else "no near-duplicates across splits",
    }
    lines = [f"{name:<12} {value}" for name, value in fields.items() if value]
    width = max(len(name) for name in ("Class", *summary["classes"]))
    lines += ["", f"{'Class':<{width}} {'Share':>8}" + "".join(f"{'In ' + name:>10}" for name in _SPLITS)]
    for name, fraction in summary["class_share"].items():
        counts = "".join(f"{summary['class_counts'][split][name]:>10,}" for split in _SPLITS)
        lines.append(f"{name:<{width}} {fraction:>8.2%}{counts}")
    return "\n".join(lines + ([""] if summary["notes"] else []) + summary["notes"])
