"""From files and arrays to predictions, with a hand-set network that labels each pixel by its intensity."""

import dataclasses
import tracemalloc

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from PIL import Image

from medsearch_jax.api.prediction import predict_files
from medsearch_jax.data import DataOptions, DataSchema, Sample, load, resize
from medsearch_jax.data.formats.provenance import is_prediction
from medsearch_jax.data.formats.readers import read_image
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Builder, Conv
from medsearch_jax.model import Model, inference, make_variable_template
from tests.data.volumes import write_dicom, write_volume
from tests.model.samples import build_genome_with_every_op, make_perturbed_variables, sample_normal

AFFINE = nibabel.affines.from_matvec(np.array([[0, 0.5, 0], [-0.5, 0, 0], [0, 0, -3]]), (7, -3, 11))


def make_model(class_count=3, **fields):
    """Predicts the class k whose intensity 100 * k is closest."""
    build, levels = Builder(1), np.arange(class_count, dtype=np.float32)
    build.add(Conv(class_count, kernel=1, bias=True), build.image)
    genome = build.genome()
    variables = make_variable_template(genome)
    (weights,) = variables["params"].values()
    weights.update(kernel=2 * levels.reshape(1, 1, 1, -1), bias=-(levels**2))
    names = tuple(map(str, range(class_count)))
    schema = DataSchema("segmentation", names, intensity="fixed", high=(100.0 * class_count,), std=(100.0,))
    return Model(
        genome, variables, dataclasses.replace(schema, mask_values=tuple(range(class_count)), **fields), (8, 8)
    )


@pytest.fixture(scope="module")
def model():
    return make_model(spacing=(1.0, 1.0), slice_plane="axial")


@pytest.fixture
def truth():
    """[x, y, z] classes in bands that differ between slices, and whose edges lie on the 1 mm grid."""
    truth = np.zeros((32, 24, 4), np.uint8)
    for z in range(4):
        truth[4 + 2 * z :, :, z], truth[20 + 2 * z :, :, z] = 1, 2
    return truth


def write_image(path, truth, *arguments):
    return write_volume(path, truth * np.int16(100), AFFINE, *arguments)


@pytest.mark.parametrize(
    ("name", "output_name"),
    [("x.nii", "x.nii.gz"), ("x.nrrd", "x.nrrd"), ("x.mha", "x.mha"), ("x.mhd", "x.mha"), ("x", "x.nii.gz")],
)
def test_a_prediction_lies_on_the_grid_of_its_input(tmp_path, model, truth, name, output_name):
    paths = predict_files(model, write_image(tmp_path / name, truth), tmp_path / "out")
    assert paths == [tmp_path / "out" / output_name] and is_prediction(paths[0])
    expected = SimpleITK.ReadImage(write_volume(tmp_path / "truth.nrrd", truth, AFFINE))
    actual = SimpleITK.ReadImage(paths[0])
    if name == "x":  # A series has no stored slice order.
        actual, expected = (SimpleITK.DICOMOrient(image) for image in (actual, expected))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(actual), SimpleITK.GetArrayFromImage(expected))
    for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(actual, getter)(), getattr(expected, getter)(), atol=1e-5)


def test_dicom_files_give_rasters_in_their_stored_order(tmp_path, model, truth):
    tags = {"ImageOrientationPatient": [0, -1, 0, -1, 0, 0], "PixelSpacing": [0.5, 0.5]}
    write_image(tmp_path / "in/frames.dcm", truth)
    write_dicom(tmp_path / "in/slice.dcm", truth[..., 0] * np.int16(100), **tags)
    predict_files(model, tmp_path / "in", tmp_path / "out")
    stored = pydicom.dcmread(tmp_path / "in/frames.dcm").pixel_array
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/frames.tif"), stored // 100)
    with Image.open(tmp_path / "out/slice.png") as mask:
        np.testing.assert_array_equal(mask, truth[..., 0])


