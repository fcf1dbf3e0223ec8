"""GA-UNet's ten genes, and their decoding into a genome."""

from typing import Any, NamedTuple

import numpy as np

from medsearch_jax.genome import Builder, Concat, Conv, Dropout, Genome, GlobalPool, Pool, Recipe, UpConv

DROPOUT = 0.3
LEARNING_RATES = (1e-4, 1e-3)


class Genes(NamedTuple):
    """A chromosome, in the order of the paper's Table 1."""

    blocks: int
    filters: int
    kernel: int
    activation: str
    pooling: str
    batch_norm: bool
    dropout: bool
    optimizer: str
    learning_rate: float
    batch_size: int


RANGES: dict[str, tuple[Any, ...]] = {
    "blocks": (3, 5, 7),
    "filters": (2, 4, 8),
    "kernel": (3, 4, 5, 6, 7),
    "activation": ("relu", "elu", "leaky_relu"),
    "pooling": ("max", "average"),
    "batch_norm": (False, True),
    "dropout": (False, True),
    "optimizer": ("sgd", "rmsprop", "adam", "adamax"),
    "batch_size": (4, 8, 16, 32),
}

PUBLISHED = {
    "ga_unet_lung": Genes(5, 8, 5, "elu", "max", False, False, "adam", 1e-4, 8),
    "ga_unet_dsb": Genes(5, 8, 7, "relu", "max", True, False, "adamax", 5e-4, 16),
    "ga_unet_liver": Genes(7, 8, 4, "relu", "max", True, False, "adam", 1e-4, 4),
    "unet": Genes(9, 64, 3, "relu", "max", False, False, "adam", 1e-4, 8),
}

PAPER_RECIPE = Recipe(loss="dice", schedule="constant")


def sample_gene(rng: np.random.Generator, name: str, learning_rates: tuple[float, float]) -> Any:
    """Samples the gene `name`: uniformly from `RANGES`, or the learning rate log-uniformly from `learning_rates`."""
    if name == "learning_rate":
        return float(f"{np.exp(rng.uniform(*np.log(learning_rates))):.3g}")
    return RANGES[name][rng.integers(len(RANGES[name]))]


def ga_unet(
    genes: Genes,
    channels: int,
    outputs: int,
    recipe: Recipe = PAPER_RECIPE,
    segmentation: bool = True,
    spatial_rank: int = 2,
) -> Genome:
    """Decodes a chromosome into a genome.

    There are (blocks - 1) / 2 poolings, and filters double at each. A block is two convolutions with
    bias, each with optional batch norm and the activation, then optional dropout.

    Args:
      genes: the chromosome.
      channels: the number of image channels.
      outputs: the number of logits.
      recipe: the training settings, of which `genes` overrides the optimizer, learning rate, batch size and dropout.
      segmentation: whether to build the U-Net. Otherwise its encoder, with a dense head on the global average.
      spatial_rank: the number of spatial axes.

    Returns:
      The genome.
    """
    build = Builder(channels, spatial_rank)

    def add_block(x: str, level: int) -> str:
        for _ in range(2):
            x = build.unit(
                x, genes.filters << level, genes.kernel, norm=genes.batch_norm, bias=True, activation=genes.activation
            )
        return build.add(Dropout(), x) if genes.dropout else x

    depth = genes.blocks // 2
    x, skips = build.image, []
    for level in range(depth):
        skips.append(add_block(x, level))
        x = build.add(Pool(genes.pooling), skips[-1])
    x = add_block(x, depth)
    if segmentation:
        for level in reversed(range(depth)):
            x = add_block(build.add(Concat(), build.add(UpConv(genes.filters << level), x), skips[level]), level)
    else:
        x = build.add(GlobalPool(), x)
    build.add(Conv(outputs, kernel=1), x)
    return build.genome(
        recipe.replace(
            optimizer=genes.optimizer,
            learning_rate=genes.learning_rate,
            batch_size=genes.batch_size,
            dropout=DROPOUT * genes.dropout,
        )
    )
