import importlib.util

import imagecodecs
import numpy as np
import pytest
import tensorflow_datasets as tfds

from medsearch_jax.data import DataOptions, load
from medsearch_jax.data.sources.chexpert import COMPETITION_FINDINGS, FINDINGS
from medsearch_jax.errors import UserError


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Writes a real TFDS data set where "tfds:NAME" will look."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def write(name, features, splits):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
                )

            def _split_generators(self, dl_manager):
                return {split: self._generate_examples(rows) for split, rows in splits.items()}

            def _generate_examples(self, rows):
                yield from enumerate(rows)

        Builder.name = name
        Builder(data_dir=tmp_path, file_format="array_record").download_and_prepare()
        return f"tfds:{name}"

    return write


def test_images_with_labels(build, rng, tmp_path):
    images = rng.integers(0, 60_000, (9, 8, 8, 1), dtype=np.uint16)
    labels = [0, 1, 0, 1, 0, 1, 0, -1, -1]
    rows = [{"image": imagecodecs.png_encode(x), "label": y} for x, y in zip(images, labels, strict=True)]
    features = {
        "image": tfds.features.Image(shape=(8, 8, 1), dtype=np.uint16),
        "label": tfds.features.ClassLabel(names=["parasitized", "uninfected"]),
    }
    source = build("cells", features, {"train": rows[:5], "validation": rows[5:7], "test": rows[7:]})
    data = load(source, cache_dir=tmp_path / "cache")
    assert data.schema.classes == ("uninfected", "parasitized")
    assert data.labels[:, 0].tolist() == labels[:7]
    assert data.split.tolist() == ["train"] * 5 + ["val"] * 2
    np.testing.assert_array_equal(data.pixels.ravel(), images[:7].ravel())


def test_tensors_with_masks(build, noise):
    images = noise(10, 8, 8)
    features = {key: tfds.features.Tensor(shape=(8, 8), dtype=np.uint8) for key in ("image", "mask")}
    data = load(build("organs", features, {"train": [{"image": x, "mask": x // 128} for x in images]}))
    np.testing.assert_array_equal(data.masks, images.ravel() // 128)
    assert data.summary()["counts"] == {"train": 7, "val": 1, "test": 2}


def test_chexpert_is_recoded_and_split_by_patient(build, rng, noise):
    codes = rng.integers(4, size=(20, 14))
    rows = [
        {
            "name": f"CheXpert-v1.0-small/train/patient{i // 2:05}/study{i}/view1_frontal.jpg",
            "image": imagecodecs.png_encode(noise()),
            "label": row.tolist(),
        }
        for i, row in enumerate(codes)
    ]
    words = tfds.features.ClassLabel(names=["uncertain", "positive", "negative", "unmentioned"])
    features = {"name": tfds.features.Text(), "image": tfds.features.Image(), "label": tfds.features.Sequence(words)}
    data = load(build("chest", features, {"train": rows, "validation": rows[:2]}), DataOptions(uncertain="ignore"))
    five = codes[:, [FINDINGS.index(name) for name in COMPETITION_FINDINGS]]
    np.testing.assert_array_equal(data.labels, np.array([-1, 1, 0, 0])[five])
    assert (data.split[::2] == data.split[1::2]).all() and set(data.split) == {"train", "val", "test"}


def test_sets_that_cannot_serve(build):
    with pytest.raises(UserError, match="no image with a label"):
        load(build("words", {"text": tfds.features.Text()}, {"train": [{"text": "a"}]}))
    with pytest.raises(UserError, match="no such data set"):
        load("tfds:no_such_set")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
@pytest.mark.usefixtures("build")
def test_the_extra_is_named_where_preparing_needs_tensorflow(tmp_path):
    manual = tmp_path / "downloads/manual"  # This builder downloads nothing.
    manual.mkdir(parents=True)
    (manual / "CheXpert-v1.0-small").mkdir()
    with pytest.raises(UserError, match=r"medsearch_jax\[tensorflow\]"):
        load("tfds:chexpert")
