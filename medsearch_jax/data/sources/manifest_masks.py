"""A manifest's masks: paths or run-length encodings, in one column or in a column or row for each class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources.annotations import find_merge_conflict
from medsearch_jax.data.sources.columns import holds_run_lengths, is_empty_mask, is_run_length
from medsearch_jax.data.sources.index import SampleIndex, SampleRef, raise_validation_errors, sample_evenly
from medsearch_jax.data.sources.labels import normalize_label
from medsearch_jax.data.sources.lookup import FileResolver
from medsearch_jax.data.sources.names import get_natural_key, is_missing_value
from medsearch_jax.data.sources.run_length import RunLengthMask
from medsearch_jax.data.sources.table import Table
from medsearch_jax.errors import UserError

_SAMPLED_MASK_COUNT = 24
_MIN_EVIDENCE_RATIO = 1.25


def find_mask_class_column(table: Table, row_groups: Sequence[list[int]], key: str | None) -> str | None:
    """Returns `key`, a column of labels, if it gives the class of each row's mask and not that of the image."""
    if key is None:
        return None
    cells = table.columns[key]
    varies = any(len({cells[row] for row in rows}) > 1 for rows in row_groups if len(rows) > 1)
    return key if varies or key.replace(" ", "") == "classid" else None


def attach_masks(
    entries: list[SampleRef],
    row_groups: Sequence[list[int]],
    table: Table,
    keys: list[str],
    class_key: str | None,
    resolver: FileResolver,
    options: DataOptions,
) -> SampleIndex:
    """Gives each entry the masks in the columns `keys` of its rows, `row_groups`.

    Each of several columns is a class. With one column, `class_key` may name the class of each row.
    """
    encoded_keys = [key for key in keys if holds_run_lengths(table.columns[key])]
    if options.run_length_format != "auto" and not encoded_keys:
        raise UserError(f"--run_length_format has no effect: the masks of {table.path} are files. Omit it.")
    problems = [
        f"line {line}: {table.headers[key]} is not a run-length mask; write pairs of a start and a length"
        for key in encoded_keys
        for line, cell in zip(table.lines, table.columns[key], strict=True)
        if not is_empty_mask(cell) and not is_run_length(cell)
    ]
    raise_validation_errors(str(table.path), problems)

    def get_class(key: str, row: int) -> str:
        if class_key is None:
            return table.headers[key] if len(keys) > 1 else ""
        return "" if is_missing_value(cell := table.columns[class_key][row]) else normalize_label(cell)

    names = dict.fromkeys(filter(None, (get_class(key, row) for key in keys for row in range(len(table.lines)))))
    classes = ["background", *(sorted(names, key=get_natural_key) if class_key else names)]
    class_indices = {name: index for index, name in enumerate(classes)}
    with_masks, merged = [], {}
    for entry, rows in zip(entries, row_groups, strict=True):
        masks: dict[tuple[str | RunLengthMask, int], None] = {}
        for key, row in ((key, row) for key in keys for row in rows if not is_empty_mask(table.columns[key][row])):
            cell = table.columns[key][row]
            if names and not get_class(key, row):
                raise UserError(f"{table.path}, line {table.lines[row]}: the mask has no {class_key}. Fill it in.")
            mask = RunLengthMask(cell) if key in encoded_keys else resolver.resolve(cell.replace("\\", "/"), True)
            if not callable(entry.image) and mask in entry.image:
                raise UserError(
                    f"{table.path}, line {table.lines[row]}: the image and the mask are both {mask}. Restore the "
                    "missing file, or write both paths."
                )
            masks[mask, class_indices.get(get_class(key, row), 1)] = None
        sources, labels = zip(*masks or [(RunLengthMask(""), 1)], strict=True)
        with_masks.append(replace(entry, masks=sources, mask_labels=labels if names else ()))
        if len(sources) > 1 and not names:
            merged[entry.name] = sources
    index = SampleIndex(with_masks, classes=tuple(classes) if names else ())
    if encoded_keys:
        return _apply_encoding(index, options.run_length_format, str(table.path))
    if conflict := find_merge_conflict(list(merged.values())):
        raise UserError(
            f"{table.path} gives several masks for images such as {min(merged)}, and {conflict}. Keep one row "
            "for each image, or add a 'class' column that names each row's class."
        )
    return index.add_notes(f"{len(merged):,} images have several masks, which were merged.") if merged else index


def _get_encoded_masks(entry: SampleRef) -> list[RunLengthMask]:
    return [] if callable(entry.masks) else [x for x in entry.masks if isinstance(x, RunLengthMask) and x.text]


def _apply_encoding(index: SampleIndex, encoding: str, source: str) -> SampleIndex:
    if encoding == "auto":
        encoding = _infer_encoding([entry for entry in index.entries if _get_encoded_masks(entry)], source)
    entries = []
    for entry in index.entries:
        assert not callable(entry.masks)
        masks = (mask if isinstance(mask, str) else replace(mask, encoding=encoding) for mask in entry.masks)
        entries.append(replace(entry, masks=tuple(masks)))
    return replace(index, entries=entries).add_notes(f"Run-length masks are read as --run_length_format={encoding}.")


def _infer_encoding(entries: list[SampleRef], source: str) -> str:
    """Chooses between the encodings from a sample of masks. Kaggle's convention, by columns, is the default.

    Starts that do not increase are offsets. In an image that is not square, the wrong pixel order shreds a mask.
    In a square one it transposes the mask, whose outline then misses the image's edges.
    """
    entries = sample_evenly(entries, _SAMPLED_MASK_COUNT)
    masks = [_get_encoded_masks(entry)[0] for entry in entries]
    if any((np.diff(np.array(mask.text.split()[::2], np.int64)) <= 0).any() for mask in masks):
        return "offsets"
    perimeters, contrasts = [], []
    for entry, mask in zip(entries, masks, strict=True):
        try:
            image = entry.read().pixels[0].mean(axis=-1)
            readings = [replace(mask, encoding=order).decode(*image.shape) for order in ("columns", "rows")]
        except UserError:
            continue  # Decoding reports it.
        steps = [
            np.concatenate([np.abs(np.diff(x.astype(np.float32), axis=axis)).ravel() for axis in (0, 1)])
            for x in (image, *readings)
        ]
        perimeters.append([outline.sum() + 1 for outline in steps[1:]])
        contrasts.append([(steps[0] @ outline + 1e-6) / (outline.sum() + 1) for outline in steps[1:]])
    if perimeters and np.median(np.divide(*np.transpose(perimeters))) > _MIN_EVIDENCE_RATIO:
        return "rows"
    if contrasts and np.median(np.divide(*np.transpose(contrasts))) < 1 / _MIN_EVIDENCE_RATIO:
        raise UserError(
            f"{source}: the run-length masks follow the images' edges better when read by rows than by columns, "
            "the usual order. Pass --run_length_format=rows or --run_length_format=columns."
        )
    return "columns"
