"""TIFF images and stacks."""

import math
import struct
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from medsearch_jax.data.formats.geometry import UNKNOWN_SPACING, Geometry, Spacing, make_spacing
from medsearch_jax.data.formats.sample import MAX_CHANNELS, Sample, check_size
from medsearch_jax.errors import UserError

_MILLIMETRES_PER_UNIT = {
    **dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "micron", "microns"), 1e-3),
    "nm": 1e-6,
    "mm": 1.0,
    "cm": 10.0,
    "m": 1000.0,
}
_MILLIMETRES_PER_INCH = 25.4
_MILLIMETRES_PER_RESOLUTION_UNIT = {2: _MILLIMETRES_PER_INCH, 3: 10.0, 4: 1.0, 5: 1e-3}
# Editors write these for screens and printers, whatever the image shows.
_DISPLAY_DPI = (1, 72, 75, 96, 100, 120, 144, 150, 180, 192, 200, 240, 300, 350, 400, 600, 1200)
_PILLOW_MODES = {"SEPARATED": "CMYK", "YCBCR": "YCbCr", "CIELAB": "LAB"}
_DESCRIPTION_TAG = 270
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# For each value of the Orientation tag, the stored axes to reverse. From 5 up, rows and columns are then swapped.
_FLIPPED_AXES = {2: (2,), 3: (1, 2), 4: (1,), 5: (), 6: (1,), 7: (1, 2), 8: (2,)}


