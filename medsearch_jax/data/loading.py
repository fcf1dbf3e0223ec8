"""From a source to a `Dataset`: list, decode, group, split, fit."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from medsearch_jax.data.cache import decode_cached
from medsearch_jax.data.dataset import Dataset, get_strata
from medsearch_jax.data.decoding import decode
from medsearch_jax.data.options import DEFAULTS, DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources.arrays import list_arrays
from medsearch_jax.data.sources.dispatch import apply_array_options, list_source
from medsearch_jax.data.sources.index import SampleIndex
from medsearch_jax.data.sources.labels import align_labels
from medsearch_jax.data.sources.names import join_examples
from medsearch_jax.data.splits.groups import SampleGroups, find_dicom_patients, find_sample_groups
from medsearch_jax.data.splits.partition import make_split
from medsearch_jax.data.store import Decoded
from medsearch_jax.data.summary import describe_ignored_files
from medsearch_jax.errors import UserError


def load(
    source: str | os.PathLike[str],
    options: DataOptions = DEFAULTS,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    reference_schema: DataSchema | None = None,
    allow_mismatch: bool = False,
) -> Dataset:
    """Loads a manifest, a directory, a MedMNIST .npz file, "tfds:NAME" or "demo".

    Args:
        cache_dir: where decoded pixels are kept and mapped from. Without it they stay in memory, and
            nothing is written.
        reference_schema: a model's schema, to score that model. Nothing is fitted and no row is dropped: rows that
            the data marks as test are "test", and all others "train".
        allow_mismatch: with `reference_schema`, whether to accept images that are unlike the model's training data.
    """
    source = os.fspath(source)
    sample_index = list_source(source, options, reference_schema)
    if reference_schema:
        task = "segmentation" if sample_index.labels is None else "classification"
        if task != reference_schema.task:
            raise UserError(f"{source} is {task} data, and the model does {reference_schema.task}. Give it such data.")
        sample_index = (
            sample_index if sample_index.labels is None else align_labels(sample_index, reference_schema, source)
        )
    else:
        _check_learnable(sample_index, source)
    if cache_dir is None:
        decoded = decode(sample_index, options, reference_schema, source, None, allow_mismatch=allow_mismatch)
    else:
        decoded = decode_cached(
            sample_index, options, reference_schema, source, Path(cache_dir).expanduser(), allow_mismatch=allow_mismatch
        )
    return _assemble(sample_index, decoded, options, reference_schema, source)


def from_arrays(
    images: Any,
    *,
    masks: Any = None,
    labels: Any = None,
    split: Any = None,
    patients: Any = None,
    classes: Sequence[str] | None = None,
    options: DataOptions = DEFAULTS,
) -> Dataset:
    """Makes a dataset from arrays, by the same rules as from files.

    Args:
        images: an array or a list, of [H, W], [H, W, C] or volumes [S, H, W, C].
        masks: for segmentation, a mask of each image's size.
        labels: for classification, a class for each image, or a 0/1 matrix [images, findings].
        split: "train", "val" or "test" for each image. By default 70/10/20.
        patients: an id for each image.
        classes: the names of the values 0, 1, ..., or of the matrix's columns.
    """
    sample_index = list_arrays(images, masks, labels, split, patients, classes, options)
    sample_index = apply_array_options(sample_index, options, "from_arrays")
    _check_learnable(sample_index, "from_arrays")
    return _assemble(sample_index, decode(sample_index, options, None, "from_arrays", None), options, None, "arrays")


def _check_learnable(sample_index: SampleIndex, source: str) -> None:
    if not sample_index.entries:
        raise UserError(f"{source} holds no images. Give at least three.")
    if sample_index.labels is not None and not sample_index.multilabel and sample_index.labels.any(0).sum() < 2:
        class_name = sample_index.classes[sample_index.labels[0].argmax()]
        raise UserError(f"{source}: every image is of the class {class_name!r}. Add images of another class.")


def _drop_skipped(sample_index: SampleIndex, decoded: Decoded) -> SampleIndex:
    """Removes the entries that decoding skipped, and records them."""
    reasons = dict(decoded.skipped)
    skipped = (
        *sample_index.skipped_files,
        *((sample_index.entries[row].name, reason) for row, reason in reasons.items()),
    )
    if reasons:
        sample_index = sample_index.select_rows([row for row in range(len(sample_index.entries)) if row not in reasons])
    if skipped:
        examples = join_examples(name for name, _ in skipped)
        sample_index = sample_index.add_notes(f"Skipped {len(skipped):,} invalid samples (--skip_invalid): {examples}.")
    return replace(sample_index, skipped_files=skipped)


def _group_samples(
    sample_index: SampleIndex, decoded: Decoded, options: DataOptions
) -> tuple[SampleGroups, SampleIndex]:
    """Groups the rows. Returns `sample_index` too, with DICOM's tags added to its source of patient identity."""
    index, patients = decoded.index, [entry.patient for entry in sample_index.entries]
    dicom_patients, dicom_source = find_dicom_patients(index["patients"], index["studies"], not any(patients))
    if options.patient_column == "none":
        dicom_patients, dicom_source = np.zeros_like(dicom_patients), None
    unknown_count = sum(not (patient or tag) for patient, tag in zip(patients, dicom_patients.tolist(), strict=True))
    if 0 < unknown_count < len(patients):
        sample_index = sample_index.add_notes(
            f"{unknown_count:,} images name no patient, and each counts as a patient of its own."
        )
    patient_source = " and ".join(filter(None, (sample_index.patient_source, dicom_source))) or None
    return find_sample_groups(index, patients, dicom_patients), replace(sample_index, patient_source=patient_source)


