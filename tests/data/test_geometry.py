"""One scan gives one network input in every format and orientation, and masks meet it in physical space."""

import pickle

import nibabel
import numpy as np
import pytest
import SimpleITK

from medsearch_jax.data import DataOptions, load
from medsearch_jax.data.formats.alignment import align_to_image
from medsearch_jax.data.formats.readers import read_file, read_image
from medsearch_jax.data.formats.series import DicomSeries, group_dicom_series
from medsearch_jax.errors import UserError
from tests.data.volumes import write_dicom, write_volume

NAMES = ["x.nii.gz", "x.nrrd", "x.nhdr", "x.mha", "x.mhd", "x.dcm", "x"]
ORIENTATIONS = [[[0, 1], [1, 1], [2, 1]], [[1, -1], [0, 1], [2, -1]], [[2, 1], [0, -1], [1, -1]]]
AFFINE = nibabel.affines.from_matvec(np.diag([1.0, 1.5, 2.0]), (7, -3, 11))


@pytest.fixture
def voxels(rng):
    return rng.integers(0, 900, (8, 6, 5), dtype=np.int16)


def write_reoriented(path, voxels, affine, orientation):
    volume = nibabel.Nifti1Image(voxels, affine).as_reoriented(orientation)
    return str(write_volume(path, np.asarray(volume.dataobj), volume.affine))


def to_axial(voxels):
    """RAS voxels as (superior, posterior, left)."""
    return voxels[::-1, ::-1].T


def write_data_set(directory, spacings, rng, extent=(24, 24, 12)):
    """Volumes that hold a box from 6 to 18 mm in plane, whatever their spacing."""
    for index, spacing in enumerate(spacings):
        x, y, _ = np.meshgrid(*(np.arange(s / 2, e, s) for s, e in zip(spacing, extent, strict=True)), indexing="ij")
        mask = ((abs(x - 12) < 6) & (abs(y - 12) < 6)).astype(np.uint8)
        image = (rng.normal(100, 5, mask.shape) + 500.0 * mask).astype(np.int16)
        write_volume(directory / f"images/{index}.nii", image, np.diag([*spacing, 1.0]))
        write_volume(directory / f"masks/{index}.nii", mask, np.diag([*spacing, 1.0]))
    return directory


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("name", NAMES)
def test_every_format_and_orientation_gives_one_sample(tmp_path, voxels, name, orientation):
    sample = read_image([write_reoriented(tmp_path / name, voxels, AFFINE, orientation)])
    np.testing.assert_array_equal(sample.pixels[..., 0], to_axial(voxels), strict=True)
    assert (sample.spacing, sample.units) == ((2, 1.5, 1), "relative")
    np.testing.assert_allclose(sample.geometry.affine @ (0, 5, 7, 1), (7, -3, 11, 1), atol=1e-5)


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz"])
def test_nifti_2_is_read(tmp_path, voxels, name):
    nibabel.save(nibabel.Nifti2Image(voxels, AFFINE), tmp_path / name)
    np.testing.assert_array_equal(read_image([str(tmp_path / name)]).pixels[..., 0], to_axial(voxels))


@pytest.mark.parametrize("orientation", ORIENTATIONS[1:])
@pytest.mark.parametrize("name", ["x.nii", "x.nrrd", "x.dcm", "x"])
def test_a_mask_in_another_format_and_orientation_is_aligned(tmp_path, voxels, name, orientation):
    image = read_image([write_reoriented(tmp_path / name, voxels, AFFINE, orientation)])
    mask = read_file(str(write_volume(tmp_path / "mask.mha", voxels % 3, AFFINE)))
    np.testing.assert_array_equal(align_to_image(mask, image, "mask"), image.pixels % 3)


@pytest.mark.parametrize("form", ["cropped", "finer", "padded"])
def test_a_mask_on_another_grid_is_resampled(tmp_path, voxels, form):
    truth = np.zeros_like(voxels)
    truth[2:6, 1:4, 1:3] = voxels[2:6, 1:4, 1:3] % 3
    stored, scale, offset = {
        "cropped": (truth[2:6, 1:4, 1:3], (1, 1, 1), (2, 1, 1)),
        "finer": (truth.repeat(2, 0).repeat(2, 1), (0.5, 0.5, 1), (-0.25, -0.25, 0)),
        "padded": (np.pad(truth, 2), (1, 1, 1), (-2, -2, -2)),
    }[form]
    mask = write_volume(tmp_path / "mask.nrrd", stored, AFFINE @ nibabel.affines.from_matvec(np.diag(scale), offset))
    image = read_image([str(write_volume(tmp_path / "x.nii", voxels, AFFINE))])
    np.testing.assert_array_equal(align_to_image(read_file(str(mask)), image, "mask")[..., 0], to_axial(truth))


