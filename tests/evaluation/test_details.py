import base64
import collections
import dataclasses
import io

import jax
import numpy as np
import pytest
from PIL import Image

from medsearch_jax.data import load
from medsearch_jax.evaluation import assessment, compute_metrics, evaluate_model
from medsearch_jax.genome import Conv, Genome, Input, Node
from medsearch_jax.model import init_variables
from medsearch_jax.model.trained import Model
from tests.report.samples import make_box_masks, make_classification_data, make_model, make_segmentation_data


def count_predictions(model, dataset, split):
    predicted_images = collections.Counter(model.predicted_images)
    return {predicted_images[dataset.image(row).tobytes()] for row in dataset.indices(split)}


@pytest.mark.parametrize("test", [False, True])
@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_each_split_is_predicted_once_and_the_test_split_only_if_asked(task, test):
    dataset = (
        make_segmentation_data(make_box_masks())
        if task == "segmentation"
        else make_classification_data(np.arange(36) % 2)
    )
    model = make_model(dataset)
    details = evaluate_model(model, dataset, test=test)
    assert count_predictions(model, dataset, "val") == {1}
    assert count_predictions(model, dataset, "test") == {int(test)}
    assert details["breakdown"]["split"] == ("test" if test else "val")
    assert details["test"] == (compute_metrics(model, dataset, dataset.indices("test")) if test else None)


def test_wrong_masks_come_first_with_their_thumbnails():
    rendered = make_box_masks()
    masks = rendered.copy()
    masks[[9, 13], :, 24:] = 1
    dataset = make_segmentation_data(masks, rendered, noise_std=2)
    worst = evaluate_model(make_model(dataset), dataset, test=False)["worst"]
    assert [worst[split][0]["name"] for split in ("train", "val")] == [dataset.names[9], dataset.names[13]]
    for layer, expected in {"truth": masks[13], "prediction": rendered[13]}.items():
        overlay = Image.open(io.BytesIO(base64.b64decode(worst["val"][0][layer]))).convert("RGBA")
        alpha = np.asarray(overlay.resize((32, 24), Image.Resampling.NEAREST))[..., 3]
        np.testing.assert_array_equal(alpha > 0, expected)


def test_volume_shows_its_worst_slice():
    rendered = make_box_masks(6, depth=5)
    masks = rendered.copy()
    masks[4, 3] = 1
    dataset = make_segmentation_data(masks, rendered, noise_std=2)
    details = evaluate_model(make_model(dataset), dataset, test=False)
    assert details["worst"]["val"][0]["name"] == dataset.names[23]
    assert details["breakdown"]["cases"][-1]["name"] + "#3" == dataset.names[23]
    examples, cases = details["breakdown"]["examples"], details["breakdown"]["cases"]
    assert {example["volume_dice"] for example in examples} == {case["dice"] for case in cases}
    assert examples[-1]["dice"] < examples[-1]["volume_dice"]


def test_wrong_label_comes_first():
    rendered = np.arange(36) % 2 * 2
    labels = rendered.copy()
    labels[[0, 4]] = 1, 2
    dataset = make_classification_data(labels, rendered, classes=["a", "b", "c"])
    first = evaluate_model(make_model(dataset), dataset, test=False)["worst"]["val"][0]
    assert (first["name"], first["label"], first["present"]) == (dataset.names[4], "c", True)


def test_large_training_split_is_sampled(monkeypatch):
    monkeypatch.setattr(assessment, "MAX_SAMPLE_PIXELS", 20 * 24 * 32)
    dataset = make_segmentation_data(make_box_masks(90))
    model = make_model(dataset)
    worst = evaluate_model(model, dataset, test=False)["worst"]
    assert (worst["searched"], worst["training_images"], len(set(model.predicted_images))) == (20, 30, 50)


def test_metrics_are_those_of_a_real_models_predictions():
    masks = make_box_masks()
    dataset = make_segmentation_data(masks)
    genome = Genome((Node("image", Input(1)), Node("head", Conv(1), ("image",))))
    model = Model(genome, init_variables(jax.random.key(0), genome), dataset.schema, (24, 32))
    details, rows = evaluate_model(model, dataset, test=True), dataset.indices("test")
    predicted = np.stack(model.predict(map(dataset.image, rows)))
    assert details["test"]["dice"] == pytest.approx(
        2 * (predicted * masks[rows]).sum() / (predicted + masks[rows]).sum()
    )
    assert details["latency"]["size"] == [24, 32]


def test_wrong_mask_of_lung_ct_is_among_the_worst(shared_data):
    # A heuristic replaces the network: lung is air where the training masks often have lung.
    dataset = load(shared_data / "lung_ct" / "manifest.csv")
    lung_prior = np.mean([dataset.mask(row) for row in dataset.indices("train")], 0) > 0.05

    def threshold_air(image):
        air = (image[..., 0] < -400) & lung_prior
        return np.dstack([~air, air]).astype(np.float32)

    model = make_model(dataset)
    model.__dict__["predict_image"] = threshold_air
    assert any("ID_0254_Z_0075" in case["name"] for case in evaluate_model(model, dataset, test=False)["worst"]["val"])


def test_cases_give_volumes_in_ml_and_object_counts():
    masks = np.zeros((6, 5, 24, 32), int)
    masks[:, 1:4, 2:12, 2:12] = 1
    rendered = masks.copy()
    masks[:, :2, 18:20, 2:7] = rendered[:, 4, 18:22, 20:30] = 1
    dataset = make_segmentation_data(masks, rendered, noise_std=2)
    dataset = dataclasses.replace(dataset, spacing=np.tile([4, 0.5, 0.5], (30, 1)))
    details = evaluate_model(make_model(dataset), dataset, test=True)
    assert [case["split"] for case in details["cases"]] == ["val", "val", "test", "test"]
    expected = {"true_ml": 0.32, "predicted_ml": 0.34, "dice": 600 / 660, "distance_unit": "mm"}
    expected |= {"objects_found": 1, "objects_missed": 1, "objects_false": 1}
    assert {key: details["cases"][0][key] for key in expected} == pytest.approx(expected)
    assert details["test"]["objects_missed"] == 2
