"""Decides which classes the values in a set of masks stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from medsearch_jax.data.masks.background import find_background, resolve_background
from medsearch_jax.data.masks.codes import COLOUR_OFFSET, decode_colours, find_nearest_codes, format_code, format_codes
from medsearch_jax.data.masks.lookup import WHITES
from medsearch_jax.data.masks.patterns import find_blur_peaks, has_consecutive_ids, has_instance_ids
from medsearch_jax.data.masks.raw import RawMask, ValueCounts
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.errors import UserError

MAX_MASK_CLASSES = 128
_MAX_AMBIGUOUS_BLUR_VALUES = 12
_CUSTOMARY_IGNORE_VALUE = 255


def infer_classes(
    masks: Sequence[RawMask], schema: DataSchema, option: str, background: float | None, source: str
) -> tuple[DataSchema, list[str]]:
    """Fills in the classes and mask values of `schema`. Returns it with notes on what was assumed.

    Args:
        schema: its `classes` and `mask_values`, if any, are those that the source declares.
        option: the value of --mask_values.
        background: the code or palette index in --background.
    """
    codes, groups = np.unique(np.concatenate([mask.codes for mask in masks]), return_inverse=True)
    counts = ValueCounts(codes, np.concatenate([mask.table for mask in masks], axis=1)).merge_values(groups, codes)
    palette = _find_shared_palette(masks)
    declared_values = schema.mask_values or tuple(range(len(schema.classes)))
    if declared_values and option in ("auto", "classes") and background in (None, declared_values[0]):
        if np.isin(codes, declared_values).all() and len(codes) > 1:
            return replace(schema, mask_values=declared_values), []
        if schema.mask_values and len(unknown := codes[~np.isin(codes, declared_values)]) and not palette:
            raise UserError(
                f"{source}: the masks hold the value {format_code(unknown[0])}, but the declared labels are "
                f"{format_codes(np.array(declared_values))}. Declare it, or pass it as --ignore_value."
            )
    if len(codes) < 2:
        raise UserError(f"{source}: every mask is blank, so there is nothing to learn. Check the mask files.")
    reading, class_codes, notes = _choose_reading(masks, counts, option, source)
    if reading == "nearest":
        counts = counts.merge_values(find_nearest_codes(codes, class_codes), class_codes)
    if background is None:
        if option == "auto" and reading == "classes" and not schema.classes:
            _check_no_ignore_value([palette.get(code, code) for code in codes.tolist()], source)
        background = find_background(counts, palette, all(mask.is_inverted for mask in masks), source)
        if background != 0 and 0 in counts.codes:
            notes.append(f"The masks' background is {format_code(background)}, which fills their borders.")
    else:
        background = resolve_background(background, counts.codes, palette, reading == "nearest")
    ids = class_codes[class_codes != background]
    if reading == "foreground":
        ids = np.array([255.0 if background != 255 else 0.0]) if option == "instances" else ids[-1:]
    elif option == "auto" and reading == "classes" and len(ids) > 1 and not schema.classes:
        _check_no_instances(masks, ids, source)
        notes.append(
            f"Each of the masks' {len(codes)} values is a class (--mask_values=instances if they number objects)."
        )
    if len(ids) >= MAX_MASK_CLASSES:
        raise UserError(
            f"{source}: the masks hold {len(ids) + 1:,} values, past the limit of {MAX_MASK_CLASSES} classes. "
            "Use --mask_values=instances if they number objects, or --mask_values=binary if they are blurred."
        )
    return _set_values(replace(schema, mask_reading=reading), np.array([background, *ids]), palette, source), notes


def _choose_reading(
    masks: Sequence[RawMask], counts: ValueCounts, option: str, source: str
) -> tuple[str, np.ndarray, list[str]]:
    """The `mask_reading`, the ascending codes that it distinguishes, and notes."""
    codes, is_lossy = counts.codes, any(mask.is_lossy for mask in masks)
    if option == "binary":
        first = codes[counts.total.argmax()] if codes[-1] >= COLOUR_OFFSET and codes[0] != 0 else codes[0]
        distances = np.abs(decode_colours(codes) - decode_colours(np.array([first]))).sum(1)
        return "nearest", np.sort([first, codes[distances.argmax()]]), []
    if option == "instances" or (option == "auto" and _differs_only_in_white(masks, codes)):
        return "foreground", codes, []
    if option == "classes":
        return "classes", codes, []
    if is_lossy and len(codes) > 2 and codes[-1] < 10:
        raise UserError(
            f"{source}: the masks are JPEG files of small class ids, which JPEG does not keep. Save them as PNG "
            "from their source, or pass --mask_values=instances to take all but 0 as one class."
        )
    peaks = find_blur_peaks(counts, masks)
    if peaks is None or (not is_lossy and has_consecutive_ids(masks, codes[1:])):
        return "classes", codes, []
    if not is_lossy and len(codes) <= _MAX_AMBIGUOUS_BLUR_VALUES and (codes == np.rint(codes)).all():
        raise UserError(
            f"{source}: in the masks, the values {format_codes(np.setdiff1d(codes, peaks))} form only thin bands "
            f"between {format_codes(peaks)}. Pass --mask_values=classes if they are classes, or "
            "--mask_values=binary if they are the blurred edge of one class."
        )
    note = (
        f"The masks have blurred edges: their {len(codes):,} values were rounded to {format_codes(peaks)} "
        "(--mask_values=classes keeps them all)."
    )
    return "nearest", peaks, [note]


def _differs_only_in_white(masks: Sequence[RawMask], codes: np.ndarray) -> bool:
    """Whether the foreground is 1 in some files and 255 in others."""
    has_only_whites = len(codes) > 2 and codes[0] == 0 and np.isin(codes[1:], WHITES).all()
    return bool(has_only_whites and all((mask.codes > 0).sum() <= 1 for mask in masks))


def _check_no_ignore_value(values: list[float], source: str) -> None:
    """Beside small class ids, 255 customarily marks unannotated pixels."""
    ids = sorted(set(values) - {_CUSTOMARY_IGNORE_VALUE})
    has_small_ids = len(ids) > 1 and ids[1] - ids[0] == 1 and ids[0] in (0, 1) and ids[-1] < MAX_MASK_CLASSES
    if has_small_ids and len(ids) < len(values):
        raise UserError(
            f"{source}: the masks hold the class ids {format_codes(np.array(ids))} and the value 255. Pass "
            "--ignore_value=255 if it marks unannotated pixels, --background=255 if it is the background, or "
            "--mask_values=classes if it is a class."
        )


def _check_no_instances(masks: Sequence[RawMask], ids: np.ndarray, source: str) -> None:
    if len(ids) > 2 and has_instance_ids(masks, ids):
        raise UserError(
            f"{source}: the masks hold {len(ids):,} values, each a single blob. They may number the objects "
            "of one class (--mask_values=instances) or be classes (--mask_values=classes). Pick one."
        )


def _find_shared_palette(masks: Sequence[RawMask]) -> dict[float, int]:
    """Each code's palette index, if all masks have palettes and these agree."""
    pairs: set[tuple[float, int]] = set()
    for mask in masks:
        if mask.palette_indices is None:
            return {}
        pairs.update(zip(mask.codes.tolist(), mask.palette_indices.tolist(), strict=True))
    palette = dict(pairs)
    return palette if len(pairs) == len(palette) == len(set(palette.values())) else {}


def _set_values(schema: DataSchema, codes: np.ndarray, palette: Mapping[float, int], source: str) -> DataSchema:
    """Names the classes of `codes`, which start with the background, and records their values and colours."""
    has_palette = schema.mask_reading == "classes" and bool(palette)
    if has_palette:
        codes = np.array([codes[0], *sorted(codes[1:], key=palette.__getitem__)])
    is_coloured = has_palette or codes.max() >= COLOUR_OFFSET
    values = [palette[code] for code in codes] if has_palette else [] if is_coloured else codes.tolist()
    names = ["foreground"] if len(codes) == 2 else [f"class {format_code(code)}" for code in (values or codes)[1:]]
    if schema.classes and len(schema.classes) != len(codes):
        raise UserError(
            f"{source}: the masks hold the values {format_codes(codes)}, but {len(schema.classes)} "
            "classes are named. Name one class for each value, background first."
        )
    return replace(
        schema,
        classes=schema.classes or ("background", *names),
        mask_values=tuple(int(value) if value == int(value) else value for value in values),
        mask_colours=tuple(map(tuple, decode_colours(codes).astype(int).tolist())) if is_coloured else (),
    )