@pytest.mark.parametrize("affine", [np.eye(4), np.diag([1, 1.5, 2, 1]), AFFINE @ np.diag([-1, 1, 1, 1])])
def test_a_mask_with_a_wrong_header_is_refused(tmp_path, voxels, affine):
    image = read_image([str(write_volume(tmp_path / "x.nii", voxels, AFFINE))])
    with pytest.raises(UserError, match="another grid"):
        align_to_image(read_file(str(write_volume(tmp_path / "mask.nii", voxels % 2, affine))), image, "mask")


def test_a_png_mask_follows_the_stored_pixels_of_a_dicom_slice(tmp_path, save, noise):
    stored = noise(6, 8)
    tags = {"ImageOrientationPatient": [0, -1, 0, -1, 0, 0], "PixelSpacing": [1, 2]}
    image = read_image([str(write_dicom(tmp_path / "x.dcm", stored, bits=8, **tags))])
    np.testing.assert_array_equal(image.pixels[0, ..., 0], stored[::-1, ::-1].T)
    assert image.spacing[1:] == (2, 1)
    np.testing.assert_array_equal(align_to_image(read_file(str(save("mask.png", stored))), image, "mask"), image.pixels)


def test_a_tilted_uneven_series_keeps_the_position_of_each_slice(tmp_path, voxels):
    affine = nibabel.affines.from_matvec(np.array([[-1, 0, 0], [0, -0.8, 0], [0, -0.6, 1]]), (5, 5, 5))
    coordinates = [0, 3, 6, 12, 18]
    image = read_image([str(write_volume(tmp_path / "x", voxels, affine, coordinates))])
    np.testing.assert_array_equal(image.pixels[..., 0], voxels.T)
    np.testing.assert_allclose(image.spacing, (4.5 * 0.8, 1, 1))
    np.testing.assert_allclose(image.geometry.compute_slice_origins(), [(5, 5, 5 + z) for z in coordinates])
    heights = np.broadcast_to(np.arange(19, dtype=np.uint8), (8, 6, 19))
    mask = read_file(str(write_volume(tmp_path / "mask.nii", heights.copy(), affine)))
    assert align_to_image(mask, image, "mask")[:, 2, 2, 0].tolist() == coordinates
    # As an ITK-based viewer saves an annotation: one slice for each file, on an orthogonal and even grid.
    affine[:3, 2] = np.array([0, -0.6, 0.8]) * 4.5
    mask = read_file(str(write_volume(tmp_path / "mask.nrrd", voxels % 2, affine)))
    np.testing.assert_array_equal(align_to_image(mask, image, "mask"), image.pixels % 2)


def test_the_real_series_is_sorted_with_its_tilt_and_gaps(shared_data):
    sample = read_image([str(shared_data / "formats/ct_series")])
    gaps = np.diff(sample.geometry.compute_slice_origins()[:, 2])
    assert (sample.pixels.shape, sample.units) == ((28, 512, 512, 1), "hounsfield")
    np.testing.assert_allclose(gaps, [4.22] * 13 + [1.14] + [7.38] * 13, atol=1e-4)
    assert sample.spacing[0] == pytest.approx(gaps.mean() * np.cos(np.radians(18.5)), abs=1e-3)


def test_files_are_grouped_into_stacks_by_their_headers(tmp_path, noise):
    axial, sagittal = [1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1]
    headers = [("1.1", axial, z) for z in (0, 1, 2, 0, 1, 2)] + [("1.1", sagittal, 0), ("1.2", axial, 5)]
    for number, (series, orientation, z) in enumerate([*headers, ("1.2", axial, 4)]):
        tags = {"SeriesInstanceUID": series, "ImageOrientationPatient": orientation, "ImagePositionPatient": [0, 0, z]}
        write_dicom(tmp_path / str(number), noise(), bits=8, InstanceNumber=number, **tags)
    write_dicom(tmp_path / "9", noise(), bits=8, SeriesInstanceUID="1.2")
    paths = [str(tmp_path / str(number)) for number in range(10)]
    groups = group_dicom_series(paths)
    assert [[paths.index(path) for path in group] for group in groups] == [[0, 1, 2], [3, 4, 5], [6], [7, 8], [9]]
    assert len(read_file(pickle.loads(pickle.dumps(DicomSeries(groups[3])))).pixels) == 2
    with pytest.raises(UserError, match="form 5 stacks"):
        read_file(str(tmp_path))


