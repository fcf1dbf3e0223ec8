"""Functions that return genomes, and their registered names."""

import functools
from collections.abc import Callable

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.networks import classifiers, compact, ga_unet

NAMED: dict[str, Callable[[int, int], Genome]] = {
    **{name: functools.partial(ga_unet.ga_unet, genes) for name, genes in ga_unet.PUBLISHED.items()},
    "seed_small": functools.partial(classifiers.build_initial_classifier, norm=False),
    "seed_large": functools.partial(classifiers.build_initial_classifier, norm=True),
    "vgg19": classifiers.vgg19,
    "resnet18": classifiers.resnet18,
    "densenet121": classifiers.densenet121,
    "compact_unet": functools.partial(compact.compact_unet, compact.Design(2, (16, 16, 24, 24))),
    "compact_classifier": functools.partial(compact.compact_classifier, compact.Design(1, (16, 32, 48))),
    "compact_unet_3d": functools.partial(
        compact.compact_unet,
        compact.Design(2, (16, 24, 32), spatial_rank=3),
        recipe=compact.SEGMENTATION_RECIPE.replace(batch_size=4, crop=48, crop_depth=32),
    ),
    "compact_classifier_3d": functools.partial(
        compact.compact_classifier,
        compact.Design(2, (12, 16, 24), spatial_rank=3),
        recipe=compact.CLASSIFICATION_RECIPE.replace(batch_size=16),
    ),
}


def named_genome(name: str, channels: int = 1, outputs: int = 1) -> Genome:
    """Builds a registered network.

    Args:
      name: a key of `NAMED`.
      channels: the number of image channels.
      outputs: the number of logits.

    Returns:
      The genome, with its recipe.

    Raises:
      UserError: if `name` is unknown.
    """
    if name not in NAMED:
        raise UserError(f"There is no genome named {name!r}. Give a .json file or one of: {', '.join(NAMED)}.")
    return NAMED[name](channels, outputs)
