import dataclasses
import json

import numpy as np
import pytest
from sklearn import metrics as reference

from medsearch_jax.data import resize
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.errors import UserError
from medsearch_jax.evaluation import compute_metrics
from tests.report.samples import make_box_masks, make_classification_data, make_model, make_segmentation_data


def score_rows(dataset, model=None, rows=None):
    actual = compute_metrics(model or make_model(dataset), dataset, dataset.indices("test") if rows is None else rows)
    assert json.loads(json.dumps(actual, allow_nan=False)) == actual
    return actual


def predict_test_rows(dataset):
    return list(make_model(dataset).probabilities(map(dataset.image, dataset.indices("test"))))


@pytest.mark.parametrize(("classes", "image_size"), [(2, None), (3, None), (3, 16)])
def test_segmentation_metrics_equal_scikit_learns_at_the_masks_own_size(classes, image_size):
    masks = make_box_masks(classes=classes)
    dataset = make_segmentation_data(masks, image_size=image_size)
    truths, small = masks[dataset.indices("test")], predict_test_rows(dataset)
    predicted = np.stack([make_model(dataset).decode_probabilities(p, (24, 32)) for p in small])
    probabilities = np.stack([resize(p, (24, 32)) for p in small])
    actual, foreground = score_rows(dataset), range(1, classes)
    macro = {"labels": foreground, "average": "macro"}
    for name, score in {"dice": "f1", "iou": "jaccard", "precision": "precision", "recall": "recall"}.items():
        expected = getattr(reference, f"{score}_score")(truths.ravel(), predicted.ravel(), **macro)
        assert actual[name] == pytest.approx(expected)
    per_image = [reference.f1_score(t.ravel(), p.ravel(), **macro) for t, p in zip(truths, predicted, strict=True)]
    areas = [reference.roc_auc_score(truths.ravel() == k, probabilities[..., k].ravel()) for k in foreground]
    assert actual["dice_per_image"] == pytest.approx(np.mean(per_image))
    assert actual["accuracy"] == pytest.approx((truths == predicted).mean())
    assert actual["auc"] == pytest.approx(np.mean(areas), abs=1e-3)
    for name, (low, high) in actual["intervals"].items():
        assert low <= actual[name] <= high


def test_empty_masks_have_no_dice_and_a_false_positive_scores_zero():
    masks = make_box_masks()
    rendered = masks.copy()
    masks[[2, 5]] = rendered[2] = 0
    dataset = make_segmentation_data(masks, rendered, noise_std=2)
    both_empty = score_rows(dataset, rows=[2])
    assert [both_empty[key] for key in ("dice", "iou", "precision", "recall", "auc", "hd95")] == [None] * 6
    assert both_empty["accuracy"] == both_empty["specificity"] == 1
    actual = score_rows(dataset, rows=[2, 5, 8])
    assert (actual["dice_per_image"], actual["hd95"], actual["hd95_missing"]) == (0.5, 0, 1)


@pytest.mark.parametrize(("spacing", "expected"), [(np.nan, (2, "px")), ([np.nan, 3, 0.25], (0.5, "mm"))])
def test_distances_are_in_mm_where_the_spacing_is_known(spacing, expected):
    masks = make_box_masks()
    dataset = make_segmentation_data(masks, np.roll(masks, 2, axis=-1), noise_std=2)
    actual = score_rows(dataclasses.replace(dataset, spacing=np.broadcast_to(spacing, (36, 3))))
    assert (actual["hd95"], actual["hd95_unit"]) == expected


def test_volume_is_one_case_with_distances_across_its_slices():
    masks = make_box_masks(6, depth=5)
    rendered = masks.copy()
    rendered[:, 3:] = 0
    dataset = dataclasses.replace(
        make_segmentation_data(masks, rendered, noise_std=2), spacing=np.tile([2.5, 1, 1], (30, 1))
    )
    actual = score_rows(dataset, rows=dataset.indices("test")[::-1])
    assert (actual["count"], actual["volumes"], actual["hd95"]) == (10, 2, 5)
    assert (actual["dice_per_image"], actual["dice_per_volume"]) == pytest.approx((0.6, 0.75))


