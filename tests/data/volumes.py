"""Writes one volume in any format, from [x, y, z] voxels and their RAS affine, without the package's own code."""

import nibabel
import numpy as np
import pydicom
import SimpleITK

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def make_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=16, **tags):
    dataset = make_dataset(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, bits)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_volume(path, voxels, affine, slice_coordinates=None, **tags):
    """A path without a suffix becomes a DICOM series, and .dcm a multi-frame file. Both hold shuffled slices."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lps = RAS_TO_LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    if ".nii" in path.suffixes:
        nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    elif path.suffix in ("", ".dcm"):
        coordinates = range(voxels.shape[2]) if slice_coordinates is None else slice_coordinates
        positions = [np.round(lps @ (0, 0, z, 1), 6)[:3].tolist() for z in coordinates]
        orientation = {"ImageOrientationPatient": np.round(lps[:3, :2] / spacing[:2], 8).T.ravel().tolist()}
        measures = {"PixelSpacing": np.round(spacing[1::-1], 6).tolist(), "SliceThickness": 9}
        _write_dicom_volume(path, voxels.T, positions, orientation, measures, {"Modality": "MR"} | tags)
    else:
        image = SimpleITK.GetImageFromArray(voxels.T)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(lps[:3, 3].tolist())
        image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
        SimpleITK.WriteImage(image, path)
    return path


def _write_dicom_volume(path, frames, positions, orientation, measures, tags):
    order = np.random.default_rng(1).permutation(len(frames))
    if not path.suffix:
        for number, index in enumerate(order):
            slice_tags = {"SeriesInstanceUID": "1.2.3", "ImagePositionPatient": positions[index]}
            write_dicom(path / f"{number}.dcm", frames[index], **slice_tags | orientation | measures | tags)
        return
    shared = make_dataset(
        PlaneOrientationSequence=[make_dataset(**orientation)], PixelMeasuresSequence=[make_dataset(**measures)]
    )
    groups = [make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=positions[i])]) for i in order]
    write_dicom(
        path, frames[order], SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=groups, **tags
    )