@pytest.mark.parametrize("kept_fraction", [0.02, 0.9])
@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz", "x.nrrd", "x.mha", "x.dcm", "x.tif"])
def test_a_truncated_volume_gives_one_message(tmp_path, rng, capfd, caplog, recwarn, name, kept_fraction):
    path = write_volume(tmp_path / name, rng.integers(0, 900, (32, 32, 4), dtype=np.int16), AFFINE)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    capfd.readouterr()
    with pytest.raises(UserError, match="truncated") as error:
        read_image([str(path)])
    assert "\n" not in str(error.value)
    assert (capfd.readouterr().err, caplog.text, [str(warning.message) for warning in recwarn]) == ("", "", [])


@pytest.mark.parametrize("name", ["x.nii.gz", "x.nrrd", "x.mha"])
def test_corrupt_compressed_data_is_refused(tmp_path, rng, name):
    voxels, path = rng.integers(0, 900, (6, 32, 32), dtype=np.int16), tmp_path / name
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels), path, useCompression=True)
    np.testing.assert_array_equal(read_image([str(path)]).pixels[..., 0], voxels)
    content = path.read_bytes()
    path.write_bytes(content[:4000] + bytes(40) + content[4040:])
    with pytest.raises(UserError, match="cannot be decoded"):
        read_image([str(path)])


def test_volumes_are_resampled_in_plane_to_the_median_spacing(tmp_path, rng):
    spacings = [(1, 1, 3), (0.5, 0.5, 3), (1.005, 1, 4), (2, 1.5, 2), (1, 1, 3)]
    data = load(write_data_set(tmp_path, spacings, rng), DataOptions(intensity="fixed"))
    assert (data.schema.describe_spacing(), data.schema.slice_plane) == ([1, 1, 3], "axial")
    assert np.bincount(data.scans).tolist() == [4, 4, 3, 6, 4] and (data.shapes == 24).all()
    for row in range(len(data)):
        np.testing.assert_array_equal(data.mask(row)[7:-7], np.pad(np.ones((10, 12)), ((0, 0), (6, 6))))
        assert np.mean((data.image(row)[..., 0] > 350) != data.mask(row)) < 0.01
    assert data.native_mask(4).shape == (48, 48) and data.spacing[4].tolist() == [3, 0.5, 0.5]
    np.testing.assert_array_equal(data.image(8), read_image([str(tmp_path / "images/2.nii")]).pixels[0])


@pytest.mark.parametrize(
    ("spacing", "shape"), [((2, 3), (4, 8, 12)), ((2, 3, 6), (2, 8, 12)), ((1, 1, 1), (12, 24, 24))]
)
def test_the_spacing_option_sets_the_grid(tmp_path, rng, spacing, shape):
    data = load(write_data_set(tmp_path, [(1, 1, 3)] * 4, rng), DataOptions(spacing=spacing))
    assert (len(data) // 4, *data.shapes[0]) == shape
    native = [item for row in range(shape[0]) for item in data.iterate_native_masks(row)]
    assert [(index, mask.shape, mask.sum()) for index, mask in native] == [(k, (24, 24), 144) for k in range(4)]


def test_a_model_slices_every_volume_in_its_own_plane(tmp_path, rng):
    schema = load(write_data_set(tmp_path / "train", [(1, 1, 1)] * 4, rng)).schema
    data = load(write_data_set(tmp_path / "new", [(3, 1, 1)], rng), reference_schema=schema)
    assert (len(data), *data.shapes[0], *data.native_mask(0).shape) == (12, 24, 24, 24, 8)


def test_the_spacing_option_needs_a_spacing_to_apply_to(tmp_path, save, disc):
    for index in range(4):
        save(f"images/{index}.png")
        save(f"masks/{index}.png", disc())
    with pytest.raises(UserError, match=r"0\.png has no pixel spacing"):
        load(tmp_path, DataOptions(spacing=(1, 1)))


def test_a_spacing_in_the_wrong_unit_is_refused(tmp_path, rng):
    write_data_set(tmp_path, [(1, 1, 3)] * 4, rng)
    write_data_set(tmp_path, [(1000, 1000, 3000)], rng, extent=(24000, 24000, 12000))
    with pytest.raises(UserError, match=r"0\.nii differs from the median by a factor of 1000"):
        load(tmp_path)
