"""Manifests: tables that list images with their masks or labels, patients and split."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from medsearch_jax.data.formats.readers import split_suffix
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources import columns
from medsearch_jax.data.sources.index import SampleIndex, SampleRef, raise_validation_errors, skip_or_raise
from medsearch_jax.data.sources.labels import encode_labels, extract_labels
from medsearch_jax.data.sources.lookup import FileResolver
from medsearch_jax.data.sources.manifest_labels import LABEL_COLUMNS, attach_classes, attach_targets, find_label_columns
from medsearch_jax.data.sources.manifest_masks import attach_masks, find_mask_class_column
from medsearch_jax.data.sources.patients import find_identifier_column
from medsearch_jax.data.sources.table import Table
from medsearch_jax.errors import UserError


def list_manifest(table: Table, options: DataOptions, reference_schema: DataSchema | None) -> SampleIndex:
    """Reads a manifest for training, or for scoring a model with `reference_schema`. Rows of one image are joined."""
    if sum(map(bool, (options.labels, options.mask_column, options.label_pattern))) > 1:
        raise UserError("--labels, --label_pattern and --mask_column each say what to learn. Pass one of them.")
    source = str(table.path)
    image_keys = columns.find_image_columns(table, options)
    patient_key = columns.find_patient_column(table, options)
    split_key = columns.find_split_column(table, options)
    used_keys = {*image_keys, patient_key or "", split_key or ""}
    mask_keys = _select_mask_columns(table, options, reference_schema, image_keys)
    label_keys, is_multilabel = list[str](), False
    if not mask_keys and not options.label_pattern:
        label_keys, is_multilabel = find_label_columns(table, options, reference_schema, used_keys)
    required_keys = image_keys + (label_keys if not is_multilabel else [])
    if len(mask_keys) == 1 and not columns.holds_run_lengths(table.columns[mask_keys[0]]):
        required_keys += mask_keys
    table, skipped = _drop_incomplete_rows(table, required_keys, options.skip_invalid)
    resolver = _create_resolver(table, options)
    entries, row_groups = _join_rows(table, image_keys, patient_key, split_key, resolver, options)
    if mask_keys:
        label_key = table.find_column(*LABEL_COLUMNS) if len(mask_keys) == 1 else None
        label_key = None if label_key in mask_keys else label_key
        class_key = find_mask_class_column(table, row_groups, label_key)
        index = attach_masks(entries, row_groups, table, mask_keys, class_key, resolver, options)
        if label_key and not class_key:
            index = index.add_notes(f"Learning the masks; --labels={label_key} would learn that column.")
        label_keys = [label_key] if label_key else []
    elif options.label_pattern:
        names = extract_labels([entry.name for entry in entries], options.label_pattern, source)
        index = SampleIndex(entries, *encode_labels([(name,) for name in names], source))
    elif is_multilabel:
        index = attach_targets(entries, row_groups, table, label_keys, options.uncertain)
    else:
        index = attach_classes(entries, row_groups, table, label_keys[0])
    unused_keys = [key for key in table.columns if key not in {*used_keys, *mask_keys, *label_keys}]
    if unused_keys:
        index = index.add_notes(f"Unused columns: {', '.join(table.headers[key] for key in unused_keys)}.")
    if len(entries) < len(table.lines) and not mask_keys:
        index = index.add_notes(f"{len(table.lines) - len(entries):,} rows repeat an image, and were joined with it.")
    first_rows = [rows[0] for rows in row_groups]
    return replace(
        index,
        patient_source=f"the column {table.headers[patient_key]!r}" if patient_key else None,
        patient_candidate=None if patient_key else find_identifier_column(table, unused_keys, first_rows),
        ignored_files=resolver.count_unlisted(path for entry in index.entries for path in entry.files),
        skipped_files=skipped,
    )


def list_manifest_images(table: Table, options: DataOptions) -> tuple[list[SampleRef], list[str]]:
    """Returns a manifest's images, which need no labels, and the paths of any masks that it names."""
    image_keys = columns.find_image_columns(table, options)
    table, _ = _drop_incomplete_rows(table, image_keys, skip_invalid=False)
    resolver = _create_resolver(table, options)
    entries, _ = _join_rows(table, image_keys, None, None, resolver, options)
    cells = (cell for key, column in table.columns.items() if key not in image_keys for cell in column)
    return entries, [os.path.join(table.path.parent, x.replace("\\", "/")) for x in cells if split_suffix(x)[1]]


