"""The description of how a sample becomes the network's input."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from medsearch_jax.data.formats.geometry import PLANE_AXES, UNKNOWN_SPACING, Spacing
from medsearch_jax.data.formats.sample import Sample, canonicalize_pixels, check_size
from medsearch_jax.data.preprocessing.mismatch import find_mismatch
from medsearch_jax.data.preprocessing.pixels import (
    LUMA,
    PERCENTILES,
    convert_to_grey,
    normalize_percentiles,
    resize,
    scale_to_longer_side,
)
from medsearch_jax.data.preprocessing.statistics import InputProfile
from medsearch_jax.errors import UserError

SPACING_TOLERANCE = 0.01


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Reorientation, normalization and resampling. It is saved with a model, and holds nothing of any one file.

    The network's input is `(clip(prepare(sample), low, high) - mean) / std`, per channel.

    Attributes:
        channels: the network's channel count.
        intensity: "8bit", "hounsfield" or "fixed" (values are used as they are), or "per_scan".
        hounsfield_channels: under "per_scan", the channels that are CT and stay unchanged.
        normalization_scope: what "per_scan" takes its percentiles over: the "volume", each "slice" (the data was
            2D), or each "file". "file" is format version 1, which also keeps the stored orientation of DICOM and
            TIFF files, and their padding.
        slice_plane: the plane that volumes are sliced in, or "" for each volume's default.
        spacing: if set, images are resampled to these millimetres between rows and between columns.
        slice_spacing: the millimetres between slices of the training volumes, if known.
        resample_slices: whether volumes are resampled to `slice_spacing`, by taking the nearest slices.
        shape: if set, every image is stretched to this (height, width).
        longer_side: if set, every image is scaled, in proportion, to this longer side.
        input_profile: the range of the training data, or None in format version 1.
    """

    channels: int = 1
    low: tuple[float, ...] = (0.0,)
    high: tuple[float, ...] = (255.0,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    intensity: str = "8bit"
    hounsfield_channels: tuple[int, ...] = ()
    normalization_scope: str = "volume"
    slice_plane: str = ""
    spacing: tuple[float, float] | None = None
    slice_spacing: float | None = None
    resample_slices: bool = False
    shape: tuple[int, int] | None = None
    longer_side: int | None = None
    input_profile: InputProfile | None = None

    def standardize(self, sample: Sample) -> Sample:
        """Returns the sample on its own grid, in the model's orientation and without padding values.

        Predictions are mapped back to this sample, whose geometry then maps them to the file. Idempotent.
        """
        geometry = sample.geometry
        if sample.alpha_tag_ignored and sample.pixels.shape[-1] > self.channels:
            sample = canonicalize_pixels(replace(sample, alpha=True, alpha_tag_ignored=False))
        if self.normalization_scope == "file":
            if geometry and geometry.file_format in ("dicom", "series", "tiff"):
                return sample.with_geometry(replace(geometry, axes=(0, 1, 2), flipped_axes=(), frame_order=None))
            return sample
        if geometry and geometry.is_sliceable and self.slice_plane not in ("", geometry.plane):
            sample = sample.with_geometry(geometry.orient(self.slice_plane))
        return _fill_padding(sample)

    def check(self, sample: Sample, allow_mismatch: bool = False) -> None:
        """Raises UserError, without the file's name, if the model cannot handle a sample.

        With `allow_mismatch`, only a channel count that cannot be converted is refused.
        """
        sample = self.standardize(sample)
        channel_count = sample.pixels.shape[-1]
        if channel_count != self.channels and {channel_count, self.channels} != {1, 3}:
            raise UserError(f"it has {channel_count} channels and the model takes {self.channels}; give it those")
        if not allow_mismatch and (mismatch := find_mismatch(self, sample)):
            raise UserError(f"{mismatch}; give it images of that kind, or pass --allow_mismatch")

    def prepare(self, sample: Sample, allow_mismatch: bool = False) -> np.ndarray:
        """Checks a sample, and returns its pixels as `Dataset.pixels` holds them, [slices, h, w, channels]."""
        sample = self.standardize(sample)
        self.check(sample, allow_mismatch)
        if (pixels := sample.pixels).shape[-1] != self.channels:
            pixels = convert_to_grey(pixels) if self.channels == 1 else np.repeat(pixels, 3, axis=-1)
            sample = replace(sample, pixels=pixels)
        return self.transform(sample)

    def transform(self, sample: Sample) -> np.ndarray:
        """Normalizes and resamples a standardized sample, without any check."""
        pixels = sample.pixels
        if self.intensity == "per_scan":
            scope = self.normalization_scope
            if scope == "slice" or (scope == "file" and sample.file_format == "series"):
                pixels = np.stack([normalize_percentiles(image, self.hounsfield_channels) for image in pixels])
            else:
                pixels = normalize_percentiles(pixels, self.hounsfield_channels)
        if self.resample_slices:
            pixels = pixels[self.select_slices(sample)]
        return self.resample_in_plane(pixels, sample.spacing)

    def resample_in_plane(self, pixels: np.ndarray, spacing: Spacing) -> np.ndarray:
        """Resizes [slices, H, W, C] with the given spacing to the training grid, keeping its extent."""
        size = self.compute_input_size(pixels.shape[1], pixels.shape[2], spacing)
        if size == pixels.shape[1:3]:
            return pixels
        try:
            check_size(len(pixels), *size, pixels.shape[-1])
        except UserError as error:
            raise UserError(f"resampled to the training grid, {error}") from error
        # Bilinear filtering would leave a resampled scan blurrier than one acquired at the training spacing.
        resampling = Image.Resampling.BICUBIC if self.spacing else Image.Resampling.BILINEAR
        return np.stack([resize(image, size, resampling) for image in pixels])

    def compute_input_size(self, height: int, width: int, spacing: Spacing = UNKNOWN_SPACING) -> tuple[int, int]:
        """Returns the (height, width) at which the network sees an image. Unknown spacing counts as the model's."""
        if self.longer_side:
            return scale_to_longer_side((height, width), self.longer_side)
        if self.spacing:
            return _scale_size(height, spacing[1], self.spacing[0]), _scale_size(width, spacing[2], self.spacing[1])
        return self.shape or (height, width)

    def select_slices(self, sample: Sample) -> np.ndarray:
        """Returns the index of the sample's slice behind each slice of the training grid, ascending."""
        slice_count, gap, geometry = len(sample.pixels), sample.spacing[0], sample.geometry
        if not self.resample_slices or self.slice_spacing is None or slice_count == 1:
            return np.arange(slice_count)
        new_count = _scale_size(slice_count, gap, self.slice_spacing)
        check_size(new_count, *sample.pixels.shape[1:])
        positions = np.arange(slice_count, dtype=np.float64)
        if geometry and geometry.frame_origins is not None:
            distances = np.linalg.norm((origins := geometry.compute_slice_origins()) - origins[0], axis=1)
            positions = distances * (slice_count - 1) / distances[-1]
        return find_nearest_indices(positions, (np.arange(new_count) + 0.5) * slice_count / new_count - 0.5)

    def describe_spacing(self) -> list[float] | None:
        """Returns the training spacing in the order of --spacing: between columns, rows and, if known, slices."""
        if self.spacing is None:
            return None
        return [*self.spacing[::-1], *([self.slice_spacing] if self.slice_spacing else [])]

    def describe_preprocessing(self) -> dict[str, Any]:
        """Returns the steps before the network as JSON values, for programs that run an exported model."""
        return {
            "slice_plane": self.slice_plane or None,
            "plane_axes": {plane: "".join(axes) for plane, axes in PLANE_AXES.items()},
            "channels": self.channels,
            "luma": list(LUMA),
            "intensity": self.intensity,
            "percentiles": list(PERCENTILES) if self.intensity == "per_scan" else None,
            "hounsfield_channels": list(self.hounsfield_channels),
            "normalization_scope": self.normalization_scope,
            "spacing": self.spacing and list(self.spacing),
            "slice_spacing": self.slice_spacing if self.resample_slices else None,
            "spacing_tolerance": SPACING_TOLERANCE,
            "shape": self.shape and list(self.shape),
            "longer_side": self.longer_side,
            "resampling": "pillow_bicubic" if self.spacing else "pillow_bilinear",
        }


def find_nearest_indices(sorted_values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns the index of the value nearest to each query."""
    return np.searchsorted((sorted_values[:-1] + sorted_values[1:]) / 2, queries)


def _scale_size(size: int, spacing: float, target_spacing: float) -> int:
    ratio = spacing / target_spacing
    return size if math.isnan(ratio) or abs(ratio - 1) <= SPACING_TOLERANCE else max(1, round(size * ratio))


def _fill_padding(sample: Sample) -> Sample:
    """Sets DICOM's padding to the lowest measured value. Padding below air in CT is clipped later anyway."""
    if sample.padding_range is None:
        return sample
    pixels, (low, high) = sample.pixels, sample.padding_range
    is_padding = (pixels >= low) & (pixels <= high)
    if not is_padding.all() and not (sample.units == "hounsfield" and high <= 0):
        pixels = np.where(is_padding, pixels[~is_padding].min(), pixels)
    return replace(sample, pixels=pixels, padding_range=None)
