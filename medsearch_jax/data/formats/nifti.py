"""NIfTI volumes."""

import gzip
import io
import math
from dataclasses import replace
from typing import Any

import numpy as np

from medsearch_jax.data.formats.geometry import Geometry
from medsearch_jax.data.formats.sample import Sample, check_size, make_oriented_sample

_MILLIMETRES_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def read_nifti(path: str) -> Sample:
    """Reads a volume in the default orientation. A fourth axis becomes channels."""
    import nibabel

    with (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as file:
        is_version_2 = nibabel.Nifti2Header.may_contain_header(file.read(nibabel.Nifti2Header.sizeof_hdr))
        image_class: Any = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
        image = image_class.from_file_map(image_class.make_file_map({"image": file}), mmap=False)
        shape = (*image.shape, 1, 1)[:3]
        check_size(shape[2], shape[0], shape[1], math.prod(image.shape[3:]))
        voxels = np.asanyarray(image.dataobj)
        file.seek(0, io.SEEK_END)  # gzip verifies its checksum only at the end of the stream.
    if voxels.dtype.names:
        voxels = np.stack([voxels[name] for name in voxels.dtype.names[:3]], -1)
    affine = image.affine.copy()
    affine[:3] *= _MILLIMETRES_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    sample = make_oriented_sample(voxels.reshape(*shape, -1), Geometry("nifti", shape, affine, header=image.header))
    is_scaled = image.get_data_dtype().kind in "iu" and voxels.dtype.kind == "f"
    return replace(sample, quantization_step=abs(float(image.dataobj.slope))) if is_scaled else sample


def encode_nifti(voxels: np.ndarray, geometry: Geometry, description: str) -> bytes:
    """Encodes voxels in the file layout of a NIfTI file or a DICOM series as uncompressed NIfTI.

    Of a NIfTI header only the geometry is copied, since other fields may name the patient.
    """
    import nibabel

    source = geometry.header
    if source is None:
        assert geometry.file_affine is not None
        image = nibabel.Nifti1Image(voxels.T, geometry.file_affine[:, [2, 1, 0, 3]])
    else:
        image = nibabel.Nifti1Image(voxels.reshape(source.get_data_shape()[:3]), None)
    header: Any = image.header
    if source is not None:
        header.set_qform(*source.get_qform(coded=True))
        header.set_sform(*source.get_sform(coded=True))
        header.set_zooms(source.get_zooms()[: image.ndim])
    header.set_xyzt_units("mm" if source is None else source.get_xyzt_units()[0])
    header["descrip"] = description
    return image.to_bytes()