def read_tiff(path: str) -> Sample:
    """Reads an image or a stack, upright. Samples and channels become channels; any other axis, slices."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        if not file.series or _has_missing_pages(file):
            raise UserError("its pages continue past its end, so it is truncated; replace it")
        if _has_lost_description(file):
            raise UserError("its description cannot be read, so it is truncated or corrupt; replace it")
        page = file.series[0].keyframe
        sample = _interpret_pixels(_read_pixels(file), page, file.is_shaped)
        sample = replace(sample, spacing=_read_spacing(file, page), is_lossy=page.compression in _JPEG_COMPRESSIONS)
        orientation = int(page.tags.valueof("Orientation", 1))
    if orientation not in _FLIPPED_AXES:
        return sample
    axes = (0, 2, 1) if orientation >= 5 else (0, 1, 2)
    geometry = Geometry("tiff", sample.pixels.shape[:3], axes=axes, flipped_axes=_FLIPPED_AXES[orientation])
    return sample.with_geometry(geometry)


def _has_missing_pages(file: Any) -> bool:
    """tifffile returns the pages before a truncation as if they were all."""
    file.filehandle.seek(file.pages.next_page_offset)
    offset_bytes = file.filehandle.read(file.tiff.offsetsize)
    return int.from_bytes(offset_bytes, "little" if file.byteorder == "<" else "big") >= file.filehandle.size


def _has_lost_description(file: Any) -> bool:
    """OME-TIFF stores its axes and spacing last, in a description that tifffile skips if it is truncated."""
    page, layout = file.pages.first, file.tiff
    file.filehandle.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.filehandle.read(layout.tagnosize))
    codes = np.frombuffer(file.filehandle.read(tag_count * layout.tagsize), f"{file.byteorder}u2")
    return _DESCRIPTION_TAG in codes[:: layout.tagsize // 2] and _DESCRIPTION_TAG not in page.tags


def _read_pixels(file: Any) -> np.ndarray:
    """[slices, height, width, channels]."""
    series = file.series[0]
    axes, shape = series.axes, series.shape
    if axes.endswith("QYX") and shape[-1] <= MAX_CHANNELS < min(shape[-3:-1]):
        axes = axes[:-3] + "YXC"  # An array [H, W, C] that was written without axis names.
    # A stack that was written a page at a time has one series for each page.
    parts = [part for part in file.series if part.shape == shape]
    sizes = list(zip(axes, shape, strict=True))
    channel_count = math.prod(size for axis, size in sizes if axis in "CS")
    slice_count = len(parts) * math.prod(size for axis, size in sizes if axis not in "CSYX")
    height, width = (dict(sizes).get(axis, 1) for axis in "YX")
    check_size(slice_count, height, width, channel_count)
    order = np.argsort([{"Y": 1, "X": 2, "C": 3, "S": 3}.get(axis, 0) for axis in axes], kind="stable").tolist()
    pixels = np.stack([part.asarray().transpose(order) for part in parts])
    if pixels.size < (file.imagej_metadata or {}).get("images", 0) * height * width:
        raise UserError("it has fewer pages than its ImageJ description states, and may be truncated; replace it")
    return pixels.reshape(slice_count, height, width, channel_count)


def _interpret_pixels(pixels: np.ndarray, page: Any, is_saved_array: bool) -> Sample:
    """Applies the photometric interpretation. `is_saved_array` is whether tifffile wrote the file from an array."""
    photometric = getattr(page.photometric, "name", "")
    if photometric == "PALETTE" and page.colormap is not None:
        colours = page.colormap.T
        palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        return Sample(pixels.astype(np.uint16), palette=palette)
    if photometric == "MINISWHITE" and pixels.dtype.kind == "u":
        white = 2**page.bitspersample - 1
        return Sample(white - pixels, inversion_sum=white)
    is_decoded_to_rgb = photometric == "YCBCR" and page.compression in _JPEG_COMPRESSIONS
    if photometric in _PILLOW_MODES and not is_decoded_to_rgb:
        return Sample(_convert_to_rgb(pixels, _PILLOW_MODES[photometric]))
    has_alpha_tag = pixels.shape[-1] in (2, 4) and any(page.extrasamples)
    # tifffile tags any fourth channel as opacity, so there only a channel of at most two values counts as that.
    if has_alpha_tag and is_saved_array:
        last = pixels[..., -1]
        if ((last != last.min()) & (last != last.max())).any():
            return Sample(pixels, alpha_tag_ignored=True)
    return Sample(pixels, alpha=has_alpha_tag)


def _convert_to_rgb(pixels: np.ndarray, mode: str) -> np.ndarray:
    band_count = Image.getmodebands(mode)
    if pixels.dtype.itemsize != 1 or pixels.shape[-1] < band_count:
        raise UserError(f"it is {mode} with {pixels.shape[-1]} {pixels.dtype} channels; save it as RGB")
    size = pixels.shape[2], pixels.shape[1]
    return np.stack([Image.frombytes(mode, size, page[..., :band_count].tobytes()).convert("RGB") for page in pixels])


def _read_spacing(file: Any, page: Any) -> Spacing:
    """From OME or ImageJ metadata, or else from the resolution tags."""
    if file.is_ome:
        from xml.etree import ElementTree

        tags = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        attributes = {} if tags is None else tags.attrib
        sizes = [float(attributes.get(f"PhysicalSize{axis}", "nan")) for axis in "ZYX"]
        scales = [_get_unit_length(attributes.get(f"PhysicalSize{axis}Unit", "um")) for axis in "ZYX"]
        return make_spacing(*np.multiply(sizes, scales))
    column_resolution, row_resolution = page.resolution
    if "XResolution" not in page.tags or min(column_resolution, row_resolution) <= 0:
        return UNKNOWN_SPACING
    metadata = file.imagej_metadata or {}
    if not math.isnan(scale := _get_unit_length(metadata.get("unit"))):
        slice_scale = _get_unit_length(metadata.get("zunit", metadata["unit"]))
        between_slices = float(metadata.get("spacing", 1)) * slice_scale  # ImageJ omits a spacing of 1.
        return make_spacing(between_slices, scale / row_resolution, scale / column_resolution)
    scale = _MILLIMETRES_PER_RESOLUTION_UNIT.get(page.resolutionunit, math.nan)
    dots_per_inch = column_resolution * _MILLIMETRES_PER_INCH / scale
    if any(math.isclose(dots_per_inch, dpi, rel_tol=0.002) for dpi in _DISPLAY_DPI):
        return UNKNOWN_SPACING
    return make_spacing(math.nan, scale / row_resolution, scale / column_resolution)


def _get_unit_length(unit: object) -> float:
    return _MILLIMETRES_PER_UNIT.get(str(unit).lower(), math.nan)
