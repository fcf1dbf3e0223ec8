"""Chooses compact networks to start from, by the data's own properties and the limits."""

import math
from typing import NamedTuple

import numpy as np

from medsearch_jax.genome import Genome
from medsearch_jax.networks import compact
from medsearch_jax.search.context import SearchContext

NOMINAL_WORK = 180.0  # What initial networks are sized for when there is no budget.
FINAL_STEPS = 4500  # An initial network is as wide as still lets a final training of that work take this many steps.
MEMBER_STEPS = 2500  # The same for each member of an ensemble.
MEMBER_EPOCHS = 15
MAX_MEMBER_COUNT = 5
MIN_MEMBER_PARAMETERS = 15_000
BASE_WIDTHS = 2 * 2 ** (np.arange(37) / 8)
MAX_WIDTH_RATIO = 4
MIN_COSTLY_WIDTH = 5  # Below it, width hardly changes a step's time.
NEVER_SEPARABLE = 99
VOLUME_STEP_FRACTION = 0.5  # A 3D batch has more labeled voxels, and needs fewer steps.
MIN_PLANAR_ANISOTROPY = 1.5  # From this ratio of spacings, a level neither convolves nor pools across slices.


class ArchitectureTemplate(NamedTuple):
    """Networks that differ only in width."""

    stride: int
    levels: int
    growth: float  # Of the width, from one level to the next.
    separable_from: int = NEVER_SEPARABLE
    crop: int | None = None
    batch_size: int | None = None
    crop_depth: int | None = None


def build_initial_genomes(
    context: SearchContext, work: float | None, limit_fraction: float = 1.0, member_count: int = 1
) -> list[Genome]:
    """The widest network of each template that satisfies the constraints, the likeliest first.

    Args:
      context: the problem.
      work: what the final training will get.
      limit_fraction: the fraction of the limits on size and speed that a network may use.
      member_count: how many such networks must fit in the limits and the work together.
    """
    templates = _get_templates(context)
    max_step_cost = limit_fraction * get_max_step_cost(context, work, member_count)
    genomes = [_build_widest(context, template, max_step_cost, limit_fraction / member_count) for template in templates]
    valid_genomes = {genome.digest: genome for genome in genomes if context.fits(genome)}
    if valid_genomes:
        return list(valid_genomes.values())
    smallest_genomes = [_build_genome(context, ArchitectureTemplate(stride, 1, 1.0, 0), 2) for stride in (1, 2, 4)]
    genome = next(filter(context.fits, smallest_genomes), smallest_genomes[0])
    context.check_constraints(genome, "our smallest network")
    return [genome]


def get_max_step_cost(context: SearchContext, work: float | None, member_count: int = 1) -> float:
    """The cost of the slowest step worth taking. More work is split evenly between width and steps."""
    work = work or NOMINAL_WORK
    steps = (FINAL_STEPS if member_count == 1 else MEMBER_STEPS) * math.sqrt(work / NOMINAL_WORK)
    if context.spatial_rank == 3:
        steps *= VOLUME_STEP_FRACTION
    if member_count > 1:
        steps = max(steps, MEMBER_EPOCHS * context.train_image_count / compact.CLASSIFICATION_RECIPE.batch_size)
    return work / member_count / steps


def count_ensemble_members(context: SearchContext, work: float | None) -> int:
    """How many classifiers to train and join: as many as can each be of a useful size.

    One label says little about an image, so classifiers differ much by chance, and their mean is better
    than one large network. Folds have to score the very network that the run outputs, so they get one.
    """
    if context.task.segmentation or context.settings.folds or context.genome:
        return 1
    for count in range(MAX_MEMBER_COUNT, 1, -1):
        if build_initial_genomes(context, work, member_count=count)[0].params >= MIN_MEMBER_PARAMETERS:
            return count
    return 1


def _floor_power_of_two(limit: float) -> int:
    """The largest that is not above the limit, and at least 1."""
    return 2 ** int(math.log2(max(limit, 1)))


def _get_templates(context: SearchContext) -> list[ArchitectureTemplate]:
    if context.spatial_rank == 3:
        return _get_volume_templates(context)
    return _get_segmentation_templates(context) if context.task.segmentation else _get_classification_templates(context)


