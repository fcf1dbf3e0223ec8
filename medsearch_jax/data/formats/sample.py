"""A decoded image or volume, and the limits on its size."""

from dataclasses import dataclass, replace

import numpy as np

from medsearch_jax.data.formats.geometry import UNKNOWN_SPACING, Geometry, Spacing
from medsearch_jax.errors import UserError

MAX_PIXELS = 64_000_000
MAX_VALUES = 1_000_000_000
MAX_CHANNELS = 16


@dataclass(frozen=True, eq=False)
class Sample:
    """An image or a volume with its geometry.

    Attributes:
        pixels: [slices, height, width, channels].
        units: "hounsfield", "relative" (the scale differs between scans, as in MRI), or "" if unknown.
        spacing: millimetres between slices, rows and columns; NaN where unknown.
        patient: a hash of DICOM's PatientID, or 0.
        study: a hash of DICOM's StudyInstanceUID, or 0.
        geometry: the mapping to the file's axes and to the patient, if the format has one.
        modality: DICOM's Modality, or "".
        palette: [values, 3] colours, while `pixels` still holds indices into them.
        alpha: whether the last channel is opacity.
        alpha_tag_ignored: whether the last channel is tagged as opacity but was kept as data.
        inversion_sum: if the file stores white as its lowest value, a stored value plus its value in `pixels`.
        padding_range: the lowest and highest value of the pixels that DICOM marks as padding.
        quantization_step: the distance between representable values, if the file scales stored integers.
        is_lossy: whether the file's compression alters values.
    """

    pixels: np.ndarray
    units: str = ""
    spacing: Spacing = UNKNOWN_SPACING
    patient: int = 0
    study: int = 0
    geometry: Geometry | None = None
    modality: str = ""
    palette: np.ndarray | None = None
    alpha: bool = False
    alpha_tag_ignored: bool = False
    inversion_sum: int | None = None
    padding_range: tuple[float, float] | None = None
    quantization_step: float = 0.0
    is_lossy: bool = False

    @property
    def file_format(self) -> str:
        """`Geometry.file_format`, or "" without a geometry."""
        return self.geometry.file_format if self.geometry else ""

    def with_geometry(self, geometry: Geometry) -> Sample:
        """Returns the same voxels in the axis order of `geometry`, which must describe the same file."""
        previous = self.geometry or Geometry("", self.pixels.shape[:3])
        pixels = geometry.from_file_layout(previous.to_file_layout(self.pixels))
        if geometry.is_sliceable:
            spacing = geometry.compute_spacing()
        else:
            first, second, third = (self.spacing[previous.axes.index(axis)] for axis in geometry.axes)
            spacing = first, second, third
        return replace(self, pixels=pixels, spacing=spacing, geometry=geometry)


def make_oriented_sample(voxels: np.ndarray, geometry: Geometry) -> Sample:
    """Builds a sample in the default orientation from [*geometry.file_shape, channels] voxels."""
    assert geometry.file_affine is not None
    if not np.isfinite(geometry.file_affine).all() or np.linalg.matrix_rank(geometry.file_affine[:3, :3]) < 3:
        raise UserError("its header has a singular voxel-to-world matrix; correct its spacing and orientation")
    geometry = geometry.orient()
    return Sample(geometry.from_file_layout(voxels), spacing=geometry.compute_spacing(), geometry=geometry)


def check_size(slice_count: int, height: int, width: int, channel_count: int) -> None:
    """Raises UserError for a size past the limits. Readers call this on the header, before they decode."""
    value_count = slice_count * height * width * channel_count
    if height * width > MAX_PIXELS:
        raise UserError(f"{width}x{height} is past the limit of {MAX_PIXELS:,} pixels; cut it into tiles")
    if channel_count > MAX_CHANNELS:
        raise UserError(
            f"{channel_count} channels or time points are past the limit of {MAX_CHANNELS}; keep those that "
            "matter, on the last axis"
        )
    if value_count > MAX_VALUES:
        raise UserError(f"its {value_count:,} values are past the limit of {MAX_VALUES:,}; cut it into parts")
    if not value_count:
        raise UserError("it has no pixels; leave it out")


def check_finite(pixels: np.ndarray) -> None:
    """Raises UserError for anything but finite real numbers."""
    if pixels.dtype.kind not in "buif":
        raise UserError(f"its pixels are {pixels.dtype}, not real numbers; save it as integers or floats")
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise UserError("it holds NaN or infinite values; replace them or leave it out")


def narrow_dtype(pixels: np.ndarray) -> np.ndarray:
    """Converts to uint8, int16, uint16 or float32, in native byte order."""
    if pixels.dtype.kind == "b":
        return pixels.astype(np.uint8) * np.uint8(255)
    native_dtype = pixels.dtype.newbyteorder("=")
    if native_dtype in (np.uint8, np.int16, np.uint16):
        return pixels.astype(native_dtype, copy=False)
    if pixels.dtype.kind in "iu" and pixels.min() >= -(2**15) and pixels.max() < 2**15:
        return pixels.astype(np.int16)
    return pixels.astype(np.float32, copy=False)


def is_grey(pixels: np.ndarray) -> bool:
    """Whether an array has three channels that are all equal."""
    return pixels.shape[-1] == 3 and all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in (1, 2))


def subsample_values(pixels: np.ndarray) -> np.ndarray:
    """At most about 100,000 evenly spread values of an array, flat."""
    return pixels.reshape(-1)[:: max(1, pixels.size // 50_000) | 1]


def has_hounsfield_histogram(pixels: np.ndarray) -> bool:
    """Whether values are distributed as Hounsfield units are: some at or below air, and some near water."""
    if pixels.dtype.kind == "u":
        return False
    values = subsample_values(pixels)
    air_fraction, tissue_fraction = np.mean(values < -700), np.mean(np.abs(values) < 300)
    return bool(air_fraction > 0.01 and tissue_fraction > 0.01 and np.mean(values > 3100) < 0.01)


def canonicalize_pixels(sample: Sample) -> Sample:
    """Gives an image the same pixels however it was stored: no palette, no opacity, grey as one channel."""
    pixels = sample.pixels if sample.palette is None else sample.palette[sample.pixels[..., 0]]
    if sample.alpha:
        pixels = pixels[..., :-1]
    check_finite(pixels)
    pixels = np.ascontiguousarray(narrow_dtype(pixels[..., :1] if is_grey(pixels) else pixels))
    units = sample.units
    if not units and pixels.shape[-1] == 1 and has_hounsfield_histogram(pixels):
        units = "hounsfield"
    elif not units and sample.file_format in ("nifti", "nrrd", "metaimage"):
        units = "relative"
    if pixels is sample.pixels and units == sample.units:
        return sample
    return replace(sample, pixels=pixels, units=units, palette=None, alpha=False)
