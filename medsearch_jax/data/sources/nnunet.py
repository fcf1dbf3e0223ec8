"""The dataset.json of nnU-Net and the Medical Segmentation Decathlon."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from medsearch_jax.data.sources.index import SampleIndex
from medsearch_jax.errors import UserError


def apply_dataset_json(index: SampleIndex, path: Path) -> SampleIndex:
    """Adds the class names, mask values, ignore label and channel names that `path` declares."""
    try:
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or "labels" not in record:
            return index  # Some other program's file.
        regions = _parse_labels(record["labels"])
        channels = record.get("channel_names") or record.get("modality") or {}
        channel_names = tuple(str(channels[key]) for key in sorted(channels, key=int))
        (ignore_value,) = regions.pop("ignore", [None])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f'{path} cannot be read ({error}). It needs "labels" such as {{"background": 0, "liver": 1}}.'
        ) from error
    names = _name_values(regions)
    notes = index.notes
    if any(len(values) > 1 for values in regions.values()):
        notes += (f"The regions of {path.name} are learned and scored as disjoint classes, one for each mask value.",)
    return replace(
        index,
        classes=tuple(names.values()),
        mask_values=tuple(names),
        ignore_value=ignore_value,
        channel_names=channel_names,
        notes=notes,
        ignored_files=Counter(index.ignored_files) - Counter({"not an image (.json)": 1}),
    )


def _parse_labels(labels: dict[str, Any]) -> dict[str, set[int]]:
    """Returns the values of each name. The Decathlon maps values to names, and nnU-Net v2 names to values."""
    if all(key.isdigit() for key in labels) and all(isinstance(name, str) for name in labels.values()):
        regions: dict[str, set[int]] = {}
        for value, name in labels.items():
            regions.setdefault(name, set()).add(int(value))
        return regions
    return {name: set(map(int, value if isinstance(value, list) else [value])) for name, value in labels.items()}


def _name_values(regions: dict[str, set[int]]) -> dict[int, str]:
    """Names each value after the smallest region that has it, less the regions nested in that one."""
    names = {0: "background"}
    for value in sorted({value for values in regions.values() for value in values}):
        region = min((name for name in regions if value in regions[name]), key=lambda name: len(regions[name]))
        nested = [name for name in regions if regions[name] < regions[region]]
        outermost = [name for name in nested if not any(regions[name] < regions[other] for other in nested)]
        names[value] = f"{region} without {' or '.join(outermost)}" if outermost else region
    counts = Counter(names.values())
    return {value: name if counts[name] == 1 else f"{name} ({value})" for value, name in names.items()}
