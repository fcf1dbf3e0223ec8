import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from medsearch_jax.data import DataOptions, load
from medsearch_jax.data.sources.npz import list_npz
from medsearch_jax.errors import UserError


@pytest.fixture
def make_arrays(noise):
    def make(labels):
        splits = ("train", "val", "test")
        images = {f"{split}_images": noise(len(labels), 8, 8, 3) for split in splits}
        return images | {f"{split}_labels": np.array(labels)[:, None] for split in splits}

    return make


@pytest.mark.parametrize("order", ["C", "F"])
def test_npz_keeps_its_split_and_is_never_unpickled(tmp_path, make_arrays, order):
    arrays = {name: array.copy(order) for name, array in make_arrays([0, 1, 2, 1]).items()}
    np.savez_compressed(tmp_path / "x.npz", **arrays)
    data = load(tmp_path / "x.npz")
    assert data.labels.argmax(1).tolist() == [0, 1, 2, 1] * 3
    np.testing.assert_array_equal(data.image(data.indices("val")[1]), arrays["val_images"][1])
    for name in ("val_labels", "val_images"):
        np.savez(tmp_path / "x.npz", **arrays | {name: np.array([{}] * 4)})
        with pytest.raises(UserError, match="Python objects"):
            load(tmp_path / "x.npz")


@pytest.mark.parametrize(
    ("name", "classes", "disease_label"),
    [
        ("breastmnist_64.npz", ("normal, benign", "malignant"), 0),
        ("pneumoniamnist.npz", ("normal", "pneumonia"), 1),
        ("nodulemnist3d.npz", ("benign", "malignant"), 1),
        ("vesselmnist3d.npz", ("vessel", "aneurysm"), 1),
    ],
)
def test_the_positive_class_of_medmnist_is_the_disease(tmp_path, make_arrays, name, classes, disease_label):
    labels = [0, 1, 1, 1]
    np.savez(tmp_path / name, **make_arrays(labels))
    data = load(tmp_path / name)
    assert data.schema.classes == classes
    assert data.labels[:4, 1].tolist() == [label == disease_label for label in labels]
    np.testing.assert_array_equal(load(tmp_path / name, reference_schema=data.schema).labels, data.labels)
    version_1_schema = replace(data.schema, classes=("0", "1"))
    assert load(tmp_path / name, reference_schema=version_1_schema).labels[:4, 1].tolist() == labels


def test_a_large_file_is_not_held_in_memory(tmp_path):
    images = np.broadcast_to(np.uint8(7), (700, 224, 224, 3))
    np.savez_compressed(tmp_path / "x.npz", train_images=images, train_labels=np.arange(700) % 9)
    tracemalloc.start()
    try:
        pixel_sum = sum(
            int(x.image().pixels[0, -1, -1, 0]) for x in list_npz(tmp_path / "x.npz", DataOptions()).entries
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert pixel_sum == 7 * 700 and peak_bytes < images.size / 2
