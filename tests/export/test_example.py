"""The examples in docs/export.md, as printed, reproduce `predict`."""

import re
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

import medsearch_jax as ms
from medsearch_jax.genome import Builder, Conv, GlobalPool, UpConv
from tests.export.samples import make_model, make_pixels
from tests.fixtures.harness import read_table

PAGE = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
EXAMPLE = "\n".join(block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "def predict_" in block)

GRAY, COLOR = make_pixels(37, 45), make_pixels(37, 45, 3)
GRAY_16_BIT = GRAY.astype(np.uint16) * 11
FIXED = {"intensity": "fixed", "low": (0.0,), "high": (2800.0,), "mean": (1400.0,), "std": (300.0,)}
PER_SCAN = {"intensity": "per_scan", "low": (0.0,), "high": (1.0,), "mean": (0.5,), "std": (0.1,)}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(GRAY).save("scan.png")


def export_model(channel_count=1, segmentation=True, spatial_rank=2, **schema):
    build = Builder(channel_count, spatial_rank)
    x = build.add(Conv(4, stride=2), build.image)
    build.add(*((UpConv(3), x) if segmentation else (Conv(3, kernel=1), build.add(GlobalPool(), x))))
    model = make_model(build.genome(), mask_values=(0, 100, 255) if segmentation else (), **schema)
    ms.export_onnx(model, "model.onnx")
    return model


def run_example(function_name, path):
    exec(EXAMPLE, names := {})
    return names[function_name](path)


@pytest.mark.parametrize(
    ("name", "image", "channel_count", "schema"),
    [
        ("gray.png", GRAY, 1, {}),
        ("shrunk.png", GRAY, 1, {"longer_side": 28}),
        ("stretched.png", COLOR, 3, {"shape": (48, 20)}),
        ("gray.jpg", GRAY, 3, {}),
        ("color.jpg", COLOR, 1, {"spacing": (0.5, 0.5)}),
        ("enlarged.png", GRAY_16_BIT, 1, {"longer_side": 60, **FIXED}),
        ("per_scan.png", GRAY_16_BIT, 1, {"longer_side": 28, **PER_SCAN}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_image_example_gives_the_predicted_mask(name, image, channel_count, schema):
    Image.fromarray(image).save(name)
    (path,) = ms.predict_files(export_model(channel_count, **schema), name, "out", allow_mismatch=True)
    expected = np.asarray(Image.open(path))
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(run_example("predict_image", name), expected)


@pytest.mark.parametrize(
    "schema",
    [
        {"slice_plane": "axial", "spacing": (0.7, 0.6), **PER_SCAN},
        {"slice_plane": "sagittal", "spacing": (1.5, 0.503), **FIXED},
        {"slice_plane": "coronal", "normalization_scope": "slice", **PER_SCAN},
        {"normalization_scope": "file", **PER_SCAN},
        {"spatial_rank": 3, "spacing": (0.7, 0.6), "slice_spacing": 1.6, "resample_slices": True, **PER_SCAN},
        {"spatial_rank": 3, "spacing": (0.5, 0.9), "slice_spacing": 0.5, "resample_slices": True, **FIXED},
    ],
    ids=["axial", "sagittal", "coronal", "version 1", "3D, fewer slices", "3D, more slices"],
)
def test_volume_example_gives_the_predicted_volume(schema):
    affine = np.array([[0, 0, -0.9, 9], [0.5, 0, 0.02, -4], [0, -0.8, 0, 7], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(make_pixels(19, 14, 11).astype(np.int16) * 11, affine), "scan.nii.gz")
    (path,) = ms.predict_files(export_model(**schema), "scan.nii.gz", "out")
    actual, expected = run_example("predict_volume", "scan.nii.gz"), nibabel.load(path)
    assert len(np.unique(expected.dataobj)) > 1
    np.testing.assert_array_equal(actual.dataobj, expected.dataobj)
    np.testing.assert_array_equal(actual.affine, expected.affine)


def test_example_gives_a_classifiers_probabilities_without_jax():
    (path,) = ms.predict_files(export_model(segmentation=False), "scan.png", "out")
    script = f"import sys; sys.modules.update(jax=None, medsearch_jax=None)\n{EXAMPLE}\nnp.save('actual.npy', mask)"
    subprocess.run([sys.executable, "-c", script], check=True)
    (row,) = read_table(path)
    np.testing.assert_allclose(np.load("actual.npy"), [float(row[name]) for name in "abc"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("slice_count", [4, 12])
def test_example_gives_a_3d_classifiers_probabilities(slice_count):
    volume = make_pixels(slice_count, 19, 14, 1)
    (expected,) = export_model(segmentation=False, spatial_rank=3).predict([volume])
    np.testing.assert_allclose(run_example("predict_slices", volume), [expected], rtol=0, atol=1e-5)
