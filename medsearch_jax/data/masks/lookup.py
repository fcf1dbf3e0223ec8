"""Maps a mask's values to the class indices of a label schema."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.data.masks.codes import encode_colours, find_nearest_codes, format_code, format_codes
from medsearch_jax.data.masks.patterns import find_blur_peaks
from medsearch_jax.data.masks.raw import RawMask
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.preprocessing.label_schema import LabelSchema
from medsearch_jax.errors import UserError

WHITES = (1.0, 255.0, 65535.0)


def build_class_table(mask: RawMask, schema: LabelSchema) -> np.ndarray:
    """Returns the uint8 class index of each of `mask.codes`, followed by IGNORE_INDEX."""
    class_by_code = _map_known_codes(schema)
    class_indices = [class_by_code.get(code) for code in mask.codes.tolist()]
    return np.array(
        [*(_look_up_classes(mask, schema) if None in class_indices else class_indices), IGNORE_INDEX], np.uint8
    )


@functools.lru_cache(maxsize=1)
def _map_known_codes(schema: LabelSchema) -> dict[float, int]:
    codes, _, class_indices = _list_known_values(schema)
    return dict(zip(codes.tolist(), map(int, class_indices), strict=True))


def _list_known_values(schema: LabelSchema) -> np.ndarray:
    """[3, values]: the code, the grey value or palette index, and the class index of each value of the schema."""
    codes = encode_colours(np.array(schema.mask_colours)) if schema.mask_colours else schema.mask_values
    rows = zip(codes, schema.mask_values or codes, range(len(codes)), strict=True)
    return np.array([*rows, *schema.merged_values], np.float64).T


def _look_up_classes(mask: RawMask, schema: LabelSchema) -> np.ndarray:
    """The classes of a mask that has codes outside the schema."""
    known_codes, known_values, class_indices = _list_known_values(schema)
    codes = mask.codes
    if schema.mask_reading == "classes":
        ids = codes if mask.palette_indices is None else mask.palette_indices
        if np.isin(ids, known_values).all():
            codes, known_codes = ids, known_values  # The same ids, saved with or without a palette.
    if schema.mask_reading == "foreground":
        return codes != known_codes[0]
    if len(known_codes) == 2 and known_codes[0] == 0 and known_codes[1] in WHITES:
        if np.isin(codes, (0, *WHITES)).all() and (codes > 0).sum() <= 1:
            return codes > 0
        if known_codes[1] == 1 and 128 < codes[-1] <= 255:
            known_codes = known_codes * 255
    unknown_codes = codes[~np.isin(codes, known_codes)]
    is_blurred = schema.mask_reading == "nearest" or mask.is_lossy
    if len(unknown_codes) and not is_blurred and find_blur_peaks(mask, [mask]) is None:
        raise UserError(
            f"its mask holds the value {format_code(unknown_codes[0])}, and the model knows only "
            f"{format_codes(known_codes)}; save it with those, or pass --ignore_value"
        )
    return class_indices[find_nearest_codes(codes, known_codes)]


def select_classes(schema: DataSchema, selection: Mapping[str, Sequence[str]]) -> DataSchema:
    """Applies --classes. The background stays first, and takes the classes that are not selected.

    Args:
        selection: each new name, with the names or mask values of the classes that it stands for.
    """
    codes, values, _ = _list_known_values(schema)
    index_by_name = {format_code(number): index for numbers in (codes, values) for index, number in enumerate(numbers)}
    index_by_name |= {name.casefold(): index for index, name in enumerate(schema.classes)}
    background_name, members_by_name = schema.classes[0], {}
    for name, old_names in selection.items():
        if unknown_names := [old for old in old_names if old.casefold() not in index_by_name]:
            choices = ", ".join(f"{old} ({format_code(x)})" for old, x in zip(schema.classes, values, strict=True))
            raise UserError(
                f"--classes: the masks have no class {unknown_names[0]!r}. They have: {choices}. To name a value, "
                "write NAME=VALUE."
            )
        members = [index_by_name[old.casefold()] for old in old_names]
        if 0 in members:
            background_name = name
        else:
            members_by_name[name] = members
    selected = [index for members in members_by_name.values() for index in members]
    if not selected or len(set(selected)) < len(selected):
        raise UserError("--classes must select at least one class besides the background, and none twice.")
    new_indices = {old: new for new, members in enumerate(members_by_name.values(), 1) for old in members}
    kept = [0, *(members[0] for members in members_by_name.values())]
    return replace(
        schema,
        classes=(background_name, *members_by_name),
        mask_values=tuple(schema.mask_values[index] for index in kept) if schema.mask_values else (),
        mask_colours=tuple(schema.mask_colours[index] for index in kept) if schema.mask_colours else (),
        merged_values=tuple(
            (float(codes[index]), float(values[index]), new_indices.get(index, 0))
            for index in range(len(codes))
            if index not in kept
        ),
    )


def adapt_schema(
    reference: DataSchema, names: Sequence[str], values: Sequence[float], background: float | None, source: str
) -> DataSchema:
    """Returns the schema that reads evaluation masks as the classes of a model's `reference` schema.

    Args:
        names, values: the classes that the evaluation data declares, and their mask values if not 0, 1, ...
        background: the code in --background.
    """
    if names and sorted(names[1:]) == sorted(reference.classes[1:]) and list(names[1:]) != list(reference.classes[1:]):
        value_by_name = dict(zip(names, values or range(len(names)), strict=True))
        ordered_values = (value_by_name[name] for name in (names[0], *reference.classes[1:]))
        return replace(reference, mask_values=tuple(ordered_values), mask_colours=(), merged_values=())
    if background is None or background in _list_known_values(reference)[:2, 0]:
        return reference
    if len(reference.classes) > 2 or reference.merged_values:
        raise UserError(
            f"{source}: --background={format_code(background)} differs from the background of the model's masks. "
            "Save the masks with the values that the model was trained on."
        )
    mask_values = (background, 255 if background != 255 else 0)
    return replace(reference, mask_values=mask_values, mask_colours=(), mask_reading="foreground")