@pytest.mark.parametrize("classes", [2, 3])
def test_classification_metrics_equal_scikit_learns(classes):
    labels = np.random.default_rng(0).integers(5, size=150) % classes
    dataset = make_classification_data(labels)
    truth, probabilities = labels[dataset.indices("test")], np.stack(predict_test_rows(dataset))
    actual = score_rows(dataset)
    if classes == 2:
        predicted, scores, average = probabilities[:, 1] >= 0.4, probabilities[:, 1], "binary"
        assert actual["positive_class"] == dataset.schema.classes[1]
    else:
        predicted, scores, average = probabilities.argmax(1), probabilities, "macro"
    for key, auc_average in {"auc": "macro", "auc_weighted": "weighted"}.items():
        assert actual[key] == pytest.approx(
            reference.roc_auc_score(truth, scores, average=auc_average, multi_class="ovr")
        )
    assert actual["accuracy"] == pytest.approx(reference.accuracy_score(truth, predicted))
    assert actual["precision"] == pytest.approx(reference.precision_score(truth, predicted, average=average))
    assert actual["recall"] == pytest.approx(reference.recall_score(truth, predicted, average=average))
    one_hot = np.eye(classes)[truth] if classes > 2 else truth
    expected = {
        "f1": reference.f1_score(truth, predicted, average=average),
        "balanced_accuracy": reference.balanced_accuracy_score(truth, predicted),
        "mcc": reference.matthews_corrcoef(truth, predicted),
        "average_precision": reference.average_precision_score(one_hot, scores),
        "brier": reference.brier_score_loss(truth, scores),
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_macro_precision_omits_a_class_that_is_only_predicted():
    labels = np.arange(90) // 3 % 3
    dataset = make_classification_data(labels, classes=["a", "b", "c"])
    rows = np.flatnonzero(labels < 2)
    actual = score_rows(dataset, rows=rows)
    precisions = [values["precision"] for values in actual["per_class"].values()]
    assert precisions[2] == 0
    assert actual["precision"] == pytest.approx(np.mean(precisions[:2]))


def test_ignored_pixels_affect_no_metric():
    masks = make_box_masks()
    results = []
    for ignored_class in (0, 1):
        rendered = masks.copy()
        rendered[..., 10:13] = ignored_class
        dataset = make_segmentation_data(masks, rendered)
        annotated = np.where(np.isin(np.arange(32), (10, 11, 12)), IGNORE_INDEX, masks).astype(np.uint8)
        results.append(score_rows(dataclasses.replace(dataset, masks=annotated.ravel())))
    assert results[0] == results[1]
    is_annotated = annotated[2::3] != IGNORE_INDEX
    truth, predicted = masks[2::3][is_annotated], np.stack(predict_test_rows(dataset)).argmax(-1)[is_annotated]
    assert results[0]["dice"] == pytest.approx(reference.f1_score(truth, predicted))
    assert results[0]["accuracy"] == pytest.approx(reference.accuracy_score(truth, predicted))


def test_ignored_labels_are_excluded_and_an_absent_class_has_no_score():
    labels = np.random.default_rng(0).choice([-1, 0, 0, 1], size=(150, 3))
    labels[2::3, 2] = 0
    dataset = make_classification_data(labels, np.abs(labels), classes=["a", "b", "c"])
    truth, probabilities = labels[2::3].T, np.stack(predict_test_rows(dataset)).T
    known = [(t[t >= 0], p[t >= 0]) for t, p in zip(truth, probabilities, strict=True)]
    areas = [reference.roc_auc_score(t, p) for t, p in known[:2]]
    actual = score_rows(dataset)
    assert actual["auc"] == pytest.approx(np.mean(areas))
    assert actual["auc_weighted"] == pytest.approx(np.average(areas, weights=[t.mean() for t, _ in known[:2]]))
    assert actual["accuracy"] == pytest.approx(np.mean([((p >= 0.4) == t).mean() for t, p in known]))
    absent = actual["per_class"]["c"]
    assert (absent["support"], absent["auc"], absent["recall"], absent["intervals"]["auc"]) == (0, None, None, None)


def test_intervals_resample_patients_and_need_ten():
    labels = np.random.default_rng(0).integers(2, size=90)
    dataset = make_classification_data(labels)
    rows = dataset.indices("test")
    once = score_rows(dataset)
    np.testing.assert_allclose(
        score_rows(dataset, rows=np.repeat(rows, 4))["intervals"]["auc"], once["intervals"]["auc"]
    )
    few = score_rows(dataclasses.replace(dataset, groups=np.arange(90) // 10))
    assert (few["groups"], few["auc"], set(few["intervals"].values())) == (9, once["auc"], {None})


def test_no_rows_are_rejected():
    with pytest.raises(UserError, match="no images to score"):
        score_rows(make_segmentation_data(make_box_masks()), rows=[])


def test_model_that_predicts_nan_gets_no_score():
    dataset = make_classification_data(np.arange(30) % 2)
    model = make_model(dataset)
    model.__dict__["probabilities"] = lambda images: (np.full(2, np.nan) for _ in images)
    with pytest.raises(UserError, match=f"prediction for {dataset.names[2]} is NaN"):
        score_rows(dataset, model)
