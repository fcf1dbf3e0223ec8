"""Decides whether a run trains on slices or on volumes, and puts volumes on one slice spacing."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from medsearch_jax.data import Dataset, Examples, load
from medsearch_jax.data.preprocessing.pipeline import SPACING_TOLERANCE
from medsearch_jax.errors import UserError

MIN_AUTOMATIC_VOLUME_COUNT = 10
MIN_AUTOMATIC_SLICE_COUNT = 8
MAX_AUTOMATIC_VOXEL_COUNT = 2**22  # Larger volumes are predicted in tiles, whose overlap multiplies the time.


def choose_spatial_rank(dataset: Dataset, spatial_dims: str, genome_rank: int | None) -> int:
    """Returns 2 or 3.

    Args:
      dataset: the data.
      spatial_dims: the flag: `auto`, `2` or `3`.
      genome_rank: the spatial rank of `--genome`, if there is one.
    """
    if genome_rank not in (None, 2, 3):
        raise UserError(f"The --genome must have 2 or 3 spatial axes, not {genome_rank}.")
    if genome_rank == 3 and spatial_dims == "2":
        raise UserError("--spatial_dims=2 contradicts the --genome, which is 3D.")
    if spatial_dims != "auto":
        rank = int(spatial_dims)
    else:
        rank = genome_rank or (3 if np.bincount(dataset.scans).min() > 1 and _prefers_volumes(dataset) else 2)
    if rank == 3:
        require_volumes(dataset, "Use --spatial_dims=2 and a 2D network.")
    return rank


def require_volumes(dataset: Dataset, hint: str) -> None:
    """Raises `UserError`, which ends in `hint`, if any sample is a single image."""
    slice_counts = np.bincount(dataset.scans)[dataset.scans]
    if slice_counts.min() == 1:
        raise UserError(f"A 3D network needs volumes, and {dataset.names[slice_counts.argmin()]} is one image. {hint}")


def prepare_dataset(dataset: Dataset, spatial_rank: int, cache_directory: Path) -> Dataset:
    """Returns the data as a network of `spatial_rank` trains on it."""
    if spatial_rank == 3:
        return _resample_slices(dataset, cache_directory)
    if dataset.labels is None or np.bincount(dataset.scans).max() == 1:
        return dataset
    note = "Each slice of a volume takes the volume's label, and is scored by itself."
    return dataclasses.replace(dataset, notes=(*dataset.notes, note))


def _resample_slices(dataset: Dataset, cache_directory: Path) -> Dataset:
    """Returns the data with its median slice spacing as part of the preprocessing, as a 3D network needs it."""
    schema, gaps = dataset.schema, dataset.spacing[:, 0]
    if schema.resample_slices or schema.slice_spacing is None or np.isnan(gaps).any():
        return dataset
    if np.abs(gaps / schema.slice_spacing - 1).max() <= SPACING_TOLERANCE:
        return dataclasses.replace(dataset, schema=dataclasses.replace(schema, resample_slices=True))
    options = dataclasses.replace(dataset.options, spacing=tuple(schema.describe_spacing() or ()))
    return load(dataset.source, options, cache_dir=cache_directory)


def _prefers_volumes(dataset: Dataset) -> bool:
    """A label describes a whole volume. For masks, few or thin volumes give more varied batches as slices."""
    if dataset.labels is not None:
        return True
    examples = Examples(dataset, 3)
    has_enough_volumes = len(examples.get_rows("train")) >= MIN_AUTOMATIC_VOLUME_COUNT
    shape = examples.get_typical_shape()
    return (
        has_enough_volumes and shape[0] >= MIN_AUTOMATIC_SLICE_COUNT and math.prod(shape) <= MAX_AUTOMATIC_VOXEL_COUNT
    )
