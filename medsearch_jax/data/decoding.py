"""Decodes a sample index into flat arrays, and derives the preprocessing and the mask classes on the way."""

import math
import shutil
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from medsearch_jax.data.masks.classes import infer_classes
from medsearch_jax.data.masks.codes import parse_code
from medsearch_jax.data.masks.lookup import adapt_schema, build_class_table, select_classes
from medsearch_jax.data.masks.raw import apply_lookup_table, count_values
from medsearch_jax.data.masks.reading import SpecialValues
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.preprocessing.grid import fit_grid, get_sample_grid, plan_grid
from medsearch_jax.data.preprocessing.intensity import choose_intensity
from medsearch_jax.data.preprocessing.pipeline import find_nearest_indices
from medsearch_jax.data.preprocessing.pixels import resize_mask
from medsearch_jax.data.preprocessing.statistics import build_input_profile, measure_intensities
from medsearch_jax.data.sample_records import (
    CHUNK_BYTES,
    DecodedSample,
    SampleRecord,
    compute_content_hash,
    decode_sample,
    map_in_parallel,
)
from medsearch_jax.data.sources.index import SampleIndex, SampleRef, raise_validation_errors
from medsearch_jax.data.splits.duplicates import SIDE, compute_perceptual_hashes, find_near_pairs
from medsearch_jax.data.store import BlobWriter, Decoded
from medsearch_jax.errors import UserError

_MAX_PLANNING_SAMPLES = 24
_MAX_PLANNING_BYTES = 2**26
_BINARY_READINGS = {"instances": "foreground", "binary": "nearest"}  # By the value of --mask_values.


def decode(
    sample_index: SampleIndex,
    options: DataOptions,
    reference: DataSchema | None,
    source: str,
    directory: Path | None,
    *,
    allow_mismatch: bool = False,
) -> Decoded:
    """Decodes every sample. All invalid files are reported together.

    Args:
        reference: a model's schema to apply. Without it, one is derived from the data.
        source: the data's name, for messages.
        directory: where the arrays are written. Without it they stay in memory.
        allow_mismatch: whether to accept samples that are unlike the data of `reference`.
    """
    if reference:
        _check_options_agree(options, reference)
    special = _get_special_values(sample_index, options, reference)
    schema, sample_bytes = _plan_coding(sample_index, options, reference, source, directory)
    while True:
        decode_entry = partial(
            decode_sample,
            preprocessing=schema,
            special=special,
            is_fitted=reference is not None,
            allow_mismatch=allow_mismatch,
        )
        pixels, hashes, records, skipped = _decode_entries(
            sample_index.entries, decode_entry, sample_bytes, options.skip_invalid, source, directory
        )
        if reference:
            break
        planned, statistics = schema, [record.stats for record in records]
        schema = choose_intensity(schema, statistics, options.intensity, sample_index.channel_names, source)
        is_same_scaling = (planned.intensity == "per_scan") == (schema.intensity == "per_scan")
        if is_same_scaling and planned.hounsfield_channels == schema.hounsfield_channels:
            break  # Otherwise the planning samples were unrepresentative, which is rare.
    notes: list[str] = []
    if reference is None:
        schema, notes = _complete_preprocessing(schema, records, source)
    pixels, dtype, records = _convert_pixels(pixels, records, schema, source, directory)
    blobs, index = {"pixels": pixels}, _build_index(records)
    index.update(perceptual_hashes=hashes, near_pairs=find_near_pairs(hashes))
    if sample_index.labels is None:
        # Where each class has its own file, the background has been applied to those files.
        background = None if any(entry.mask_labels for entry in sample_index.entries) else special.background
        if reference is None:
            masks = [record.mask for record in records if record.mask]
            schema, mask_notes = infer_classes(masks, schema, options.mask_values, background, source)
            schema, notes = replace(schema, ignore_value=special.ignore_value), notes + mask_notes
            label_schema = schema = select_classes(schema, options.parse_classes()) if options.classes else schema
        else:
            label_schema = adapt_schema(schema, sample_index.classes, sample_index.mask_values, background, source)
            if (
                len(label_schema.classes) == 2
                and not label_schema.merged_values
                and options.mask_values in _BINARY_READINGS
            ):
                label_schema = replace(label_schema, mask_reading=_BINARY_READINGS[options.mask_values])
        _write_masks(records, label_schema, blobs, index, source, directory)
    return Decoded(schema, dtype.name, tuple(notes), blobs, index, skipped)


def _check_options_agree(options: DataOptions, reference: DataSchema) -> None:
    """A model fixes its preprocessing and classes. The options that it was trained with may be repeated."""
    model_spacing = tuple(reference.describe_spacing() or ())
    model_side = reference.longer_side or max(reference.shape or (0,))
    is_segmentation = reference.task == "segmentation"
    agreements = {
        "spacing": options.spacing == model_spacing[: len(options.spacing)],
        "image_size": options.image_size in (None, model_side),
        "intensity": options.intensity == "auto"
        or (options.intensity == "per_scan") == (reference.intensity == "per_scan"),
        "classes": not is_segmentation or set(options.parse_classes()) <= set(reference.classes),
    }
    for name, is_agreed in agreements.items():
        if not is_agreed:
            raise UserError(f"--{name} differs from the value that the model was trained with. Leave --{name} out.")