def test_an_uneven_series_also_gets_a_mask_at_true_positions(tmp_path, model, truth):
    predict_files(model, write_image(tmp_path / "x", truth, [0, 1, 2, 5]), tmp_path / "out")
    expected = read_image([str(write_volume(tmp_path / "truth.nii", truth[..., [0, 1, 2, 2, 3, 3]], AFFINE))])
    actual = read_image([str(tmp_path / "out/x.equidistant.nii.gz")])
    np.testing.assert_array_equal(actual.pixels, expected.pixels)
    np.testing.assert_allclose(actual.geometry.affine, expected.geometry.affine, atol=1e-5)
    assert nibabel.load(tmp_path / "out/x.nii.gz").shape == truth.shape


@pytest.mark.parametrize("slice_spacing", [None, 6.0, 2.0])
def test_scored_masks_equal_written_masks(tmp_path, slice_spacing):
    model = make_model(spacing=(0.8, 1.3), slice_spacing=slice_spacing, resample_slices=bool(slice_spacing))
    truth = np.random.default_rng(0).integers(0, 3, (16, 12, 4), dtype=np.uint8)
    write_image(tmp_path / "data/images/x.nii", truth)
    write_volume(tmp_path / "data/masks/x.nii", truth, AFFINE)
    data = load(tmp_path / "data", DataOptions(), reference_schema=model.schema)
    (path,) = predict_files(model, tmp_path / "data/images", tmp_path / "out")
    _, indices, truths, predictions = zip(*model.predict_rows(data, range(len(data))), strict=True)
    assert indices == (0, 1, 2, 3)
    np.testing.assert_array_equal(predictions, read_image([str(path)]).pixels[..., 0])
    np.testing.assert_array_equal(truths, read_image([str(tmp_path / "data/masks/x.nii")]).pixels[..., 0])


@pytest.mark.parametrize("name", ["x.nii", "x.nrrd", "x.tif", "x.png"])
def test_an_edited_prediction_is_kept_and_becomes_ground_truth(tmp_path, model, truth, name):
    for directory in ("a", "b"):
        (tmp_path / "in").mkdir(exist_ok=True)
        if name == "x.png":
            Image.fromarray(truth[..., 0] * 100).save(tmp_path / "in" / (directory + name))
        else:
            write_image(tmp_path / "in" / (directory + name), truth)
    predict_files(model, tmp_path / "in", tmp_path / "out")
    edited, untouched = predict_files(model, tmp_path / "in", tmp_path / "out")
    if name == "x.nii":
        volume = nibabel.load(edited)
        nibabel.save(nibabel.Nifti1Image(2 - np.asarray(volume.dataobj), volume.affine, volume.header), edited)
    elif name == "x.nrrd":
        image = SimpleITK.ReadImage(edited)
        image[0, 0, 0] = 2
        SimpleITK.WriteImage(image, edited)
    elif name == "x.tif":
        with tifffile.TiffFile(edited) as file:
            pixels, software = file.asarray(), file.pages[0].software
        tifffile.imwrite(edited, 2 - pixels, photometric="minisblack", software=software)
    else:
        with Image.open(edited) as image:
            image.rotate(180).save(edited)
    content = edited.read_bytes()
    untouched.unlink()
    with pytest.raises(UserError, match=r"1 of 2 inputs.*\n.*ax\..* so it is kept"):
        predict_files(model, tmp_path / "in", tmp_path / "out")
    assert (edited.read_bytes(), is_prediction(edited), is_prediction(untouched)) == (content, False, True)


def test_a_manifest_cannot_name_a_prediction_as_ground_truth(tmp_path, model, truth):
    predict_files(model, write_image(tmp_path / "x.nii", truth), tmp_path / "out")
    (tmp_path / "manifest.csv").write_text("image,mask\nx.nii,out/x.nii.gz\n")
    with pytest.raises(UserError, match="prediction"):
        load(tmp_path / "manifest.csv", reference_schema=model.schema)


