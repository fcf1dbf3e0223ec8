"""The exported file's content, and when export is rejected."""

import dataclasses
import errno
import os

import jax
import numpy as np
import onnx
import pytest

from medsearch_jax.atomic import append_checksum
from medsearch_jax.errors import UserError
from medsearch_jax.export import export_onnx
from medsearch_jax.genome import Activation, Builder, Conv, GlobalPool, Op
from medsearch_jax.model import make_variable_template
from tests.export.samples import make_model, open_onnx, read_metadata


def make_genome(segmentation=True, features=2):
    build = Builder(1)
    x = build.add(Activation(), build.add(Conv(features), build.image))
    build.add(Conv(1, kernel=1), x if segmentation else build.add(GlobalPool(), x))
    return build.genome()


@pytest.fixture
def earlier_export(tmp_path):
    """An earlier export, which must be unchanged after the test."""
    path, content = tmp_path / "model.onnx", append_checksum(b"earlier")
    path.write_bytes(content)
    yield path
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], content)


def test_segmentation_file_has_dynamic_shapes_and_metadata(tmp_path):
    model = make_model(
        make_genome(), classes=("air", 'Lungen "ä"'), mask_values=(0, 255), intensity="per_scan", longer_side=96
    )
    path = export_onnx(model, tmp_path / "new" / "model.onnx")
    session = open_onnx(path)
    shapes = [value.shape for value in (*session.get_inputs(), *session.get_outputs())]
    assert shapes == [["batch", "height", "width", 1], ["batch", "height", "width", 2]]
    expected = {
        "task": "segmentation",
        "classes": ["air", 'Lungen "ä"'],
        "mask_values": [0, 255],
        "percentiles": [0.5, 99.5],
        "longer_side": 96,
        "shape": None,
    }
    assert read_metadata(path).items() >= expected.items()


def test_classifier_file_has_its_threshold_and_size(tmp_path):
    model = make_model(make_genome(segmentation=False), thresholds=(np.float32(0.25),), shape=None)
    expected = {"thresholds": [0.25], "shape": [21, 30], "percentiles": None, "mask_values": []}
    assert read_metadata(export_onnx(model, tmp_path / "model.onnx")).items() >= expected.items()


def test_export_is_deterministic_and_replaces_an_earlier_export(tmp_path):
    model, path = make_model(make_genome()), tmp_path / "model.onnx"
    first = export_onnx(model, path).read_bytes()
    equivalent = dataclasses.replace(model, variables=jax.device_put(model.variables), trained_on=np.uint64([7, 8]))
    assert export_onnx(equivalent, str(path)).read_bytes() == first
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("bias", [0, 50])
def test_incorrect_onnx_method_is_detected_with_saturated_probabilities(bias, earlier_export, monkeypatch):
    monkeypatch.setattr(Activation, "onnx", lambda self, graph, weights, inputs: graph.add("Elu", inputs[0]))
    model = make_model(make_genome())
    model.variables["params"]["conv2"]["bias"] += bias
    with pytest.raises(UserError, match="logits differ"):
        export_onnx(model, earlier_export)


def test_op_without_onnx_method_is_rejected_by_node_name(earlier_export, monkeypatch):
    monkeypatch.setattr(Activation, "onnx", Op.onnx)
    with pytest.raises(UserError, match=r"'activation1' \(Activation\) has no ONNX form"):
        export_onnx(make_model(make_genome()), earlier_export)


def test_diverged_model_is_rejected(earlier_export):
    model = make_model(make_genome())
    model.variables["params"]["conv2"]["bias"][0] = np.nan
    with pytest.raises(UserError, match="not finite"):
        export_onnx(model, earlier_export)


def test_model_above_the_protobuf_limit_is_rejected(earlier_export):
    genome = make_genome(features=50_000_000)
    with pytest.raises(UserError, match="550,000,001"):
        export_onnx(make_model(genome, make_variable_template(genome)), earlier_export)


def test_full_disk_keeps_the_earlier_file(earlier_export, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match=r"model\.onnx: No space left"):
        export_onnx(make_model(make_genome()), earlier_export)


def test_foreign_file_and_edited_export_are_kept(tmp_path):
    model = make_model(make_genome())
    (tmp_path / "foreign.onnx").write_text("mine")
    edited = onnx.load(export_onnx(model, tmp_path / "edited.onnx"))
    edited.graph.name = "mine"
    onnx.save(edited, tmp_path / "edited.onnx")
    for path in (tmp_path / "foreign.onnx", tmp_path / "edited.onnx", tmp_path):
        with pytest.raises(UserError, match="so it is kept"):
            export_onnx(model, path)
    assert (tmp_path / "foreign.onnx").read_text() == onnx.load(tmp_path / "edited.onnx").graph.name == "mine"
