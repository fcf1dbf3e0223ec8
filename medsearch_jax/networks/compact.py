"""Architecture templates for small networks that reach a good score in little time, and their recipes."""

from typing import NamedTuple

from medsearch_jax.genome import (
    Add,
    Builder,
    Conv,
    Dropout,
    Genome,
    GlobalPool,
    Pool,
    Recipe,
    UpConv,
    Upsample,
)
from medsearch_jax.genome.op import PerAxis

SEGMENTATION_RECIPE = Recipe(
    optimizer="muon",
    schedule="one_cycle",
    learning_rate=0.04,
    weight_decay=0.01,
    rotation=15.0,
    shift=0.1,
    zoom=0.2,
    jitter=0.3,
    settle=0.35,
    batch_size=8,
    parts=2,
    balance=True,
)
STRONG_AUGMENTATION = {"rotation": 25.0, "shift": 0.15, "zoom": 0.35, "jitter": 0.5}
CLASSIFICATION_RECIPE = SEGMENTATION_RECIPE.replace(
    learning_rate=0.01, weight_decay=0.3, mixup=0.4, settle=0.0, batch_size=32, **STRONG_AUGMENTATION
)


class Design(NamedTuple):
    """The hyperparameters of a compact network.

    Attributes:
      stride: the stride of the first convolution.
      widths: the channels of each level, finest first.
      separable_from: the first level whose convolutions are depthwise-separable.
      spatial_rank: the number of spatial axes: 1, 2 or 3.
      planar_levels: in 3D, for volumes with thick slices, the number of leading levels that neither convolve nor
        downsample along depth. Their kernels are 1x3x3.
    """

    stride: int
    widths: tuple[int, ...]
    separable_from: int = 99
    spatial_rank: int = 2
    planar_levels: int = 0

    def expand_size(self, size: int, level: int) -> PerAxis:
        """Returns a kernel size or stride of `size` for `level`: 1 along depth if the level is planar."""
        return (1, size, size) if self.spatial_rank == 3 and level < self.planar_levels else size


def _add_stem(build: Builder, design: Design) -> str:
    kernel = design.expand_size(3 if design.stride == 1 else 2 * design.stride, 0)
    return build.unit(build.image, design.widths[0], kernel, stride=design.expand_size(design.stride, 0))


def _add_block(build: Builder, design: Design, x: str, level: int) -> str:
    return build.unit(x, design.widths[level], design.expand_size(3, level), separable=level >= design.separable_from)


def _add_encoder(build: Builder, design: Design) -> list[str]:
    """Adds two blocks per level, with pooling between levels, and returns each level's output."""
    outputs = [_add_block(build, design, _add_stem(build, design), 0)]
    for level in range(1, len(design.widths)):
        x = build.add(Pool(window=design.expand_size(2, level - 1)), outputs[-1])
        outputs.append(_add_block(build, design, _add_block(build, design, x, level), level))
    return outputs


def compact_unet(design: Design, channels: int, outputs: int, recipe: Recipe = SEGMENTATION_RECIPE) -> Genome:
    """Builds a U-Net with summed skip connections, a strided stem, and a head that undoes the stem's stride.

    Args:
      design: the network's hyperparameters.
      channels: the number of image channels.
      outputs: the number of logits per pixel.
      recipe: the training settings.

    Returns:
      The genome.
    """
    build, widths = Builder(channels, design.spatial_rank), design.widths
    *skips, x = _add_encoder(build, design)
    for level in reversed(range(len(skips))):
        if widths[level] != widths[level + 1]:
            x = build.add(Conv(widths[level], kernel=1, bias=False), x)
        x = build.add(Upsample(design.expand_size(2, level)), x)
        x = _add_block(build, design, build.add(Add(), skips[level], x), level)
    build.add(
        UpConv(outputs, design.expand_size(design.stride, 0)) if design.stride > 1 else Conv(outputs, kernel=1), x
    )
    return build.genome(recipe)


def compact_classifier(design: Design, channels: int, outputs: int, recipe: Recipe = CLASSIFICATION_RECIPE) -> Genome:
    """Builds `compact_unet`'s encoder with a dense head on its global average, and takes the same arguments."""
    build = Builder(channels, design.spatial_rank)
    x = build.add(GlobalPool(), _add_encoder(build, design)[-1])
    build.add(Conv(outputs, kernel=1), build.add(Dropout(), x))
    return build.genome(recipe)
