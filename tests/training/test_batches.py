"""Sampling, augmentation and streaming."""

import dataclasses

import jax
import numpy as np
import pytest

from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.genome import Recipe
from medsearch_jax.model.trained import get_normalization_stats, normalize_pixels
from medsearch_jax.training.augmentation import apply_mixup
from medsearch_jax.training.batches import TrainData, sample_microbatch
from medsearch_jax.training.config import BatchConfig, Hyperparameters, get_microbatch_count
from medsearch_jax.training.loader import TrainLoader
from medsearch_jax.training.sampling import sample_rows
from medsearch_jax.training.streaming import ChunkConfig, ImageStream
from tests.training.samples import make_spots, make_squares

KEY = jax.random.key(1)
STRONG = Recipe(rotation=40, shift=0.2, zoom=0.4, flips="all", batch_size=4)

sample_jitted = jax.jit(sample_microbatch, static_argnums=0)


def sample_steps(dataset, recipe, patch_shape, steps, streamed=False):
    """Returns the images and the targets of all examples of the steps."""
    loader = TrainLoader(dataset, spatial_rank=len(patch_shape))
    augmentation = Hyperparameters.from_recipe(recipe).augmentation
    config = BatchConfig(loader.task, patch_shape, recipe.batch_size, get_microbatch_count(recipe))
    chunk_config = ChunkConfig.create(dataset, config, recipe.zoom, member_count=1, max_step_count=4)
    stream, batches = ImageStream(loader.buffer, chunk_config, loader.split, augmentation, KEY), []
    for step in steps:
        images = stream.get_chunk(step) if streamed else loader.buffer.resident_images
        data = TrainData(images, loader.buffer.labels, loader.split)
        batches += [sample_jitted(config, data, augmentation, KEY, step, i)[:2] for i in range(config.microbatch_count)]
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


def test_without_augmentation_each_epoch_has_each_training_image_once_and_unchanged():
    data = make_squares()
    rows = data.indices("train")
    images, targets = sample_steps(data, Recipe(batch_size=4), (16, 16), range(9))  # A batch spans two epochs of 18.
    originals = np.asarray(
        normalize_pixels(np.stack([data.image(row) for row in rows]), get_normalization_stats(data.schema))
    )
    distances = np.abs(images[:, None] - originals).max((2, 3, 4))
    indices = distances.argmin(1)
    assert distances.min(1).max() < 1e-5
    assert sorted(indices[:18]) == sorted(indices[18:]) == list(range(18))
    assert all((targets[i, ..., 0] == data.mask(rows[j])).all() for i, j in enumerate(indices))


@pytest.mark.parametrize("row_count", [1, 2, 97, 1000])
def test_epochs_are_permutations_that_separate_neighbors(row_count):
    split = TrainLoader(make_squares()).split._replace(rows=np.arange(1000), row_count=np.int32(row_count))
    rows = jax.jit(sample_rows, static_argnums=1)(split, 4000, KEY, 0)
    epochs = np.asarray(rows)[: 4 * row_count].reshape(4, row_count)
    assert (np.sort(epochs) == np.arange(row_count)).all()
    if row_count > 2:
        positions = np.argsort(epochs)
        assert (np.abs(np.diff(positions[1:, epochs[0]])) <= 1).mean() < 0.02 + 4 / row_count


def test_masks_move_with_their_images():
    images, targets = sample_steps(make_squares(), STRONG, (16, 16), range(8))
    assert images[targets > 0.99].min() > images[targets < 0.01].max()
    assert ((targets > 0.01) & (targets < 0.99)).any()


def test_unannotated_pixels_have_negative_targets_after_any_warp():
    data = make_squares()
    data = dataclasses.replace(data, masks=np.where(data.masks == 1, IGNORE_INDEX, 1).astype(np.uint8))
    images, targets = sample_steps(data, STRONG, (16, 16), range(8))
    assert set(targets[targets >= 0].tolist()) == {1}
    assert images[targets >= 0].max() <= (49 - data.schema.mean[0]) / data.schema.std[0] + 1e-4


@pytest.mark.parametrize("patch_shape", [(6, 6), (60, 60)])
def test_streamed_batches_equal_resident_ones(patch_shape):
    data = make_squares(shape=(40, 36), ragged=True)
    resident, streamed = (sample_steps(data, STRONG, patch_shape, range(2, 9), flag) for flag in (False, True))
    for expected, actual in zip(resident, streamed, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_batch_depends_on_its_step_and_not_on_its_microbatches():
    data = make_squares()
    expected = sample_steps(data, STRONG, (16, 16), range(5))[0][12:]
    np.testing.assert_allclose(sample_steps(data, STRONG.replace(parts=2), (16, 16), [3, 4])[0], expected, atol=1e-4)


def test_mixup_mixes_images_as_it_does_their_labels_and_leaves_masks_alone():
    plain, mixed = (sample_steps(make_spots(), Recipe(batch_size=8, mixup=alpha), (16, 16), [0]) for alpha in (0, 2))
    weights = np.abs(mixed[0] - plain[0]).sum((1, 2, 3)) / np.abs(plain[0][::-1] - plain[0]).sum((1, 2, 3))
    assert 0 < weights.min() < weights.max() <= 0.5
    np.testing.assert_allclose(mixed[1], plain[1] + weights[:, None] * (plain[1][::-1] - plain[1]), 1e-4)
    assert set(sample_steps(make_squares(), Recipe(mixup=2, batch_size=4), (16, 16), range(2))[1].ravel()) == {0, 1}


def test_mixup_weights_follow_the_beta_distribution():
    samples = np.random.default_rng(0).beta(0.4, 0.4, 100_000)
    quantiles = Hyperparameters.from_recipe(Recipe(mixup=0.4)).augmentation.mixup_quantiles
    expected = np.quantile(np.minimum(samples, 1 - samples), (np.arange(len(quantiles)) + 0.5) / len(quantiles))
    np.testing.assert_allclose(quantiles, expected, atol=0.005)


def test_mixup_invents_no_label_for_an_unknown_one():
    labels = np.float32([[1, -1, 1], [0, 1, -1]])
    _, mixed = apply_mixup(np.zeros((2, 1, 1, 1), np.float32), labels, np.float32([0.25, 0.25]))
    assert mixed.tolist() == [[0.75, -1, 1], [0.25, 1, -1]]


def test_balanced_patches_oversample_rare_classes():
    data = make_squares(shape=(96, 96), side=3)
    targets = [sample_steps(data, Recipe(batch_size=4, balance=flag), (6, 6), range(40))[1] for flag in (False, True)]
    assert targets[0].any((1, 2, 3)).mean() < 0.05 < 0.2 < targets[1].any((1, 2, 3)).mean()


def test_a_rare_label_weighs_the_root_of_its_odds():
    assert TrainLoader(make_spots(positive_fraction=0.1)).split.class_weights == pytest.approx([3], rel=0.05)
