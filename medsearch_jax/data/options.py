"""The options that describe how a dataset is read."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from medsearch_jax.errors import UserError

MAX_IMAGE_SIZE = 8192


def _define_option(default: Any, text: str, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices})


@dataclass(frozen=True)
class DataOptions:
    """How to read a dataset. Each field is also a command-line flag.

    A tuple field also accepts a comma-separated string.
    """

    image_size: int | None = _define_option(
        None,
        "Resize so that the longer side has this many pixels. By default segmentation keeps each image's "
        "size, and classification takes the typical size, up to 320.",
    )
    labels: tuple[str, ...] = _define_option((), "The manifest's columns to learn. By default, all 0/1 columns.")
    uncertain: str = _define_option(
        "negative",
        "What an uncertain label (-1) counts as: negative, positive or ignore.",
        ("negative", "positive", "ignore"),
    )
    split_seed: int = _define_option(0, "Seed of the automatic split and of the folds.")
    layout: str = _define_option(
        "auto",
        "How to read a directory: auto, classes (a subdirectory is a class), masks (images with their masks) or "
        "patients (a subdirectory is a patient, and holds masks or class directories).",
        ("auto", "classes", "masks", "patients"),
    )
    mask_values: str = _define_option(
        "auto",
        "What the values in masks mean: auto, classes (each value is a class), instances (each value is an "
        "object of one class) or binary (threshold halfway between the darkest and the brightest).",
        ("auto", "classes", "instances", "binary"),
    )
    intensity: str = _define_option(
        "auto",
        "auto, fixed (a value means the same in every scan, as in CT) or per_scan (scale each scan by its "
        "own percentiles, as MRI needs).",
        ("auto", "fixed", "per_scan"),
    )
    image_column: str | None = _define_option(
        None, "The manifest's column of image paths or ids. Several, comma-separated, are an image's channels."
    )
    mask_column: str | None = _define_option(
        None,
        "The manifest's column of mask paths or run-length encoded masks. Of several, comma-separated, each "
        "is one class.",
    )
    patient_column: str | None = _define_option(
        None, "The manifest's column of patient ids. none states that every image is a patient of its own."
    )
    split_column: str | None = _define_option(
        None, "The manifest's column of train, val and test. none ignores the data's split and makes a new one."
    )
    image_root: str | None = _define_option(
        None, "The directory in which a manifest's file names or ids are looked up, recursively."
    )
    image_pattern: tuple[str, ...] = _define_option(
        (), "A glob that selects the image files of a directory. Of several, each selects one channel."
    )
    mask_pattern: tuple[str, ...] = _define_option(
        (), "A glob that selects the mask files. Given as liver=GLOB,spleen=GLOB, each is one class."
    )
    patient_pattern: str | None = _define_option(
        None, "A regular expression whose first group, in an image's relative path, is the patient."
    )
    label_pattern: str | None = _define_option(
        None, "A regular expression whose first group, in an image's relative path, is the class."
    )
    run_length_format: str = _define_option(
        "auto",
        "How a manifest's run-length masks are encoded: auto, columns or rows (pairs of a 1-based start and a "
        "length, in that pixel order), or offsets (by columns, each start relative to the previous run's end).",
        ("auto", "columns", "rows", "offsets"),
    )
    background: str | None = _define_option(None, "The mask value of the background: a number or #rrggbb.")
    ignore_value: str | None = _define_option(
        None, "The mask value of unannotated pixels, which the loss and all metrics exclude."
    )
    classes: tuple[str, ...] = _define_option(
        (), "Selects and orders the classes; the last of two is positive. NAME=OLD|OLD renames or merges."
    )
    skip_invalid: bool = _define_option(
        False, "Continue without unreadable files, and list them in the workdir and the report."
    )
    spacing: tuple[float, ...] = _define_option(
        (), "The training spacing in millimetres, as X,Y or X,Y,Z. By default, the data's median."
    )

    def __post_init__(self) -> None:
        for name in ("labels", "image_pattern", "mask_pattern", "classes", "spacing"):
            object.__setattr__(self, name, _parse_list(getattr(self, name)))
        object.__setattr__(self, "spacing", _parse_spacing(self.spacing))
        for name in ("background", "ignore_value"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _parse_mask_value(name, value))
        if self.image_root is not None:
            object.__setattr__(self, "image_root", str(self.image_root))
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            if choices and value not in choices:
                raise UserError(f"--{option.name}={value} is unknown. Use one of: {', '.join(choices)}.")
            if value == "":
                raise UserError(f"--{option.name} is empty. Give it a value, or omit it.")
        if self.image_size is not None and not 4 <= self.image_size <= MAX_IMAGE_SIZE:
            raise UserError(f"--image_size={self.image_size} is out of range. Use 4 to {MAX_IMAGE_SIZE}.")
        if self.split_seed < 0:
            raise UserError(f"--split_seed={self.split_seed} is negative. Use 0 or more.")
        if self.background is not None and self.background == self.ignore_value:
            raise UserError(f"--background and --ignore_value must differ, but both are {self.background}.")
        if self.patient_column and self.patient_pattern:
            raise UserError("--patient_column and --patient_pattern both identify the patients. Pass one of them.")
        for name in ("patient_pattern", "label_pattern"):
            _check_regex(name, getattr(self, name))
        self.parse_classes()
        self.parse_mask_patterns()

    def parse_classes(self) -> dict[str, tuple[str, ...]]:
        """Parses `classes`.

        Returns:
            For each selected class, in order, the names in the data that map to it. Empty without the option.
        """
        mapping: dict[str, tuple[str, ...]] = {}
        for item in self.classes:
            name, separator, old_names = (part.strip() for part in item.partition("="))
            sources = tuple(part.strip() for part in old_names.split("|")) if separator else (name,)
            if not name or not all(sources) or name in mapping:
                raise UserError(f"--classes: {item!r} is empty or repeated. Write NAME or NAME=OLD|OLD, each once.")
            mapping[name] = sources
        keys = [source.casefold() for sources in mapping.values() for source in sources]
        if len(set(keys)) < len(keys):
            raise UserError(f"--classes={','.join(self.classes)} maps one name to two classes. Use each name once.")
        return mapping

    def parse_mask_patterns(self) -> list[tuple[str, str]]:
        """Parses `mask_pattern` into (class name, glob) pairs. The name is "" for a bare glob."""
        pairs = [item.partition("=")[::2] if "=" in item else ("", item) for item in self.mask_pattern]
        if not all(glob for _, glob in pairs) or len({bool(name) for name, _ in pairs}) > 1:
            raise UserError(
                f"--mask_pattern={','.join(self.mask_pattern)} is malformed. Write GLOB, or NAME=GLOB for every class."
            )
        return pairs

    def get_changed_names(self) -> set[str]:
        """Returns the names of the options that differ from their defaults."""
        return {option.name for option in fields(self) if getattr(self, option.name) != option.default}


def _parse_list(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.split(",") if value else ()
    return tuple(str(item).strip() for item in (value if isinstance(value, Iterable) else [value]))


def _parse_spacing(items: tuple[Any, ...]) -> tuple[float, ...]:
    message = f"--spacing={','.join(items)} is invalid. Give 2 or 3 positive numbers, in millimetres."
    try:
        spacing = tuple(map(float, items))
    except ValueError:
        raise UserError(message) from None
    if len(spacing) not in (0, 2, 3) or not all(0 < value < math.inf for value in spacing):
        raise UserError(message)
    return spacing


def _parse_mask_value(name: str, value: Any) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"-?\d+(\.\d+)?|#[0-9a-f]{6}", text):
        raise UserError(f"--{name}={value} is invalid. Give a number or a colour as #rrggbb.")
    return text.removesuffix(".0")


def _check_regex(name: str, pattern: str | None) -> None:
    try:
        if pattern is not None and not re.compile(pattern).groups:
            raise UserError(f"--{name}={pattern} has no group. Put parentheses around the part to extract.")
    except re.PatternError as error:
        raise UserError(f"--{name}={pattern} is not a regular expression: {error}.") from error


DEFAULTS = DataOptions()