def annotate_from_table(index: SampleIndex, table: Table, options: DataOptions) -> SampleIndex:
    """Gives the images of a directory the patients, and under `--split_column` the split, that `table` lists."""
    resolver = _create_resolver(table, options)
    cells = table.columns[columns.find_image_columns(table, options)[0]]
    rows_by_path = {os.path.abspath(resolver.resolve(cell.replace("\\", "/"))): row for row, cell in enumerate(cells)}
    rows = []
    for entry in index.entries:
        paths = (os.path.abspath(x) for path in entry.files for x in (path, os.path.dirname(path)))
        rows.append(next((rows_by_path[path] for path in paths if path in rows_by_path), -1))
    if max(rows) < 0:
        raise UserError(
            f"{table.path} lists none of the images. Check its image column, or pass --patient_column=none."
        )
    if patient_key := columns.find_patient_column(table, options):
        patients = [*columns.read_patients(table, patient_key), ""]
        source = f"the column {table.headers[patient_key]!r} of {table.path.name}"
        index = index.assign_patients([patients[row] for row in rows], source)
    elif min(rows) >= 0:
        index = replace(index, patient_candidate=find_identifier_column(table, list(table.columns), rows))
    if options.split_column not in (None, "none"):
        unlisted = [entry.name for entry, row in zip(index.entries, rows, strict=True) if row < 0]
        raise_validation_errors(
            str(table.path), [f"{name}: it has no row, and so no split; add one" for name in unlisted]
        )
        splits = columns.read_splits(table, table.require_column(options.split_column, "split_column"))
        index = index.assign_splits([splits[row] for row in rows])
    return index


def _select_mask_columns(
    table: Table, options: DataOptions, reference_schema: DataSchema | None, image_keys: list[str]
) -> list[str]:
    if options.label_pattern or (
        reference_schema and reference_schema.task != "segmentation" and not options.mask_column
    ):
        return []
    if not options.labels:
        return columns.find_mask_columns(table, options, image_keys)
    keys = [table.require_column(name, "labels") for name in options.labels]
    return keys if all(columns.holds_masks(table, key) for key in keys) else []


def _create_resolver(table: Table, options: DataOptions) -> FileResolver:
    root = Path(options.image_root).expanduser() if options.image_root else table.path.parent
    if not root.is_dir():
        raise UserError(f"--image_root={options.image_root} is not a directory. Name the one that holds the images.")
    return FileResolver(root, table.path.parent)


def _drop_incomplete_rows(
    table: Table, keys: list[str], skip_invalid: bool
) -> tuple[Table, tuple[tuple[str, str], ...]]:
    reasons = {row: reason for key in reversed(keys) for row, reason in table.find_missing_cells(key).items()}
    problems = [(f"line {table.lines[row]}", reasons[row]) for row in sorted(reasons)]
    skipped = skip_or_raise(str(table.path), problems, skip_invalid and len(reasons) < len(table.lines))
    return table.select_rows(
        [row for row in range(len(table.lines)) if row not in reasons]
    ) if reasons else table, skipped


def _join_rows(
    table: Table,
    image_keys: list[str],
    patient_key: str | None,
    split_key: str | None,
    resolver: FileResolver,
    options: DataOptions,
) -> tuple[list[SampleRef], list[list[int]]]:
    """Returns an entry for each distinct image, patient and split, and the rows of each."""
    blanks = [""] * len(table.lines)
    patients = columns.read_patients(table, patient_key) if patient_key else blanks
    splits = columns.read_splits(table, split_key) if split_key and options.split_column != "none" else blanks
    images = zip(*([cell.replace("\\", "/") for cell in table.columns[key]] for key in image_keys), strict=True)
    rows_by_entry = defaultdict(list)
    for row, key in enumerate(zip(images, patients, splits, strict=True)):
        rows_by_entry[key].append(row)
    entries = [
        SampleRef(cells[0], tuple(map(resolver.resolve, cells)), patient=patient, split=split)
        for cells, patient, split in rows_by_entry
    ]
    return entries, list(rows_by_entry.values())
