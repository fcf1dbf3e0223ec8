"""Chooses the reader for a path."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from medsearch_jax.data.formats.alignment import align_to_image
from medsearch_jax.data.formats.dicom import read_dicom
from medsearch_jax.data.formats.failures import explain_failure
from medsearch_jax.data.formats.itk import list_data_files, read_metaimage, read_nrrd
from medsearch_jax.data.formats.nifti import read_nifti
from medsearch_jax.data.formats.raster import read_picture
from medsearch_jax.data.formats.sample import Sample, canonicalize_pixels, check_size
from medsearch_jax.data.formats.series import DicomSeries, group_dicom_series, read_series
from medsearch_jax.data.formats.tiff import read_tiff
from medsearch_jax.errors import UserError

type Reader = Callable[[str], Sample]

_READERS: dict[str, Reader] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp"), read_picture),
    **dict.fromkeys((".tif", ".tiff"), read_tiff),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), read_dicom),
    **dict.fromkeys((".nii", ".nii.gz"), read_nifti),
    **dict.fromkeys((".nrrd", ".nhdr"), read_nrrd),
    **dict.fromkeys((".mha", ".mhd"), read_metaimage),
}
_SIGNATURES: dict[bytes, Reader] = {
    # After the preamble; or without one, a first element of group 2 or 8 with its explicit or implicit length.
    rb".{128}DICM|[\x02\x08]\x00[\x00-\x16]\x00(?:UL|CS|UI|OB|[\x02-\x7f]\x00\x00\x00).*1\.2\.840\.10008": read_dicom,
    rb"\x89PNG\r\n|\xff\xd8\xff": read_picture,
    rb"II[*+]\x00|MM\x00[*+]": read_tiff,
}
IMAGE_SUFFIXES = tuple(_READERS)
_SUFFIX_PATTERN = re.compile("(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")$", re.IGNORECASE)


def split_suffix(name: str) -> tuple[str, str]:
    """Returns a name without its image suffix, and that suffix in lower case ("" if it has none)."""
    match = _SUFFIX_PATTERN.search(name)
    return (name[: match.start()], match.group().lower()) if match else (name, "")


def find_reader(path: str) -> Reader | None:
    """Returns the reader for a file's suffix, or without a known suffix, for its signature. None if no image."""
    if suffix := split_suffix(path)[1]:
        return _READERS[suffix]
    if os.path.basename(path).upper() == "DICOMDIR":
        return None
    with open(path, "rb") as file:
        header = file.read(512)
    return next((reader for pattern, reader in _SIGNATURES.items() if re.match(pattern, header, re.DOTALL)), None)


def is_dicom(path: str) -> bool:
    """Whether a file is DICOM, by its suffix or its signature."""
    return find_reader(path) is read_dicom


def list_source_files(path: str) -> tuple[str, ...]:
    """Returns every file that `read_file(path)` reads: a series' files, or a file with its data files."""
    if isinstance(path, DicomSeries):
        return path.paths
    if not split_suffix(path)[1] and os.path.isdir(path):
        paths = sorted(entry.path for entry in os.scandir(path) if entry.is_file() and not entry.name.startswith("."))
        return tuple(filter(is_dicom, paths))
    return path, *list_data_files(path)


def read_file(path: str) -> Sample:
    """Reads a file, a `DicomSeries` or a directory that holds one series, with its values as stored.

    Raises:
        UserError: with the cause and the remedy. The caller adds the name.
    """
    with explain_failure():
        if isinstance(path, DicomSeries):
            return read_series(path.paths) if len(path.paths) > 1 else read_file(str(path))
        if not os.path.isfile(path):
            if os.path.isdir(path):
                return _read_series_directory(path)
            raise UserError("the file is missing; restore it or correct the path")
        reader = find_reader(path)
        if reader is None:
            raise UserError("its format is unknown; use PNG, JPEG, BMP, TIFF, DICOM, NIfTI, NRRD or MetaImage")
        return reader(path)


def _read_series_directory(directory: str) -> Sample:
    groups = group_dicom_series(list_source_files(os.path.join(directory, "")))
    if len(groups) == 1:
        return read_file(DicomSeries(groups[0]))
    if not groups:
        raise UserError("it is a directory without DICOM files; give the path of an image or of a series")
    smallest = min(groups, key=len)
    try:
        read_file(smallest[0])
    except UserError as error:
        raise UserError(f"{os.path.basename(smallest[0])}: {error}") from error
    raise UserError(
        f"its DICOM files form {len(groups)} stacks that differ in series, size or orientation, or repeat "
        f"positions (one starts with {os.path.basename(smallest[0])}); give each stack its own directory"
    )


def read_image(paths: Sequence[str]) -> Sample:
    """Reads one image from one path, or from a path for each channel, on the first channel's grid."""
    first, *others = (canonicalize_pixels(read_file(path)) for path in paths)
    if not others:
        return first
    channels = [first.pixels, *(align_to_image(other, first, role="channel") for other in others)]
    slice_count, height, width, _ = first.pixels.shape
    check_size(slice_count, height, width, sum(channel.shape[-1] for channel in channels))
    units = first.units if all(other.units == first.units for other in others) else "relative"
    return canonicalize_pixels(
        replace(first, pixels=np.concatenate(channels, axis=-1), units=units, padding_range=None)
    )
