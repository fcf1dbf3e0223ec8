"""Padding, batching and tiling must give each image the prediction that it would get alone and whole."""

import functools
import itertools

import jax
import numpy as np
import pytest

from medsearch_jax.genome import Builder, Context, Conv, Depthwise, FeatureSpec, Pool, UpConv, Upsample
from medsearch_jax.model import Network, inference
from medsearch_jax.model.inference import run_images
from tests.model.samples import build_genome_with_every_op, make_perturbed_variables, sample_normal


def compile_network(genome):
    variables = make_perturbed_variables(genome)
    return jax.jit(lambda images, shapes: Network(genome).apply(variables, images, unpadded_shape=shapes))


def assert_equal_to_single_runs(genome, sizes):
    """Returns the shapes of the batches that were run."""
    apply, batches = compile_network(genome), []
    images = [sample_normal(*size, genome.channels) + np.float32(index / 4) for index, size in enumerate(sizes)]

    def record_batch(batch, shapes):
        batches.append(batch.shape)
        return apply(batch, shapes)

    with jax.default_matmul_precision("highest"):
        for image, output in zip(images, run_images(record_batch, genome, iter(images)), strict=True):
            np.testing.assert_allclose(output, np.asarray(apply(image[None], None))[0], atol=2e-5, rtol=0, strict=True)
    return batches


def test_mixed_sizes_share_padded_batches(monkeypatch):
    monkeypatch.setattr(inference, "BATCH_SIZES", (3,))
    batches = assert_equal_to_single_runs(
        build_genome_with_every_op(2, 3), [(17, 26), (32, 32), (1, 3), (17, 26), (1, 3), (17, 26)]
    )
    assert batches == [(3, 32, 32, 2)] * 3


@pytest.mark.parametrize(("image_count", "batch_sizes"), [(1, [1]), (3, [8]), (70, [64, 64])])
def test_batch_size_is_the_smallest_bucket_that_fits(image_count, batch_sizes):
    actual_sizes = []

    def record_batch(batch, shapes):
        actual_sizes.append(len(batch))
        return batch

    assert (
        len(list(run_images(record_batch, build_genome_with_every_op(1, 1), [sample_normal(8, 8, 1)] * image_count)))
        == image_count
    )
    assert actual_sizes == batch_sizes


def test_a_classifier_sees_each_image_at_its_own_size():
    batches = assert_equal_to_single_runs(build_genome_with_every_op(1, 3, grid=1), [(9, 14), (9, 14), (9, 14)])
    assert [shape[1:] for shape in batches] == [(9, 14, 1)]


def test_tiles_equal_the_whole_image(monkeypatch):
    monkeypatch.setattr(inference, "TILE_SIDE", 32)
    batches = assert_equal_to_single_runs(build_genome_with_every_op(1, 2), [(413, 19)])
    assert max(shape[1] for shape in batches) < 413 / 2


@pytest.mark.parametrize(
    "ops",
    [
        [Conv(1, kernel=1)],
        [Conv(2, kernel=7), Depthwise(4), Conv(1, kernel=6)],
        [Conv(2, kernel=5, stride=3), Conv(2), UpConv(1, factor=3)],
        [Pool("max", 3), Conv(2, kernel=4), Upsample(), Conv(1, kernel=2)],
    ],
)
def test_tiles_on_both_sides(ops, monkeypatch):
    monkeypatch.setattr(inference, "TILE_SIDE", 32)
    monkeypatch.setattr(inference, "BATCH_SIZES", (4,))
    build = Builder(1)
    functools.reduce(lambda x, op: build.add(op, x), ops, build.image)
    batches = assert_equal_to_single_runs(build.genome(), [(131, 139)])
    assert max(max(shape[1:3]) for shape in batches) <= 64


@pytest.mark.parametrize(
    "op",
    [Conv(1, 4), Conv(1, 5), Conv(1, 7, 2), Conv(1, 8, 4), Depthwise(4), Pool(), Pool("max", 3), UpConv(1), Upsample()],
    ids=repr,
)
def test_receptive_field_radius_bounds_the_inputs_of_a_layer(op):
    before = FeatureSpec(1, scale=2)
    after = op.spec([before])
    weights = {name: np.ones(weight.shape, np.float32) for name, weight in op.weights([before]).items()}
    # Image i of the batch has ones in row i, and the last image none.
    impulses = np.eye(17, 16, dtype=np.float32)[..., None, None]
    outputs = np.asarray(jax.jit(lambda x: op.forward(weights, [x], Context(after.size((32, 2)))))(impulses))[..., 0, 0]
    sources, targets = np.nonzero(outputs[:-1] != outputs[-1])
    assert len(sources) >= 16
    assert (sources * before.scale >= targets * after.scale - after.receptive_field_radius[0]).all()
    assert ((sources + 1) * before.scale <= (targets + 1) * after.scale + after.receptive_field_radius[0]).all()


def test_an_endless_stream_is_read_a_queue_at_a_time(monkeypatch):
    monkeypatch.setattr(inference, "QUEUE_VALUES", 200)
    numbers = itertools.count()
    images = (np.full((5, 8, 1), number, np.float32) for number in numbers)
    outputs = run_images(lambda batch, shapes: batch, build_genome_with_every_op(1, 1), images)
    assert [output.mean() for output in itertools.islice(outputs, 7)] == list(range(7))
    assert next(numbers) == 9


def test_no_images_give_no_outputs():
    assert not list(run_images(None, build_genome_with_every_op(1, 1), []))
