"""Saved models, intact and corrupt."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from medsearch_jax import UserError, load_model, save_model
from tests.fixtures.harness import make_arguments, read_contents, run_python

FIXTURE_ROOT = Path(__file__).parents[1] / "fixtures" / "stored" / "v1"


@pytest.fixture
def model_path(tmp_path):
    model = load_model(FIXTURE_ROOT / "classifier" / "model")
    return save_model(dataclasses.replace(model, perceptual_hashes=np.eye(3, 64, dtype=np.uint8)), tmp_path / "model")


def test_saving_replaces_an_earlier_model(model_path):
    model = load_model(FIXTURE_ROOT / "model")
    (model_path / ".DS_Store").touch()
    reloaded = load_model(save_model(model, model_path))
    for name in ("genome", "schema", "size", "thresholds"):
        assert getattr(reloaded, name) == getattr(model, name)
    jax.tree.map(
        np.testing.assert_array_equal, (reloaded.variables, reloaded.trained_on), (model.variables, model.trained_on)
    )
    assert [path.name for path in model_path.parent.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["study [2027]", "a*b?", "50% #1 {x}"])
def test_model_loads_from_a_path_with_special_characters(name, model_path):
    model = load_model(model_path)
    path = save_model(model, model_path.parent / name / "model")
    jax.tree.map(np.testing.assert_array_equal, load_model(path).variables, model.variables)


def test_saving_deletes_no_other_file(model_path):
    model = load_model(model_path)
    backup_path = shutil.copytree(model_path, model_path.with_name(".model.old"))
    save_model(model, model_path)
    assert backup_path.is_dir()
    (model_path / "notes.txt").write_text("mine")
    expected = read_contents(model_path)
    for path in (model_path, model_path / "notes.txt", model_path.parent):
        with pytest.raises(UserError, match=r"notes\.txt|model"):
            save_model(model, path)
    assert read_contents(model_path) == expected


@pytest.mark.parametrize("name", ["model.json", "genome.json", "trained_on.bin", "perceptual_hashes.bin", "weights"])
@pytest.mark.parametrize("corruption", ["missing", "truncated", "flipped"])
def test_corrupt_file_is_rejected_by_name(name, corruption, model_path):
    for path in [path for path in (model_path / name, *(model_path / name).rglob("*")) if path.is_file()]:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 0x41
        path.write_bytes(content[: len(content) // 3] if corruption == "truncated" else content)
        if corruption == "missing":
            path.unlink()
    with pytest.raises(UserError, match=re.escape(name)):
        load_model(model_path)


def test_corrupt_weights_print_one_line(model_path):
    os.truncate(model_path / "weights" / "manifest.ocdbt", 20)
    process = run_python(
        "-m", "medsearch_jax", *make_arguments("export", model=model_path, out=model_path.parent / "m.onnx")
    )
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "weights" in process.stderr


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", {"version": 99}, "Upgrade"),
        ("genome.json", {"version": 99}, "99"),
        ("model.json", {"thresholds": [0.123]}, "checksum"),
    ],
)
def test_newer_or_edited_model_is_rejected(name, change, message, model_path):
    (model_path / name).write_text(json.dumps(json.loads((model_path / name).read_text()) | change))
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_model(model_path)
