"""The data that a training step takes, and the function that turns it into a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from medsearch_jax.genome import Genome, Node
from medsearch_jax.model import Network, Variables
from medsearch_jax.training import augmentation as augment
from medsearch_jax.training.augmentation import ImageLayout
from medsearch_jax.training.config import Augmentation, BatchConfig
from medsearch_jax.training.sampling import PatchParams, TrainSplit, get_dropout_key, sample_patch_params

TEACHER_WEIGHT = 0.5


class Batch(NamedTuple):
    """The input of one forward and backward pass.

    Attributes:
      images: `[batch, *patch_shape, channels]`, normalized.
      targets: `[batch, *patch_shape, logit_count]`, or `[batch, logit_count]` for classification. Negative if unknown.
      dropout_key: a PRNG key.
    """

    images: Array
    targets: Array
    dropout_key: Array


class ResidentImages(NamedTuple):
    """A whole data set on the device.

    Attributes:
      pixels: `[pixel_count, channels]`, raw.
      masks: `[pixel_count]` class indices, or None.
      offsets: `[image_count]` int32, each image's first pixel.
      shapes: `[image_count, 2]` int32.
    """

    pixels: Any
    masks: Any
    offsets: Any
    shapes: Any


class StreamedImages(NamedTuple):
    """The image regions that consecutive steps read, with the patch parameters that selected them.

    Attributes:
      pixels: `[pixel_count, channels]`, raw.
      masks: `[pixel_count]` class indices, or None.
      first_step: int32, the step at index 0 of the next two.
      patch_params: with a leading axis of steps.
      layout: with a leading axis of steps.
    """

    pixels: Any
    masks: Any
    first_step: Any
    patch_params: PatchParams
    layout: ImageLayout


class Teacher(struct.PyTreeNode):
    """A trained network whose predictions are mixed into the targets."""

    nodes: tuple[Node, ...] = struct.field(pytree_node=False)
    variables: Variables


class TrainData(NamedTuple):
    """All that a step reads besides its state and key.

    Attributes:
      images: the pixels and masks.
      labels: `[image_count, logit_count]` int8 for classification, or None.
      split: the training rows, and what was fitted on them.
      teacher: the network to distill, or None.
    """

    images: ResidentImages | StreamedImages
    labels: Any
    split: TrainSplit
    teacher: Teacher | None = None


def sample_microbatch(
    config: BatchConfig, data: TrainData, augmentation: Augmentation, key: Array, step: Array, index: Array | int
) -> Batch:
    """Samples and augments microbatch `index` of a step, of `config.batch_size // config.microbatch_count` examples."""
    size = config.batch_size // config.microbatch_count * config.slice_count
    params, layout = jax.tree.map(
        lambda values: jax.lax.dynamic_slice_in_dim(values, index * size, size),
        _get_patch_params(config, data, augmentation, key, step),
    )
    patches = (layout, params.affine, config.patch_shape[-2:])
    images = augment.extract_images(data.images.pixels, data.split.normalization_stats, *patches)
    images = images * params.gain[:, None, None, None] + params.bias[:, None, None, None]
    images = images.reshape(-1, *config.patch_shape, images.shape[-1])
    if config.task.segmentation:
        targets = augment.extract_targets(data.images.masks, config.task, *patches).reshape(*images.shape[:-1], -1)
    else:
        labels = data.labels[params.rows[:: config.slice_count]].astype(jnp.float32)
        images, targets = augment.apply_mixup(images, labels, params.mixup_weights[:: config.slice_count])
    images = images.astype(config.precision)
    if data.teacher is not None:
        logits = Network(Genome(data.teacher.nodes)).apply(data.teacher.variables, images)
        predictions = config.task.activate(jnp.asarray(logits, jnp.float32))
        targets = jnp.where(targets < 0, predictions, targets + TEACHER_WEIGHT * (predictions - targets))
    return Batch(images, targets, get_dropout_key(key, step, index))


def _get_patch_params(
    config: BatchConfig, data: TrainData, augmentation: Augmentation, key: Array, step: Array
) -> tuple[PatchParams, ImageLayout]:
    images = data.images
    if isinstance(images, StreamedImages):
        return jax.tree.map(lambda values: values[step - images.first_step], (images.patch_params, images.layout))
    params = sample_patch_params(config, images.shapes, data.split, augmentation, key, step)
    shapes = images.shapes[params.rows]
    return params, ImageLayout(images.offsets[params.rows], shapes[:, 1], shapes)
