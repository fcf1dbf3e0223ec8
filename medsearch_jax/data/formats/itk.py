"""NRRD and MetaImage volumes, through SimpleITK."""

import math
import os
import re
import tempfile
import zlib
from pathlib import Path

import numpy as np

from medsearch_jax.data.formats.geometry import LPS_TO_RAS, Geometry
from medsearch_jax.data.formats.sample import Sample, check_size, make_oriented_sample
from medsearch_jax.errors import UserError

_HEADER_BYTES = 2**16
_IMAGE_IO = {"nrrd": "NrrdImageIO", "metaimage": "MetaImageIO"}
_GZIP_ENCODING = re.compile(rb"^encoding: *(?:gzip|gz)\b", re.MULTILINE)
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)[ \t]*(.*?)\s*?\n", re.MULTILINE)


def read_nrrd(path: str) -> Sample:
    """Reads a .nrrd or .nhdr file in the default orientation."""
    sample, header = _read_volume(path, "nrrd"), _read_header(path)
    header_end = re.search(rb"\r?\n\r?\n", header)
    if (
        header_end
        and _GZIP_ENCODING.search(header, 0, header_end.end())
        and not _DATA_FILE.search(header[: header_end.end()])
    ):
        _verify_compressed_stream(path, header_end.end())
    return sample


def read_metaimage(path: str) -> Sample:
    """Reads a .mha or .mhd file in the default orientation."""
    _check_metaimage_data(path)
    return _read_volume(path, "metaimage")


def _read_volume(path: str, file_format: str) -> Sample:
    """Vector components and a fourth axis become channels."""
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(_IMAGE_IO[file_format])
    reader.SetFileName(path)
    try:
        reader.ReadImageInformation()
        size = reader.GetSize()
        shape = (*size, 1)[2], size[1], size[0]
        check_size(*shape, reader.GetNumberOfComponents() * math.prod(size[3:]))
        voxels = SimpleITK.GetArrayFromImage(reader.Execute())
    except RuntimeError as error:  # The cause is the last line; the others locate it in ITK's source.
        raise ValueError(str(error).strip().splitlines()[-1]) from error
    voxels = np.moveaxis(voxels.reshape(math.prod(size[3:]), *shape, -1), 0, 3).reshape(*shape, -1)
    rank = min(len(size), 3)
    spacing, origin = reader.GetSpacing()[:rank], reader.GetOrigin()[:rank]
    direction = np.reshape(reader.GetDirection(), (len(size), len(size)))[:rank, :rank]
    affine = np.eye(4)
    affine[:rank, :rank], affine[:rank, 3] = direction * spacing, origin
    file_affine = (LPS_TO_RAS @ affine)[:, [2, 1, 0, 3]]
    return make_oriented_sample(voxels, Geometry(file_format, shape, file_affine, header=(spacing, origin, direction)))


def encode_itk(voxels: np.ndarray, geometry: Geometry, suffix: str, description: str) -> bytes:
    """Encodes voxels in the file layout of `geometry` as a compressed .nrrd or .mha file."""
    import SimpleITK

    spacing, origin, direction = geometry.header
    image = SimpleITK.GetImageFromArray(voxels if len(spacing) == 3 else voxels[0], isVector=False)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction.ravel().tolist())
    image.SetMetaData("Software", description)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mask" + suffix)
        SimpleITK.WriteImage(image, path, useCompression=True)
        return path.read_bytes()


def list_data_files(path: str) -> tuple[str, ...]:
    """The files that hold the voxels of a .mhd or .nhdr header; () for any other file."""
    if not path.lower().endswith((".mhd", ".nhdr")) or not os.path.isfile(path):
        return ()
    match = _DATA_FILE.search(_read_header(path))
    if match is None or match[1].upper() == b"LOCAL":
        return ()
    return (os.path.join(os.path.dirname(path), os.fsdecode(match[1])),)


def _read_header(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_HEADER_BYTES) + b"\n"


def _check_metaimage_data(path: str) -> None:
    """MetaIO prints its own errors to stderr, and returns uninitialized voxels for corrupt compressed data."""
    header = _read_header(path)
    match = _DATA_FILE.search(header)
    if match is None:
        raise UserError("its MetaImage header has no ElementDataFile, and may be truncated; replace it")
    if match[1].upper().startswith(b"LIST") or b"%" in match[1]:
        return
    fields = dict(re.findall(r"(\w+)\s*=[ \t]*(.*?)\s*\n", header[: match.start()].decode("latin-1")))
    is_local = match[1].upper() == b"LOCAL"
    data_path = path if is_local else os.path.join(os.path.dirname(path), os.fsdecode(match[1]))
    if not os.path.isfile(data_path):
        raise UserError(f"its data file {os.path.basename(data_path)} is missing; restore it")
    if is_compressed := fields.get("CompressedData", "").lower() == "true":
        expected_bytes = int(fields.get("CompressedDataSize", 0))
    else:
        type_name = fields.get("ElementType", "")
        item_bytes = {"CHAR": 1, "SHORT": 2, "DOUBLE": 8, "LONG_LONG": 8}.get(
            re.sub("^MET_U?|_ARRAY", "", type_name), 4
        )
        value_count = math.prod(map(int, fields["DimSize"].split())) * int(fields.get("ElementNumberOfChannels", 1))
        expected_bytes = value_count * item_bytes if fields.get("BinaryData", "").lower() != "false" else 0
    actual_bytes = os.path.getsize(data_path) - (match.end() if is_local else 0)
    if actual_bytes < expected_bytes:
        raise UserError(f"it is truncated: it has {actual_bytes:,} of {expected_bytes:,} data bytes; replace it")
    if is_compressed:
        _verify_compressed_stream(data_path, match.end() if is_local else 0)


def _verify_compressed_stream(path: str, offset: int) -> None:
    """Raises zlib.error if the zlib or gzip stream at `offset` fails its checksum, which ITK does not check."""
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    with open(path, "rb") as file:
        file.seek(offset)
        while not decompressor.eof and (chunk := file.read(_HEADER_BYTES)):
            decompressor.decompress(chunk)
    if not decompressor.eof:
        raise zlib.error("the compressed data ends early")
