"""From the words and numbers that label images to a matrix of classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources.index import SampleIndex, raise_validation_errors
from medsearch_jax.data.sources.names import get_natural_key, join_examples
from medsearch_jax.errors import UserError

MAX_CLASSES = 1000
_NEGATIVE = re.compile(r"(normal|negative|neg|healthy|benign|control|false|absent|none|uninfected|no|not|non)")


def normalize_label(label: object) -> str:
    """Returns one spelling for a label: 1, 1.0 and "1,00" are the same."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    integer = re.fullmatch(r"([+-]?\d+)[.,]0+", text)
    return str(int(integer.group(1))) if integer else text


def _get_class_key(name: str) -> str:
    """Case, invisible characters and a final period do not tell classes apart."""
    return "".join(filter(str.isprintable, name)).casefold().removesuffix(".")


def is_negative_class(name: str, other: str) -> bool:
    """Whether `name` is a word for the absence of disease, or negates the class `other`."""
    name, other = (re.sub(r"[\W_]+", " ", text.casefold()) for text in (name, other))
    negated = re.fullmatch(r"(no|not|non|un) ?" + re.escape(other), name)
    return bool(negated or _NEGATIVE.fullmatch(name.split(" ")[0]))


def order_classes(names: Sequence[str]) -> list[str]:
    """Sorts in natural order. Of two classes, one that is clearly the negative comes first."""
    ordered = sorted(names, key=get_natural_key)
    if len(ordered) == 2 and is_negative_class(ordered[1], ordered[0]) and not is_negative_class(*ordered):
        ordered.reverse()
    return ordered


def check_class_count(count: int, source: str) -> None:
    """Raises if `count` exceeds `MAX_CLASSES`."""
    if count > MAX_CLASSES:
        raise UserError(
            f"{source} has {count:,} classes, past the limit of {MAX_CLASSES:,}. Labels must name classes, "
            "not ids or measurements."
        )


def extract_labels(names: Sequence[str], pattern: str, source: str) -> list[str]:
    """Returns the first group of `--label_pattern` in each of `names`."""
    regex = re.compile(pattern)
    labels = [(match[1] or "") if (match := regex.search(name)) else "" for name in names]
    unmatched = [name for name, label in zip(names, labels, strict=True) if not label]
    raise_validation_errors(source, [f"{name}: --label_pattern={pattern} does not match it" for name in unmatched])
    return labels


def encode_labels(
    labels: Sequence[Sequence[str]], source: str, classes: Sequence[str] = ()
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Encodes each image's class names, ignoring case.

    Returns:
        [images, classes] int8 of 0 and 1, and the class names: `classes` if given, else in `order_classes`.
    """
    spellings: dict[str, str] = {}
    keys = {name: _get_class_key(name) for name in sorted({name for names in labels for name in names})}
    for name, key in keys.items():
        spellings.setdefault(key, name)
    ordered = list(classes) or order_classes(list(spellings.values()))
    check_class_count(len(ordered), source)
    columns = {_get_class_key(name): index for index, name in enumerate(ordered)}
    if unknown := [name for key, name in spellings.items() if key not in columns]:
        raise UserError(f"{source}: label {unknown[0]!r} is not among the classes {ordered}. Add it to them.")
    matrix = np.zeros((len(labels), len(ordered)), np.int8)
    for row, names in enumerate(labels):
        for name in names:
            matrix[row, columns[keys[name]]] = 1
    return matrix, tuple(ordered)


def map_uncertain_labels(targets: np.ndarray, uncertain: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Replaces -1 in multi-label `targets` as `--uncertain` says. Returns them and the note for it."""
    count = int((targets == -1).sum())
    value = {"negative": 0, "positive": 1, "ignore": -1}[uncertain]
    outcome = "are ignored" if uncertain == "ignore" else f"count as {uncertain}"
    notes = (f"{count:,} uncertain labels {outcome} (--uncertain).",) if count else ()
    return np.where(targets == -1, value, targets).astype(np.int8), notes


def select_classes(index: SampleIndex, mapping: Mapping[str, Sequence[str]], source: str) -> SampleIndex:
    """Applies `--classes` to labels. An image of an exclusive class that is not selected is left out."""
    assert index.labels is not None
    columns = {_get_class_key(name): column for column, name in enumerate(index.classes)}
    merged = []
    for old_names in mapping.values():
        if unknown := [name for name in old_names if _get_class_key(name) not in columns]:
            raise UserError(
                f"--classes: {source} has no class {unknown[0]!r}, only {join_examples(index.classes, 30)}."
            )
        parts = index.labels[:, [columns[_get_class_key(name)] for name in old_names]]
        merged.append(np.where((parts == 1).any(1), 1, parts.min(1)))  # Uncertain, unless one part is positive.
    labels = np.stack(merged, axis=1).astype(np.int8)
    index = replace(index, labels=labels, classes=tuple(mapping))
    if index.multilabel:
        return index
    rows = np.flatnonzero(labels.any(1)).tolist()
    return index.select_rows(rows).add_ignored_files({"not selected by --classes": len(labels) - len(rows)})


def align_labels(index: SampleIndex, reference_schema: DataSchema, source: str) -> SampleIndex:
    """Puts the labels of `index` in the order of a model's classes."""
    assert index.labels is not None
    columns = {_get_class_key(name): column for column, name in enumerate(index.classes)}
    model_keys = [_get_class_key(name) for name in reference_schema.classes]
    has_unknown = not (reference_schema.multilabel and index.multilabel) and not columns.keys() <= set(model_keys)
    if has_unknown or (index.multilabel and not reference_schema.multilabel) or columns.keys().isdisjoint(model_keys):
        raise UserError(
            f"{source} has the labels {', '.join(index.classes)}, but the model knows "
            f"{', '.join(reference_schema.classes)}. Give it data with those labels, or map them with "
            "--classes=NAME=OLD|OLD."
        )
    labels = np.zeros((len(index.labels), len(model_keys)), np.int8)
    for column, key in enumerate(model_keys):
        if key in columns:
            labels[:, column] = index.labels[:, columns[key]]
    return replace(index, labels=labels, classes=reference_schema.classes, multilabel=reference_schema.multilabel)
