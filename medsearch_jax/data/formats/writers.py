"""Writes predicted masks on their inputs' grids, with the values of the training masks."""

import gzip
import io
import os
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from medsearch_jax.atomic import replace_file
from medsearch_jax.data.formats.geometry import Geometry
from medsearch_jax.data.formats.itk import encode_itk
from medsearch_jax.data.formats.nifti import encode_nifti
from medsearch_jax.data.formats.provenance import UNSIGNED_MARKER, is_unmodified_prediction, sign_content
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.preprocessing.label_schema import LabelSchema
from medsearch_jax.data.preprocessing.pipeline import find_nearest_indices
from medsearch_jax.data.sources.inputs import Input
from medsearch_jax.errors import UserError

_ITK_SUFFIXES = {"nrrd": ".nrrd", "metaimage": ".mha"}
_MAX_EQUIDISTANT_FACTOR = 8


def write_mask(
    output_directory: str | os.PathLike[str], item: Input, sample: Sample, classes: np.ndarray, schema: LabelSchema
) -> Path:
    """Writes a prediction in the format that suits its input, and returns the path.

    Args:
        classes: [slices, height, width] class indices, in the axis order of `sample`.

    Raises:
        UserError: the path holds anything but an unmodified prediction, or cannot be written.
    """
    classes, geometry = np.asarray(classes), sample.geometry
    if classes.shape != sample.pixels.shape[:3]:
        raise ValueError(f"classes must have the sample's shape {sample.pixels.shape[:3]}, got {classes.shape}.")
    if geometry and geometry.file_format != "tiff":  # A TIFF file is read upright, and so is its prediction.
        classes = geometry.to_file_layout(classes)
    values = _get_class_values(schema)
    if geometry and geometry.file_format in ("nifti", "series"):
        suffix, content = ".nii.gz", encode_nifti(values[classes], geometry, UNSIGNED_MARKER)
    elif geometry and (suffix := _ITK_SUFFIXES.get(geometry.file_format, "")):
        content = encode_itk(values[classes], geometry, suffix, UNSIGNED_MARKER)
    elif len(classes) > 1:
        suffix, content = ".tif", _encode_tiff(classes, schema)
    else:
        suffix, content = ".png", _encode_png(classes[0], schema)
    path = Path(output_directory, item.stem + suffix)
    _write_prediction(path, content, item)
    if geometry and geometry.file_format == "series" and geometry.frame_origins is not None:
        content = encode_nifti(*_resample_equidistant(values[classes], geometry), UNSIGNED_MARKER)
        _write_prediction(Path(output_directory, f"{item.stem}.equidistant{suffix}"), content, item)
    return path


def _write_prediction(path: Path, content: bytes, item: Input) -> None:
    content = sign_content(content)
    try:
        if os.path.realpath(path) in item.protected or (os.path.lexists(path) and not is_unmodified_prediction(path)):
            raise UserError(f"{path} exists and is not an unmodified prediction, so it is kept. Pass another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, gzip.compress(content, 3, mtime=0) if path.suffix == ".gz" else content, sync=False)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Pass another --out.") from error


def _resample_equidistant(frames: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, Geometry]:
    """NIfTI cannot hold uneven gaps. Repeats the nearest frames at about the smallest gap, for true positions."""
    assert geometry.frame_origins is not None and geometry.file_affine is not None
    distances = np.linalg.norm(geometry.frame_origins - geometry.frame_origins[0], axis=1)
    gap_count = min(round(distances[-1] / np.diff(distances).min()), _MAX_EQUIDISTANT_FACTOR * len(frames))
    affine = geometry.file_affine.copy()
    affine[:3, 0] *= (len(frames) - 1) / gap_count
    indices = find_nearest_indices(distances, np.linspace(0, distances[-1], gap_count + 1))
    return frames[indices], replace(geometry, file_affine=affine)


def _get_class_values(schema: LabelSchema) -> np.ndarray:
    """Each class's value in the smallest type that holds it, or its index where PNG could not hold the value."""
    values = np.array(schema.mask_values or range(len(schema.classes)))
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        values = np.arange(len(values))
    return values.astype(np.min_scalar_type(values.max()))


def _encode_png(classes: np.ndarray, schema: LabelSchema) -> bytes:
    values, colours = _get_class_values(schema), np.array(schema.mask_colours, np.uint8)
    image = Image.fromarray(colours[classes] if len(colours) and not schema.mask_values else values[classes])
    if len(colours) and schema.mask_values and values.dtype == np.uint8:
        palette = np.zeros((256, 3), np.uint8)
        palette[values] = colours
        image.putpalette(palette.tobytes())
    info, file = PngImagePlugin.PngInfo(), io.BytesIO()
    info.add_text("Software", UNSIGNED_MARKER)
    image.save(file, "PNG", pnginfo=info, compress_type=zlib.Z_RLE)  # Twice as fast on masks, and as small.
    return file.getvalue()


def _encode_tiff(classes: np.ndarray, schema: LabelSchema) -> bytes:
    import tifffile

    is_rgb = bool(schema.mask_colours) and not schema.mask_values
    table = np.array(schema.mask_colours, np.uint8) if is_rgb else _get_class_values(schema)
    file = io.BytesIO()
    photometric = "rgb" if is_rgb else "minisblack"
    tifffile.imwrite(file, table[classes], photometric=photometric, compression="zlib", software=UNSIGNED_MARKER)
    return file.getvalue()
