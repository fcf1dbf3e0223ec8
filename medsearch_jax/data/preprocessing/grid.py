"""Chooses the training grid: a classifier's input shape, or the plane and spacing of segmentation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medsearch_jax.data.formats.geometry import Spacing
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.preprocessing.mismatch import MAX_SPACING_RATIO
from medsearch_jax.data.preprocessing.pipeline import SPACING_TOLERANCE
from medsearch_jax.data.preprocessing.pixels import scale_to_longer_side
from medsearch_jax.errors import UserError

MAX_CLASSIFICATION_SIDE = 320
MAX_VOLUME_CLASSIFICATION_SIDE = 96


class SampleGrid(NamedTuple):
    """A sample's own grid: its (slices, height, width), its spacing, and its plane or ""."""

    shape: tuple[int, int, int]
    spacing: Spacing
    plane: str


def get_sample_grid(sample: Sample) -> SampleGrid:
    """Returns the grid of a standardized sample."""
    slice_count, height, width, _ = sample.pixels.shape
    return SampleGrid((slice_count, height, width), sample.spacing, sample.geometry.plane if sample.geometry else "")


def plan_grid(schema: DataSchema, grids: Sequence[SampleGrid], options: DataOptions) -> DataSchema:
    """Sets the part of the grid that the options, or for a classifier a few samples, determine."""
    if options.spacing and (options.image_size or schema.task == "classification"):
        cause = "--image_size sets the size" if options.image_size else "a classifier stretches images to one shape"
        raise UserError(f"--spacing has no effect here: {cause}. Leave --spacing out.")
    if schema.task == "classification":
        shapes = sorted(((grid.shape[1], grid.shape[2]) for grid in grids), key=lambda shape: shape[0] / shape[1])
        has_only_volumes = all(grid.shape[0] > 1 for grid in grids)
        max_side = MAX_VOLUME_CLASSIFICATION_SIDE if has_only_volumes else MAX_CLASSIFICATION_SIDE
        side = options.image_size or min(int(np.median(np.max(shapes, axis=1))), max_side)
        return replace(schema, shape=scale_to_longer_side(shapes[len(shapes) // 2], side))
    if not options.spacing:
        return replace(schema, longer_side=options.image_size)
    between_columns, between_rows, *between_slices = options.spacing
    schema = replace(schema, spacing=(between_rows, between_columns))
    return replace(schema, slice_spacing=between_slices[0], resample_slices=True) if between_slices else schema


def fit_grid(
    schema: DataSchema, grids: Sequence[SampleGrid], names: Sequence[str], source: str
) -> tuple[DataSchema, list[str]]:
    """Completes the planned grid from all samples. Returns it with notes for the user."""
    planes = {grid.plane for grid in grids}
    is_volume = np.array([grid.shape[0] > 1 for grid in grids])
    schema = replace(
        schema,
        slice_plane=planes.pop() if len(planes) == 1 else "",
        normalization_scope="volume" if is_volume.any() else "slice",
    )
    if schema.shape or schema.longer_side:
        return schema, []
    spacings = np.array([grid.spacing for grid in grids])
    is_unknown = np.isnan(spacings[:, 1:]).any(1)
    if schema.resample_slices:
        is_unknown |= np.isnan(spacings[:, 0]) | ~is_volume
    if is_unknown.any():
        name = names[int(is_unknown.argmax())]
        if schema.spacing:
            subject = "is no volume with a known slice spacing" if schema.resample_slices else "has no pixel spacing"
            raise UserError(f"--spacing cannot be applied to {source}: {name} {subject}. Use --image_size instead.")
        known = spacings[~is_unknown, 1:]
        is_varying = len(known) and (known.max(0) > known.min(0) * (1 + SPACING_TOLERANCE)).any()
        return schema, [f"Pixel spacing varies, but {name} has none, so no image is resampled."] if is_varying else []
    if schema.spacing is None:
        schema = replace(schema, spacing=(_compute_median(spacings[:, 1]), _compute_median(spacings[:, 2])))
        _check_spacing_ratios(spacings[:, 1:] / schema.spacing, names, source)
    slice_spacings = spacings[is_volume & ~np.isnan(spacings[:, 0]), 0]
    if schema.slice_spacing is None and len(slice_spacings):
        schema = replace(schema, slice_spacing=_compute_median(slice_spacings))
    resampled_count = sum(schema.compute_input_size(*grid.shape[1:], grid.spacing) != grid.shape[1:] for grid in grids)
    assert schema.spacing is not None
    pixel_size = f"{schema.spacing[1]:g}x{schema.spacing[0]:g} mm"
    note = f"{resampled_count:,} of {len(grids):,} samples are resampled to pixels of {pixel_size}."
    return schema, [note] if resampled_count else []


def _compute_median(values: np.ndarray) -> float:
    """The lower median, so that at least one sample needs no resampling."""
    return float(np.percentile(values, 50, method="lower"))


def _check_spacing_ratios(ratios: np.ndarray, names: Sequence[str], source: str) -> None:
    ratios = np.maximum(ratios, 1 / ratios).max(1)
    if ratios.max() > MAX_SPACING_RATIO:
        raise UserError(
            f"{source}: the pixel spacing of {names[int(ratios.argmax())]} differs from the median by a factor of "
            f"{ratios.max():.0f}, past the limit of {MAX_SPACING_RATIO}. Correct the unit in its header, or pass "
            "--image_size to disregard spacing."
        )
