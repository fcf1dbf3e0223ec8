"""Images that are already arrays: the arguments of `from_arrays`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.data.sources.labels import check_class_count, encode_labels, map_uncertain_labels, normalize_label
from medsearch_jax.data.sources.names import parse_split
from medsearch_jax.data.sources.table import get_column_key
from medsearch_jax.errors import UserError


def wrap_array(array: Any) -> Sample:
    """Wraps [H, W], [H, W, C] or [S, H, W, C] in a `Sample`."""
    pixels = np.asarray(array)
    if pixels.ndim not in (2, 3, 4):
        raise UserError(f"its shape is {pixels.shape}; give [H, W], [H, W, C] or a volume [S, H, W, C]")
    pixels = pixels if pixels.ndim == 4 else np.atleast_3d(pixels)[None]
    opaque = pixels.shape[-1] == 4 and pixels.dtype == np.uint8 and bool((pixels[..., 3] == 255).all())
    return Sample(pixels, alpha=opaque)


def as_sample(array: Any) -> Sample:
    """An array to predict, [H, W], [H, W, C] or [S, H, W, C], read as `from_arrays` reads its images."""
    try:
        return SampleRef("", partial(wrap_array, array)).read()
    except UserError as error:
        raise UserError(f"The array cannot be used: {error}.") from error


def list_arrays(
    images: Sequence[Any],
    masks: Sequence[Any] | None,
    labels: Any,
    split: Sequence[str] | None,
    patients: Sequence[Any] | None,
    classes: Sequence[str] | None,
    options: DataOptions,
) -> SampleIndex:
    """Checks the arguments of `from_arrays`, and lists them."""
    if (masks is None) == (labels is None):
        raise UserError("from_arrays needs either masks or labels. Pass exactly one of them.")
    for name, values in (("masks", masks), ("labels", labels), ("split", split), ("patients", patients)):
        if values is not None and len(values) != len(images):
            raise UserError(f"from_arrays got {len(images)} images and {len(values)} {name}. Give one each.")
    splits = [""] * len(images) if split is None else [parse_split(str(word)) for word in split]
    if split is not None and "" in splits:
        raise UserError(f"from_arrays: split {list(split)[splits.index('')]!r} is not train, val or test.")
    patient_ids = [""] * len(images) if patients is None else [_normalize_patient(patient) for patient in patients]
    mask_readers = (
        [()] * len(images)
        if masks is None
        else [partial(_wrap_mask, *pair) for pair in zip(masks, images, strict=True)]
    )
    entries = [
        SampleRef(str(i), partial(wrap_array, image), mask_readers[i], patient_ids[i], splits[i])
        for i, image in enumerate(images)
    ]
    names = () if classes is None else tuple(map(str, classes))
    if labels is None:
        index = SampleIndex(entries, classes=names)
    else:
        index = attach_labels(entries, np.asarray(labels), names, "from_arrays", options)
    return replace(index, patient_source="the patients argument" if any(patient_ids) else None)


def _wrap_mask(mask: Any, image: Any) -> Sample:
    """Reads a volume's three-axis mask as [S, H, W], where `wrap_array` would read [H, W, C]."""
    return wrap_array(np.expand_dims(mask, -1) if (np.ndim(mask), np.ndim(image)) == (3, 4) else mask)


def _normalize_patient(value: Any) -> str:
    return "" if value is None or value != value else normalize_label(value)


def attach_labels(
    entries: list[SampleRef], labels: np.ndarray, names: tuple[str, ...], source: str, options: DataOptions
) -> SampleIndex:
    """Reads [N] or [N, 1] as classes, and [N, K] as findings. Integers index into `names`, if any."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        return _attach_multilabel_targets(entries, labels, names, source, options)
    if labels.size != len(entries) or (labels.dtype.kind == "f" and (labels != np.rint(labels)).any()):
        raise UserError(f"{source}: labels must be one class an image, or a 0/1 matrix [images, findings].")
    words = [normalize_label(label) for label in labels.reshape(-1).tolist()]
    if names and labels.dtype.kind in "biuf" and not set(words) <= set(names):
        if labels.min() < 0 or labels.max() >= len(names):
            raise UserError(f"{source}: labels must lie in 0..{len(names) - 1}, one for each class name.")
        words = [names[int(label)] for label in labels.reshape(-1)]
    matrix, classes = encode_labels([(word,) for word in words], source, names)
    return SampleIndex(entries, matrix, classes)


def _attach_multilabel_targets(
    entries: list[SampleRef], labels: np.ndarray, names: tuple[str, ...], source: str, options: DataOptions
) -> SampleIndex:
    check_class_count(labels.shape[1], source)
    names = names or tuple(map(str, range(labels.shape[1])))
    if len(names) != labels.shape[1] or not np.isin(labels, (-1, 0, 1)).all():
        raise UserError(f"{source}: a label matrix needs a column for each class, holding 0, 1 or -1.")
    if not options.labels and (labels >= 0).all() and (labels.sum(1) == 1).all():
        return SampleIndex(entries, labels.astype(np.int8), names, notes=("The labels are one-hot classes.",))
    keys = [get_column_key(name) for name in names]
    if unknown := [name for name in options.labels if get_column_key(name) not in keys]:
        raise UserError(f"--labels: {source} has no finding {unknown[0]!r}. It has: {', '.join(names)}.")
    columns = [keys.index(get_column_key(name)) for name in options.labels or names]
    findings, notes = map_uncertain_labels(labels[:, columns].astype(np.int8), options.uncertain)
    classes = tuple(names[column] for column in columns)
    return SampleIndex(entries, findings, classes, True, (f"Findings taken: {', '.join(classes)}.", *notes))
