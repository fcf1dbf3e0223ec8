"""A manifest's classification targets: one column of classes, or a 0/1 column for each label."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources import chexpert
from medsearch_jax.data.sources.columns import BOOLEANS
from medsearch_jax.data.sources.index import SampleIndex, SampleRef, raise_validation_errors
from medsearch_jax.data.sources.labels import (
    check_class_count,
    encode_labels,
    is_negative_class,
    map_uncertain_labels,
    normalize_label,
)
from medsearch_jax.data.sources.names import is_missing_value, join_examples
from medsearch_jax.data.sources.table import Table
from medsearch_jax.errors import UserError

LABEL_COLUMNS = ("label", "labels", "class", "finding labels", "class name", "class id")
_TARGET_VALUES = BOOLEANS | {"": 0, "-1": -1}
_MIN_MULTILABEL_FRACTION = 0.05
_MANY_CLASSES = 20


class NoTargetsError(UserError):
    """A manifest has no column to learn."""


def find_label_columns(
    table: Table, options: DataOptions, reference_schema: DataSchema | None, reserved_keys: Collection[str]
) -> tuple[list[str], bool]:
    """Returns the keys of the columns to learn, and whether they are 0/1 targets, not one column of classes."""
    class_key = table.find_column(reference_schema.label_column if reference_schema else "", *LABEL_COLUMNS)
    names = options.labels
    if (
        reference_schema
        and reference_schema.multilabel
        and not names
        and not options.classes
        and not (reference_schema.label_column and class_key)
    ):
        names = reference_schema.classes
    keys = [table.require_column(name, "labels") for name in names]
    if len(keys) == 1 and (keys[0] == class_key or not _holds_binary_targets(table.columns[keys[0]])):
        return keys, False
    if class_key and not keys:
        return [class_key], False
    if not keys and chexpert.is_chexpert(table.columns):
        keys = [table.require_column(name, "labels") for name in chexpert.COMPETITION_FINDINGS]
    keys = keys or [
        key for key, cells in table.columns.items() if key not in reserved_keys and _holds_binary_targets(cells)
    ]
    if not keys:
        raise NoTargetsError(
            f"{table.path} has nothing to learn among its columns ({', '.join(table.headers.values())}). Name the "
            "column of classes with --labels, or the column of mask paths or run-length masks with --mask_column."
        )
    return keys, True


def _parse_targets(cells: list[str]) -> dict[str, int | None]:
    return {cell: _TARGET_VALUES.get(normalize_label(cell).casefold()) for cell in set(cells)}


def _holds_binary_targets(cells: list[str]) -> bool:
    """Whether a column is 0/1, perhaps with typos, and not a count that often happens to be 0 or 1."""
    values = _parse_targets(cells)
    filled = [cell for cell in cells if not is_missing_value(cell)]
    others = [cell for cell in filled if values[cell] is None]
    is_count = any(normalize_label(cell).isdigit() for cell in set(others))
    return bool(filled) and len(others) <= min(max(1, len(filled) * 0.01) if is_count else len(filled), len(filled) / 4)


def attach_classes(entries: list[SampleRef], row_groups: Sequence[list[int]], table: Table, key: str) -> SampleIndex:
    """Labels each entry from the column `key` of its rows, `row_groups`. Several classes make it multi-label."""
    source, cells = str(table.path), table.columns[key]
    names = _split_cells(set(cells))
    if {cell.casefold() for cell in names} <= {"true", "false", "1", "0", "1.0", "0.0"}:
        names = {cell: [str(BOOLEANS[normalize_label(cell).casefold()])] for cell in names}
    if fractions := [cell for cell in names if re.fullmatch(r"-?\d*[.,]\d+", normalize_label(cell))]:
        raise UserError(f"{source}: the label {min(fractions)} is a measurement. Labels must name classes.")
    labels, classes = encode_labels(
        [[name for row in rows for name in names[cells[row]]] for rows in row_groups], source
    )
    if len(classes) >= _MANY_CLASSES and np.median(labels.sum(0)) < 2 and len(classes) > len(entries) / 2:
        raise UserError(
            f"{source}: the column {table.headers[key]!r} has {len(classes):,} values for {len(entries):,} images "
            f"({join_examples(classes, 2)}), so it does not name classes. Pass --labels=COLUMN or --mask_column=COLUMN."
        )
    has_lists = any(len(parts) > 1 for parts in names.values())
    multiple = np.flatnonzero(labels.sum(1) > 1).tolist()
    if multiple and not has_lists:
        is_negative = np.array([name == "0" or is_negative_class(name, "") for name in classes])
        is_rare = len(multiple) < _MIN_MULTILABEL_FRACTION * len(entries)
        is_binary = len(classes) == 2 and is_negative.any()
        raise_validation_errors(
            source,
            [
                f"lines {', '.join(str(table.lines[row]) for row in row_groups[index])}: {entries[index].name} has "
                f"different labels ({join_examples(cells[row] for row in row_groups[index])}); keep one, or write "
                "a|b in one cell if both hold"
                for index in multiple
                if is_rare or is_binary or (labels[index, is_negative].any() and "0" not in classes)
            ],
        )
    multilabel = has_lists or bool(multiple)
    notes = (f"Findings taken: {', '.join(classes)}.",) if multilabel else ()
    return SampleIndex(entries, labels, classes, multilabel, notes, label_column=key)


def _split_cells(cells: set[str]) -> dict[str, list[str]]:
    """Splits at "|", and at ";" or "," where every part is also a cell of its own."""
    names = {}
    for cell in cells:
        parts = [part.strip() for part in re.split("[;,]", cell)]
        is_list = set(parts) <= cells and not re.fullmatch(r"-?\d+,\d+", cell)
        names[cell] = [normalize_label(part) for part in (parts if is_list else cell.split("|")) if part.strip()]
    return names


def attach_targets(
    entries: list[SampleRef], row_groups: Sequence[list[int]], table: Table, keys: list[str], uncertain: str
) -> SampleIndex:
    """Labels each entry from the 0/1 columns `keys` of its rows, `row_groups`, which must agree."""
    check_class_count(len(keys), str(table.path))
    columns, problems = [], []
    for key in keys:
        values = _parse_targets(table.columns[key])
        if uncertain != "negative":
            values |= {cell: -1 for cell in values if cell and is_missing_value(cell)}
        columns.append([values[cell] for cell in table.columns[key]])
        problems += [
            f"line {line}: {table.headers[key]} is {cell!r}; write 1, 0, -1 (uncertain) or nothing"
            + (", or pass --uncertain=ignore" if is_missing_value(cell) else "")
            for line, cell in zip(table.lines, table.columns[key], strict=True)
            if values[cell] is None
        ]
    raise_validation_errors(str(table.path), problems)
    targets = np.array(columns, np.int8).T
    raise_validation_errors(
        str(table.path),
        [
            f"lines {', '.join(str(table.lines[row]) for row in rows)}: {entry.name} has different labels; keep one row"
            for entry, rows in zip(entries, row_groups, strict=True)
            if len(rows) > 1 and (targets[rows] != targets[rows[0]]).any()
        ],
    )
    labels, notes = map_uncertain_labels(targets[[rows[0] for rows in row_groups]], uncertain)
    classes = tuple(table.headers[key] for key in keys)
    return SampleIndex(
        entries, labels, classes, True, (f"Findings taken: {', '.join(classes)} (--labels picks others).", *notes)
    )
