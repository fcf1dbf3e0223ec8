import dataclasses
import itertools
import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from medsearch_jax.data import DataSchema, describe, find_inputs, from_arrays, load, render_preview_grid, write_mask
from medsearch_jax.errors import UserError

CODING = DataSchema("segmentation", ("background", "a", "b"), intensity="per_scan", mask_values=(0, 3, 9))


@pytest.mark.parametrize("spacing", [(1, 1.5, 2), (5, 1, 1.2), (1, 4, 1.2)])
def test_nifti_reads_alike_and_returns_to_its_grid_in_every_orientation(tmp_path, rng, spacing):
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = 7, -3, 11
    volume = nibabel.Nifti1Image(rng.choice(CODING.mask_values, (4, 5, 6)).astype(np.int16), affine)
    samples = []
    for axes, flips in itertools.product(itertools.permutations(range(3)), [(1, 1, 1), (-1, 1, -1), (1, -1, 1)]):
        stored = volume.as_reoriented(np.column_stack([axes, flips]))
        stored.header["descrip"] = stored.header["db_name"] = "Jane Doe"
        nibabel.save(stored, tmp_path / "x.nii")
        (item,) = find_inputs(tmp_path / "x.nii", CODING)
        samples.append(sample := item.read())
        classes = np.searchsorted(CODING.mask_values, sample.pixels[..., 0])
        written = nibabel.load(write_mask(tmp_path / "out", item, sample, classes, CODING))
        np.testing.assert_array_equal(written.dataobj, stored.dataobj)
        np.testing.assert_allclose(written.affine, stored.affine, atol=1e-5)
        np.testing.assert_array_equal(sample.pixels, samples[0].pixels)
        assert sample.spacing[0] == max(spacing) and b"Jane" not in written.header.binaryblock


def test_a_mask_on_another_grid_is_refused(tmp_path, noise):
    nibabel.save(nibabel.Nifti1Image(noise(6, 6, 6), np.diag([-1, 1, 1, 1])), tmp_path / "x.nii")
    nibabel.save(nibabel.Nifti1Image(noise(6, 6, 6) // 128, np.eye(4)), tmp_path / "x_mask.nii")
    with pytest.raises(UserError, match="another grid"):
        load(tmp_path)


def test_a_stack_gives_a_stack(tmp_path, save, noise):
    (item,) = find_inputs(save("x.tif", noise(5, 8, 8)), CODING)
    classes = noise(5, 8, 8) % 3
    for _ in range(2):
        path = write_mask(tmp_path / "out", item, item.read(), classes, CODING)
    np.testing.assert_array_equal(tifffile.imread(path), np.array([0, 3, 9])[classes])


@pytest.mark.parametrize(
    ("names", "stems"),
    [
        (["a/x.png", "b/y.1.png"], ["x", "y.1"]),
        (["top/a/x.png", "top/b/X.png"], ["a/x", "b/X"]),
        (["x.png", "x.tif", "x_png.png"], ["x_png_2", "x_tif", "x_png"]),
        (["../x.png", "x.png"], ["x_png", "x_png_2"]),
    ],
)
def test_stems_are_unique_and_stay_inside(tmp_path, names, stems):
    (tmp_path / "m.csv").write_text("\n".join(["image", *names]))
    assert [item.stem for item in find_inputs(tmp_path / "m.csv", CODING)] == stems


def test_only_earlier_predictions_are_replaced(tmp_path, save):
    files = [save("images/x.png"), save("truth/x.png")]
    before = [path.read_bytes() for path in files]
    (item,) = find_inputs(tmp_path / "images", CODING)
    classes = np.ones((1, 16, 16), np.uint8)
    for path in files:
        with pytest.raises(UserError, match="another --out"):
            write_mask(path.parent, item, item.read(), classes, CODING)
    assert [path.read_bytes() for path in files] == before
    write_mask(tmp_path / "out", item, item.read(), classes, CODING)
    with Image.open(write_mask(tmp_path / "out", item, item.read(), classes * 2, CODING)) as image:
        assert image.getextrema() == (9, 9)


def test_an_unsuitable_input_is_refused_by_name(save):
    (item,) = find_inputs(save("photo.png"), DataSchema("segmentation", intensity="hounsfield"))
    with pytest.raises(UserError, match=r"photo\.png: .*Hounsfield"):
        item.read()


def test_coding_summary_and_preview(noise):
    masks = np.zeros((10, 16, 16, 3), np.uint8)
    masks[:, :4] = 255, 0, 0
    data = from_arrays(noise(10, 16, 16), masks=masks)
    assert {DataSchema.from_json(json.loads(json.dumps(data.schema.to_json())))} == {data.schema}
    summary = json.loads(json.dumps(data.summary(), allow_nan=False))
    assert summary["class_share"] == {"background": 0.75, "foreground": 0.25}
    assert "train 7" in describe(summary) and "25.00%" in describe(summary)
    red, green, _ = np.moveaxis(np.asarray(render_preview_grid(data)).astype(int), -1, 0)
    assert (red[:40, 5:190] > green[:40, 5:190]).all() and (red[60:190] == green[60:190]).all()


def test_the_stored_keys_of_a_coding_are_fixed():
    assert sorted(CODING.to_json()) == [
        *("channels", "classes", "high", "hounsfield_channels", "ignore_value", "input_profile", "intensity"),
        *("label_column", "longer_side", "low", "mask_colours", "mask_reading", "mask_values", "mean"),
        *("merged_values", "multilabel", "normalization_scope", "resample_slices", "shape", "slice_plane"),
        *("slice_spacing", "spacing", "std", "task"),
    ]
    assert len(CODING.to_json()) == len(dataclasses.fields(DataSchema))


def test_the_demo_has_three_classes_in_blocks():
    data = load("demo")
    assert data.schema.classes == ("background", "grey matter", "white matter")
    assert set(data.split) == {"train", "val", "test", "unused"}
    brightness = [data.pixels[data.masks == k].mean() for k in range(3)]
    assert brightness == sorted(brightness)


def test_importing_loads_no_heavy_library():
    program = "import sys, medsearch_jax.data; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    heavy = {
        "jax",
        "absl",
        "sklearn",
        "scipy",
        "tensorflow_datasets",
        "pydicom",
        "nibabel",
        "nilearn",
        "SimpleITK",
        "tifffile",
    }
    assert not heavy & set(modules.stdout.split())
