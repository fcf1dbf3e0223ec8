"""3D patches."""

import jax
import numpy as np
import pytest

from medsearch_jax.data import Examples, from_arrays, stretch_slices
from medsearch_jax.genome import Recipe
from medsearch_jax.model.trained import get_normalization_stats, normalize_pixels
from tests.training.samples import make_splits
from tests.training.test_batches import STRONG, sample_steps

SLICE_COUNTS = (5, 9, 12, 7, 16, 10, 8, 6)


def make_numbered_volumes(**targets):
    """The value of each voxel is 20 times its volume's index plus its slice's."""
    volumes = [
        np.broadcast_to(np.uint8(20 * i + np.arange(count))[:, None, None, None], (count, 8, 8, 1))
        for i, count in enumerate(SLICE_COUNTS)
    ]
    targets = targets or {"masks": [volume[..., 0] % 2 for volume in volumes]}
    return from_arrays(volumes, split=make_splits(len(volumes)), **targets)


def denormalize(images, data):
    return np.rint(images * data.schema.std[0] + data.schema.mean[0]).astype(int)


def test_a_patch_has_consecutive_slices_of_one_training_volume_and_their_masks():
    data = make_numbered_volumes()
    images, targets = sample_steps(data, Recipe(batch_size=4), (6, 8, 8), range(30))
    values = denormalize(images, data)[:, :, 0, 0, 0]
    assert (np.ptp(values // 20, axis=1) == 0).all()
    assert set(values.ravel()) == {data.image(row)[0, 0, 0] for row in data.indices("train")}
    assert np.isin(np.diff(values), (0, 1)).all()
    np.testing.assert_array_equal(targets[:, :, 0, 0, 0], values % 2)


def test_a_classifier_trains_on_the_slices_that_it_predicts_on():
    data = make_numbered_volumes(labels=np.arange(len(SLICE_COUNTS)) % 2)
    examples = Examples(data, 3)
    images, targets = sample_steps(data, Recipe(batch_size=6), (8, 8, 8), [0])
    order = np.argsort(images[:, 0, 0, 0, 0])
    volumes = [stretch_slices(examples.get_image(row), 8) for row in examples.get_rows("train")]
    expected = normalize_pixels(np.stack(volumes), get_normalization_stats(data.schema))
    np.testing.assert_allclose(images[order], expected, atol=1e-5)
    np.testing.assert_array_equal(targets[order].ravel(), data.labels[examples.get_rows("train"), 1])


@pytest.fixture(scope="module")
def cylinders():
    masks = np.random.default_rng(0).integers(0, 2, (8, 1, 5, 5), np.uint8).repeat(7, 1).repeat(4, 2).repeat(4, 3)
    return from_arrays(list(200 * masks[..., None]), masks=list(masks), split=make_splits(8))


def test_all_slices_of_a_patch_have_one_warp(cylinders):
    for array in sample_steps(cylinders, STRONG.replace(jitter=0.3), (4, 12, 12), range(3)):
        assert np.ptp(array) > 0 and np.ptp(array, axis=1).max() == 0


def test_streamed_patches_equal_resident_ones():
    arguments = (make_numbered_volumes(), STRONG, (6, 8, 8), range(6))
    jax.tree.map(np.testing.assert_array_equal, sample_steps(*arguments, streamed=True), sample_steps(*arguments))