def _get_special_values(sample_index: SampleIndex, options: DataOptions, reference: DataSchema | None) -> SpecialValues:
    """The options take precedence over the source's declaration, and that over the model's."""
    ignore_values = (
        parse_code(options.ignore_value, "ignore_value"),
        sample_index.ignore_value,
        reference.ignore_value if reference else None,
    )
    ignore_value = next((value for value in ignore_values if value is not None), None)
    return SpecialValues(parse_code(options.background, "background"), ignore_value)


def _plan_coding(
    sample_index: SampleIndex, options: DataOptions, reference: DataSchema | None, source: str, directory: Path | None
) -> tuple[DataSchema, int]:
    """From a few samples: the size and scaling to decode to, and the bytes of a large sample."""
    entries, statistics, grids, byte_counts = sample_index.entries, [], [], []
    for entry_index in np.random.default_rng(0).permutation(len(entries))[:_MAX_PLANNING_SAMPLES].tolist():
        try:
            sample = entries[entry_index].read()
        except UserError:
            continue  # The full pass reports it with all the others.
        statistics.append(measure_intensities(entries[entry_index].name, sample))
        grids.append(get_sample_grid(sample))
        byte_counts.append(sample.pixels.nbytes)
        if sum(byte_counts) > _MAX_PLANNING_BYTES:
            break
    schema = DataSchema("classification")
    if sample_index.labels is None:
        schema = DataSchema("segmentation", sample_index.classes, mask_values=sample_index.mask_values)
    if not grids:
        return reference or schema, CHUNK_BYTES
    if reference is None:
        schema = plan_grid(schema, grids, options)
    schema = reference or choose_intensity(schema, statistics, options.intensity, sample_index.channel_names, source)
    scales = [
        math.prod(schema.compute_input_size(*grid.shape[1:], grid.spacing)) / math.prod(grid.shape[1:])
        for grid in grids
    ]
    _check_free_space(float(np.median(np.multiply(byte_counts, scales))) * len(entries), source, directory)
    return schema, max(byte_counts)


def _check_free_space(required_bytes: float, source: str, directory: Path | None) -> None:
    free_bytes = shutil.disk_usage(directory).free if directory else psutil.virtual_memory().available
    if required_bytes > free_bytes:
        storage = f"the disk of {directory.parent}" if directory else "memory"
        raise UserError(
            f"{source} decodes to about {required_bytes / 1e9:.1f} GB, and {storage} has {free_bytes / 1e9:.1f} GB "
            "free. Pass a --cache_dir with more free space, or a smaller --image_size."
        )


def _decode_entries(
    entries: Sequence[SampleRef],
    decode_entry: Callable[[SampleRef], DecodedSample | str],
    sample_bytes: int,
    skip_invalid: bool,
    source: str,
    directory: Path | None,
) -> tuple[np.ndarray, np.ndarray, list[SampleRecord], tuple[tuple[int, str], ...]]:
    """The pixel bytes, each row's perceptual hash, the records, and (index, reason) of the skipped entries."""
    pixels, thumbnails = BlobWriter(directory, "pixels"), BlobWriter(None, "thumbnails")
    records, failures = [], []
    for entry_index, result in enumerate(map_in_parallel(decode_entry, entries, sample_bytes)):
        if isinstance(result, str):
            failures.append((entry_index, result))
        elif skip_invalid or not failures:
            pixels.append(result.pixels)
            thumbnails.append(result.thumbnails)
            records.append(result.record)
    if not (skip_invalid and records):
        raise_validation_errors(source, [f"{entries[index].name}: {reason}" for index, reason in failures])
    hashes = compute_perceptual_hashes(thumbnails.finish().reshape(-1, SIDE, SIDE))
    return pixels.finish(), hashes, records, tuple(failures)


def _complete_preprocessing(
    schema: DataSchema, records: list[SampleRecord], source: str
) -> tuple[DataSchema, list[str]]:
    """Adds what depends on all samples: the channel count, the grid and the input profile."""
    name_by_channel_count = {record.shape[-1]: record.stats.name for record in records}
    if len(name_by_channel_count) > 1 and name_by_channel_count.keys() != {1, 3}:
        examples = ", ".join(f"{name} has {count}" for count, name in name_by_channel_count.items())
        raise UserError(f"{source}: the images differ in their channels ({examples}). Give all the same ones.")
    grids, statistics = [record.grid for record in records], [record.stats for record in records]
    schema, notes = fit_grid(schema, grids, [stats.name for stats in statistics], source)
    longer_sides = [max(schema.compute_input_size(*grid.shape[1:], grid.spacing)) for grid in set(grids)]
    profile = build_input_profile(statistics, longer_sides)
    return replace(schema, channels=max(name_by_channel_count), input_profile=profile), notes


