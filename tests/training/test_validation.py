import jax
import numpy as np
import pytest
from sklearn import metrics

from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.evaluation import compute_metrics, validation
from medsearch_jax.evaluation.fitness import count_overlaps, score_classification, score_segmentation
from medsearch_jax.model import Model
from medsearch_jax.networks.compact import Design, compact_unet
from medsearch_jax.training.loader import TrainLoader
from tests.model.samples import make_perturbed_variables
from tests.training.samples import make_squares


def score_masks(fitness, probabilities, masks):
    counts = jax.jit(count_overlaps, static_argnums=0)(fitness, np.array(probabilities), np.array(masks))
    return score_segmentation(fitness, np.asarray(counts))


@pytest.mark.parametrize("classes", [2, 4])
def test_segmentation_scores_average_to_scikit_learns_on_the_annotated_pixels(classes):
    rng = np.random.default_rng(classes)
    masks = rng.choice([*range(classes), IGNORE_INDEX], (6, 9, 5))
    probabilities = rng.dirichlet(np.ones(classes), masks.shape)
    truth, predictions = (values[masks != IGNORE_INDEX] for values in (masks, probabilities.argmax(-1)))
    dice = metrics.f1_score(truth, predictions, labels=range(1, classes), average="macro")
    assert score_masks("dice", probabilities, masks).mean() == pytest.approx(dice, abs=1e-6)
    assert score_masks("accuracy", probabilities, masks).mean() == pytest.approx((truth == predictions).mean())


def test_smooth_dice_ranks_networks_that_predict_no_foreground_yet():
    mask = np.eye(8, dtype=int)
    weak, better = (np.stack([1 - p, p], -1) for p in (0.1 + 0.1 * mask, 0.1 + 0.3 * mask))
    assert score_masks("dice", [weak], [mask]) == pytest.approx(score_masks("dice", [better], [mask]), abs=1e-6)
    assert score_masks("smooth", [better], [mask]) > 2 * score_masks("smooth", [weak], [mask])


def test_classification_scores_average_to_auc_and_spread_like_a_bootstrap():
    rng = np.random.default_rng(0)
    labels = (rng.random((300, 3)) < [0.3, 0.1, 0]).astype(int)
    p, prevalence = 1 / (1 + np.exp(-labels - rng.normal(size=labels.shape))), np.array([0.3, 0.1, 0.01])
    aucs = [metrics.roc_auc_score(labels[:, k], p[:, k]) for k in range(2)]
    values = score_classification("auc", p, labels, prevalence)
    assert values.mean() == pytest.approx(np.mean(aucs))
    assert score_classification("auc_weighted", p, labels, prevalence).mean() == pytest.approx(
        np.average(aucs, weights=[3, 1])
    )
    assert score_classification("smooth", p, labels, prevalence).mean() == pytest.approx(np.mean(aucs), abs=0.01)
    resampled = [
        score_classification("auc", p[i], labels[i], prevalence).mean() for i in rng.integers(300, size=(200, 300))
    ]
    assert values.std() / np.sqrt(300) == pytest.approx(np.std(resampled), rel=0.2)


def test_a_validation_split_of_one_class_still_ranks():
    labels, prevalence = np.zeros((5, 1), int), np.array([0.5])
    confident, uncertain = (
        score_classification("smooth", np.full((5, 1), p), labels, prevalence).mean() for p in (0.1, 0.4)
    )
    assert confident > uncertain


def test_a_trials_score_is_the_saved_models_on_mixed_sizes():
    data, genome = make_squares(ragged=True, class_count=3), compact_unet(Design(2, (4, 4)), 1, 3)
    loader, variables = TrainLoader(data), make_perturbed_variables(genome)
    expected = compute_metrics(Model(genome, variables, data.schema, loader.image_shape), data, data.indices("val"))
    actual = validation.Evaluator(loader, "dice").score(genome, variables).value
    assert 0 < actual == pytest.approx(expected["dice"], abs=1e-3)


def test_large_validation_images_are_scored_around_their_objects(monkeypatch):
    monkeypatch.setattr("medsearch_jax.training.config.MAX_PATCH_SIDE", 16)
    data = make_squares(shape=(80, 80))
    masks = [data.mask(row)[slices] for row, slices in validation.Evaluator(TrainLoader(data)).regions]
    assert [(mask.shape, mask.any()) for mask in masks] == [((16, 16), True)] * 6
