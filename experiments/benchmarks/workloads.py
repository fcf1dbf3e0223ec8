"""Synthetic data sets and random networks for the benchmarks."""

from typing import Any

import numpy as np

from medsearch_jax.data import Dataset, from_arrays
from medsearch_jax.genome import Genome
from medsearch_jax.morphisms import PAPER_OPERATORS, Edit, draw_edits
from medsearch_jax.networks import ga_unet
from medsearch_jax.search.strategies import hill_climb


def make_discs(
    side: int,
    channel_count: int = 1,
    segmentation: bool = True,
    train_count: int = 32,
    held_out_count: int = 8,
    spatial_rank: int = 2,
) -> Dataset:
    """Generates noisy `[side, side, channel_count]` uint8 images with one bright disc each.

    Args:
      side: the height and width.
      channel_count: the number of channels.
      segmentation: whether the task is to segment the disc, or to classify it as small or large.
      train_count: the number of training images.
      held_out_count: the number of validation images, and of test images.
      spatial_rank: 3 for cubic volumes with a ball each.
    """
    rng, image_count = np.random.default_rng(0), train_count + 2 * held_out_count
    is_large = np.arange(image_count) % 2
    coordinates, per_image_shape = (
        np.indices((side,) * spatial_rank)[:, None] / side,
        (image_count, *[1] * spatial_rank),
    )
    centers = rng.uniform(0.3, 0.7, (spatial_rank, *per_image_shape))
    masks = np.linalg.norm(coordinates - centers, axis=0) < 0.15 + 0.15 * is_large.reshape(per_image_shape)
    images = (rng.integers(0, 156, (*masks.shape, channel_count)) + 100 * masks[..., None]).astype(np.uint8)
    split = ["train"] * train_count + ["val"] * held_out_count + ["test"] * held_out_count
    targets: dict[str, Any] = {"masks": masks.astype(np.uint8)} if segmentation else {"labels": is_large}
    return from_arrays(images, split=split, **targets)


def sample_ga_unet_genomes(rng: np.random.Generator, count: int) -> list[Genome]:
    """Samples `count` genomes uniformly from GA-UNet's search space, with the paper's recipe."""
    names, learning_rates = ga_unet.Genes._fields, ga_unet.LEARNING_RATES
    samples = (
        ga_unet.Genes._make(ga_unet.sample_gene(rng, name, learning_rates) for name in names) for _ in range(count)
    )
    return [ga_unet.ga_unet(genes, 1, 1) for genes in samples]


def sample_children(rng: np.random.Generator, parent: Genome, count: int) -> list[tuple[tuple[Edit, ...], Genome]]:
    """Samples the edits and genomes of `count` children, as one iteration of the paper's hill climbing does."""
    return [draw_edits(rng, parent, PAPER_OPERATORS, hill_climb.MUTATIONS) for _ in range(count)]