def _convert_pixels(
    blob: np.ndarray, records: list[SampleRecord], schema: DataSchema, source: str, directory: Path | None
) -> tuple[np.ndarray, np.dtype, list[SampleRecord]]:
    """Brings samples to the type, channel count and median spacing that are known only after all are decoded."""
    size_by_grid = {
        grid: schema.compute_input_size(*grid.shape[1:], grid.spacing) for grid in {r.grid for r in records}
    }
    resampled_dtypes = {r.dtype for r in records if size_by_grid[r.grid] != r.shape[1:3]}
    dtypes = {record.dtype for record in records} | {d if d == np.uint8 else np.float32 for d in resampled_dtypes}
    dtype = np.result_type(*dtypes)
    dtype = dtype if dtype.itemsize <= 2 else np.dtype(np.float32)
    if not resampled_dtypes and all(r.dtype == dtype and r.shape[-1] == schema.channels for r in records):
        return blob, dtype, records
    pixel_count = sum(record.shape[0] * math.prod(size_by_grid[record.grid]) for record in records)
    _check_free_space(pixel_count * schema.channels * dtype.itemsize, source, directory)
    writer, start, converted_records = BlobWriter(directory, "converted"), 0, []
    for record in records:
        stop = start + math.prod(record.shape) * record.dtype.itemsize
        pixels, start = blob[start:stop].view(record.dtype).reshape(record.shape), stop
        if size_by_grid[record.grid] != record.shape[1:3]:
            try:
                pixels = schema.resample_in_plane(pixels, record.grid.spacing)
            except UserError as error:
                raise UserError(f"{source}: {record.stats.name}: {error}, or pass a larger --spacing.") from error
        pixels = np.repeat(pixels.astype(dtype, copy=False), schema.channels // record.shape[-1], axis=-1)
        writer.append(pixels.tobytes())
        converted_records.append(record._replace(shape=pixels.shape, dtype=dtype))
    converted = writer.finish()
    if directory:
        (directory / "converted.bin").replace(directory / "pixels.bin")
    return converted, dtype, converted_records


def _build_index(records: list[SampleRecord]) -> dict[str, Any]:
    scans = np.repeat(np.arange(len(records)), [record.shape[0] for record in records])
    return {
        "scans": scans,
        "shapes": np.array([record.shape[1:3] for record in records], np.int64)[scans],
        "native_shapes": np.array([record.grid.shape[1:] for record in records], np.int64)[scans],
        "spacing": np.array([record.grid.spacing for record in records], np.float64)[scans],
        "hashes": np.array([value for record in records for value in record.hashes], np.uint64),
        "blank": np.array([value for record in records for value in record.is_blank]),
        "patients": np.array([record.patient for record in records], np.uint64),
        "studies": np.array([record.study for record in records], np.uint64),
        "range": np.array([min(r.stats.minimum for r in records), max(r.stats.maximum for r in records)]),
    }


def _write_masks(
    records: list[SampleRecord],
    label_schema: DataSchema,
    blobs: dict[str, np.ndarray],
    index: dict[str, Any],
    source: str,
    directory: Path | None,
) -> None:
    """Adds the masks, as class indices on the training grid and on their own, to `blobs` and `index`."""
    masks, native_masks = BlobWriter(directory, "masks"), BlobWriter(directory, "native")
    class_pixels: list[np.ndarray] = []
    native_slices: list[tuple[int, int, int]] = []
    hashes: list[int] = []
    source_slices, failures = [], []
    for record in records:
        assert record.mask is not None
        try:
            table = build_class_table(record.mask, label_schema)
        except UserError as error:
            failures.append(f"{record.stats.name}: {error}")
            continue
        volume, first_row = apply_lookup_table(table, record.mask.decompress_indices()), len(hashes)
        for slice_index in record.source_slices:
            masks.append(resize_mask(volume[slice_index], (record.shape[1], record.shape[2])).tobytes())
            class_pixels.append(count_values(volume[slice_index], len(label_schema.classes)).astype(np.int32))
            hashes.append(compute_content_hash(volume[slice_index]))
            source_slices.append(len(native_slices) + slice_index)
        rows: Sequence[int] = range(len(volume))
        if is_sliced := list(record.source_slices) != list(rows):
            rows = find_nearest_indices(np.array(record.source_slices), np.array(rows)).tolist()
        for slice_index, row in enumerate(rows):
            if is_sliced or record.grid.shape != record.shape[:3]:
                native_masks.append(zlib.compress(volume[slice_index].tobytes(), 1))
            native_slices.append((first_row + row, slice_index, native_masks.size))
    raise_validation_errors(source, failures)
    blobs.update(masks=masks.finish(), native=native_masks.finish())
    index.update(zip(("native_rows", "native_indices", "native_ends"), np.array(native_slices).T.copy(), strict=True))
    index.update(
        source_slices=np.array(source_slices),
        class_pixels=np.array(class_pixels),
        mask_hashes=np.array(hashes, np.uint64),
    )