def _assemble(
    sample_index: SampleIndex, decoded: Decoded, options: DataOptions, reference_schema: DataSchema | None, source: str
) -> Dataset:
    sample_groups, sample_index = _group_samples(_drop_skipped(sample_index, decoded), decoded, options)
    index, entries, schema = decoded.index, sample_index.entries, decoded.schema
    scans, areas = index["scans"], index["shapes"].prod(1)
    labels = None if sample_index.labels is None else sample_index.labels[scans]
    strata = get_strata(labels, decoded)
    source_split = np.array([entry.split for entry in entries], "<U6")[scans]
    notes = [*sample_index.notes, *decoded.notes]
    if sample_index.ignored_files:
        notes.append(describe_ignored_files(sample_index.ignored_files))
    if labels is not None:
        schema = replace(
            schema,
            classes=sample_index.classes,
            multilabel=sample_index.multilabel,
            label_column=sample_index.label_column,
        )
    if reference_schema:
        split, groups = np.where(source_split == "test", "test", "train").astype("<U6"), sample_groups.groups
    else:
        _check_learnable(sample_index, source)
        has_patients = sample_index.patient_source is not None
        split, groups, split_notes = make_split(
            source_split, sample_groups, strata, options.split_seed, source, has_patients
        )
        notes += split_notes
        names = schema.classes[labels is None :]
        if unseen := [names[k] for k in np.flatnonzero(~strata[split == "train"].any(0))]:
            notes.append(f"No training image has {', '.join(unseen)}, so the model cannot learn that.")
    dataset = Dataset(
        schema=reference_schema or schema,
        pixels=decoded.blobs["pixels"].view(decoded.dtype).reshape(-1, schema.channels),
        offsets=np.cumsum(areas) - areas,
        shapes=index["shapes"],
        masks=decoded.blobs.get("masks"),
        labels=labels,
        names=[
            entry.name if count == 1 else f"{entry.name}#{k}"
            for entry, count in zip(entries, np.bincount(scans).tolist(), strict=True)
            for k in range(count)
        ],
        scans=scans,
        groups=groups,
        split=split,
        spacing=index["spacing"],
        hashes=index["hashes"],
        notes=tuple(notes),
        source=source,
        options=options,
        decoded=decoded,
        sample_groups=sample_groups,
        patient_source=sample_index.patient_source,
        ignored_files=dict(sample_index.ignored_files),
        skipped_files=sample_index.skipped_files,
    )
    return dataset if reference_schema else dataset.fit_normalization()