def _get_volume_templates(context: SearchContext) -> list[ArchitectureTemplate]:
    """The first level has about 16 voxels on a side, or 32 in the plane of thick slices."""
    side = max(context.image_shape[1:])
    if not context.task.segmentation:
        stride = _floor_power_of_two(side / 12)
        return [ArchitectureTemplate(stride, 3, growth, batch_size=16) for growth in (1.5, 1.25)]
    stride = _floor_power_of_two(min(context.min_thickness / 1.5, side / 16, 4))
    if _count_planar_levels(context, stride):
        return [
            ArchitectureTemplate(stride, levels, 1.3, crop=32 * stride, batch_size=4, crop_depth=8) for levels in (4, 3)
        ]
    return [
        ArchitectureTemplate(stride, 3, growth, crop=cells * stride, batch_size=4, crop_depth=16 * stride)
        for growth, cells in ((1.4, 16), (1.25, 24))
    ]


def _count_planar_levels(context: SearchContext, stride: int) -> int:
    """The leading levels whose pixels are still much smaller than the distance between slices."""
    if context.anisotropy < MIN_PLANAR_ANISOTROPY:
        return 0
    return 1 + max(0, math.floor(math.log2(context.anisotropy / MIN_PLANAR_ANISOTROPY / stride)))


def _get_segmentation_templates(context: SearchContext) -> list[ArchitectureTemplate]:
    """The stem's stride is as large as the thinnest class allows, and a patch spans several objects."""
    side = max(context.image_shape)
    stride = _floor_power_of_two(min(context.min_thickness / 2.5, side / 48, 8))

    def make_template(
        stride: int, feature_side: int, growth: float, separable_from: int = NEVER_SEPARABLE, extra_levels: int = 0
    ) -> ArchitectureTemplate:
        crop = stride * feature_side
        levels = max(2, round(math.log2(min(crop, side) / stride / 4))) + extra_levels
        return ArchitectureTemplate(
            stride, levels, growth, separable_from, crop, 16 if min(crop, side) <= 32 * stride else 8
        )

    feature_side = 32 if context.min_thickness < 5 * stride and side > 64 * stride else 64
    other_stride = stride // 2 if stride >= 4 else stride * 2
    return [
        make_template(stride, feature_side, 1.25),
        make_template(stride, feature_side, 1.15, separable_from=2, extra_levels=1),
        make_template(other_stride, 64, 1.25, separable_from=3),
        make_template(stride, 96 - feature_side, 1.15),
        make_template(stride, feature_side, 1.15, separable_from=1),
        make_template(stride, 128, 1.25, separable_from=3),
    ]


def _get_classification_templates(context: SearchContext) -> list[ArchitectureTemplate]:
    """The stem's stride leaves 28 to 55 pixels on a side, and pooling about 6."""
    side = max(context.image_shape)
    stride = _floor_power_of_two(side / 28)

    def make_template(
        stride: int, growth: float, separable_from: int = NEVER_SEPARABLE, extra_levels: int = 0
    ) -> ArchitectureTemplate:
        return ArchitectureTemplate(
            stride, max(1, round(math.log2(side / stride / 3))) + extra_levels, growth, separable_from
        )

    return [
        make_template(stride, 1.7),
        make_template(stride, 1.5, extra_levels=1),
        make_template(stride * 2, 1.5, extra_levels=1),
        make_template(stride // 2 or 1, 1.6, separable_from=2),
    ]


def _build_widest(
    context: SearchContext, template: ArchitectureTemplate, max_step_cost: float, limit_fraction: float
) -> Genome:
    best = _build_genome(context, template, BASE_WIDTHS[0])
    for base in BASE_WIDTHS[1:]:
        genome = _build_genome(context, template, base)
        is_too_slow = base > MIN_COSTLY_WIDTH and context.estimate_step_cost(genome) > max_step_cost
        if is_too_slow or not context.fits(genome, limit_fraction):
            break
        best = genome
    return best


def _build_genome(context: SearchContext, template: ArchitectureTemplate, base: float) -> Genome:
    multipliers = (min(template.growth**level, MAX_WIDTH_RATIO) for level in range(template.levels))
    widths = tuple(_round_width(base * multiplier) for multiplier in multipliers)
    planar_levels = _count_planar_levels(context, template.stride)
    design = compact.Design(template.stride, widths, template.separable_from, context.spatial_rank, planar_levels)
    network = compact.compact_unet if context.task.segmentation else compact.compact_classifier
    genome = network(design, context.channel_count, context.task.outputs)
    batch_size = template.batch_size or genome.recipe.batch_size
    genome = genome.with_recipe(crop=template.crop, crop_depth=template.crop_depth, batch_size=batch_size)
    return context.settled(genome.with_recipe(**compact.STRONG_AUGMENTATION) if context.has_few_patients else genome)


def _round_width(width: float) -> int:
    """The nearest of 2, 4, 6, 8, 12, 16, 24, 32, ..."""
    step = max(2, _floor_power_of_two(width / 2))
    return int(step * round(width / step))
