"""Search spaces for the Optuna driver, with every architecture already decoded.

A space has `architecture`, the choices of each gene; `genomes`, keyed by the JSON list of the gene
values; `recipe`, the choices of recipe fields; and `learning_rates`, a log-uniform range, or None.
"""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from medsearch_jax.genome import Genome, Recipe, to_json
from medsearch_jax.networks import compact, ga_unet

# The paper's range ends at 1e-3, and learns little in ten minutes. A user who tunes would go higher.
LEARNING_RATES = (ga_unet.LEARNING_RATES[0], 1e-2)
TRAINING_GENES = ("optimizer", "batch_size")
MAX_WIDTH_RATIO = 4

STANDARD_SEGMENTATION_RECIPE = Recipe(
    optimizer="adamw",
    schedule="one_cycle",
    learning_rate=0.015,
    weight_decay=0.01,
    rotation=15.0,
    shift=0.1,
    zoom=0.2,
    jitter=0.3,
    batch_size=8,
)
STANDARD_CLASSIFICATION_RECIPE = STANDARD_SEGMENTATION_RECIPE.replace(
    learning_rate=0.005, weight_decay=0.05, batch_size=32
)


def _make_space(decode_genes: Callable[..., Genome], architecture: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    combinations = (
        dict(zip(architecture, values, strict=True)) for values in itertools.product(*architecture.values())
    )
    genomes = {json.dumps(list(genes.values())): to_json(decode_genes(**genes)) for genes in combinations}
    return {"architecture": architecture, "genomes": genomes}


def make_ga_unet_space(channel_count: int) -> dict[str, Any]:
    """Returns the space of GA-UNet's ten genes, with its recipe."""

    def decode_genes(**genes: Any) -> Genome:
        return ga_unet.ga_unet(ga_unet.PUBLISHED["ga_unet_lung"]._replace(**genes), channel_count, 1)

    architecture = {name: values for name, values in ga_unet.RANGES.items() if name not in TRAINING_GENES}
    recipe = {name: ga_unet.RANGES[name] for name in TRAINING_GENES}
    return _make_space(decode_genes, architecture) | {"recipe": recipe, "learning_rates": LEARNING_RATES}


def make_compact_space(segmentation: bool, channel_count: int, side: int, max_params: int) -> dict[str, Any]:
    """Returns compact networks with a standard recipe. Each is the widest within its fraction of `max_params`."""
    network = compact.compact_unet if segmentation else compact.compact_classifier
    standard_recipe = STANDARD_SEGMENTATION_RECIPE if segmentation else STANDARD_CLASSIFICATION_RECIPE

    @functools.cache
    def build_genome(stride: int, levels: int, growth: float, width: float) -> Genome:
        widths = tuple(2 * round(width * min(growth**level, MAX_WIDTH_RATIO) / 2) for level in range(levels))
        return network(compact.Design(stride, widths), channel_count, 1, standard_recipe)

    def decode_genes(size_fraction: float, **shape: Any) -> Genome:
        wider_genomes = (build_genome(**shape, width=width) for width in itertools.count(2, 0.5))
        within_limit = itertools.takewhile(lambda genome: genome.params <= size_fraction * max_params, wider_genomes)
        return [build_genome(**shape, width=2), *within_limit][-1]

    architecture: dict[str, Sequence[Any]] = {
        "stride": [stride for stride in (1, 2, 4) if stride == 1 or side // stride >= 28],
        "levels": (3, 4) if segmentation else (2, 3, 4),
        "growth": (1.0, 1.25, 1.5, 2.0),
        "size_fraction": (0.5, 1.0) if segmentation else (0.25, 0.5, 1.0),
    }
    crops = [crop for crop in (64, 128) if crop < side]
    recipe = {"crop": [*crops, None]} if segmentation else {}
    return _make_space(decode_genes, architecture) | {"recipe": recipe, "learning_rates": None}