def test_an_edited_table_is_kept(tmp_path):
    genome = build_genome_with_every_op(1, 1, grid=1)
    classifier = Model(
        genome, make_perturbed_variables(genome), DataSchema("classification", ("no", "yes")), (8, 8), (0.5,)
    )
    Image.new("L", (8, 8)).save(tmp_path / "x.png")
    for _ in range(2):
        (path,) = predict_files(classifier, tmp_path / "x.png", tmp_path / "out")
    path.write_text(content := path.read_text().replace("x.png", "checked.png"))
    with pytest.raises(UserError, match="so it is kept"):
        predict_files(classifier, tmp_path / "x.png", tmp_path / "out")
    assert path.read_text() == content


def test_a_mismatched_file_is_refused_unless_allowed(tmp_path, model, truth):
    write_image(tmp_path / "in/good.nii", truth)
    write_volume(tmp_path / "in/scaled.nii", truth * np.int16(16000), AFFINE)
    with pytest.raises(UserError, match=r"scaled\.nii: .*--allow_mismatch"):
        predict_files(model, tmp_path / "in", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.nii.gz"]
    assert len(predict_files(model, tmp_path / "in", tmp_path / "out", allow_mismatch=True)) == 2


def test_ignored_files_are_reported(tmp_path, model, truth):
    write_image(tmp_path / "in/x.nii", truth)
    (tmp_path / "in/notes.txt").write_text("text")
    notes = []
    predict_files(model, tmp_path / "in", tmp_path / "out", say=notes.append)
    assert len(notes) == 1 and "(.txt): 1" in notes[0]


def test_arrays_are_resampled_from_the_given_spacing(model):
    stripes = np.tile(np.uint8([0, 2]), (8, 8))
    np.testing.assert_array_equal(model.predict([stripes * 100])[0], stripes)
    np.testing.assert_array_equal(model.predict([stripes * 100], spacing=(1, 0.25))[0], stripes)
    np.testing.assert_array_equal(model.predict([stripes * 100], spacing=(0.25, 1))[0], np.ones_like(stripes))
    assert model.predict([np.stack([stripes * 100] * 3)[..., None]])[0].shape == (3, 8, 16)
    with pytest.raises(UserError, match=r"spacing must be .* got \(1, 0\)"):
        model.predict([stripes], spacing=(1, 0))


def test_version_1_models_see_dicom_as_it_is_stored(tmp_path, truth):
    schema = DataSchema.from_json({"task": "segmentation", "intensity": "per_scan"})
    voxels = (truth + 1) * np.arange(1, 5, dtype=np.int16)
    pixels = schema.prepare(read_image([str(write_volume(tmp_path / "x", voxels, AFFINE))]))
    np.testing.assert_allclose(pixels[..., 0], truth.T[::-1] / 2, atol=1e-6)


@pytest.mark.parametrize("shape", [(413, 19), (150, 9), (900, 41)])
def test_tiled_decoding_equals_resizing_the_whole_image(monkeypatch, shape):
    monkeypatch.setattr(inference, "TILE_SIDE", 32)
    genome = build_genome_with_every_op(1, 3)
    schema = DataSchema("segmentation", ("a", "b", "c"), intensity="per_scan", shape=(413, 19))
    model, image = Model(genome, make_perturbed_variables(genome), schema, (8, 8)), sample_normal(*shape, 1)
    (probabilities,) = model.probabilities(schema.prepare(Sample(image[None])))
    resized, (mask,) = resize(probabilities, shape), model.predict([image])
    np.testing.assert_allclose(np.take_along_axis(resized, mask[..., None], -1)[..., 0], resized.max(-1), atol=1e-5)


@pytest.mark.parametrize("longer_side", [None, 64])
def test_memory_does_not_grow_with_pixels_times_classes(longer_side):
    model, image = make_model(32, longer_side=longer_side), np.full((1500, 1500), 3100, np.uint16)
    tracemalloc.start()
    (mask,) = model.predict([image])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (mask == 31).all() and peak_bytes < 32 * image.size  # The probabilities alone take 128 bytes a pixel.
