"""From a data set to the arrays that a training step reads."""

import functools

import jax
import numpy as np

from medsearch_jax.data import Dataset, Examples
from medsearch_jax.genome import Size
from medsearch_jax.model import get_task
from medsearch_jax.model.trained import get_normalization_stats
from medsearch_jax.training.batches import ResidentImages
from medsearch_jax.training.config import MAX_VOLUME_PATCH_SHAPE
from medsearch_jax.training.sampling import TrainSplit

MAX_RESIDENT_BYTES_ON_CPU = 2**30
MAX_RESIDENT_VALUES = 2**31  # The device indexes pixels with 32 bits.
MAX_CLASS_WEIGHT = 10.0
RARE_CLASS_FRACTION = 0.02
MAX_SURVEYED_IMAGES = 4096
FOREGROUND_POINT_COUNT = 2**15
POINTS_PER_IMAGE = 8


def get_input_shape(examples: Examples) -> Size:
    """The spatial shape of a typical training example. A 3D classifier's depth is limited, as it stretches volumes."""
    shape = examples.get_typical_shape()
    if examples.spatial_rank == 3 and examples.dataset.labels is not None:
        return min(shape[0], MAX_VOLUME_PATCH_SHAPE[0]), *shape[1:]
    return shape


def get_max_resident_bytes() -> int:
    """The most bytes of images that stay on the default device: a quarter of an accelerator's memory."""
    memory_stats = jax.local_devices()[0].memory_stats()
    return memory_stats["bytes_limit"] // 4 if memory_stats else MAX_RESIDENT_BYTES_ON_CPU


class ImageBuffer:
    """A data set's pixels, masks and labels, which all its folds share.

    Args:
      dataset: the data.
      streamed: whether the pixels stay in host memory. By default they do if they are too large for the device.
    """

    def __init__(self, dataset: Dataset, streamed: bool | None = None) -> None:
        if streamed is None:
            byte_count = dataset.pixels.nbytes + (0 if dataset.masks is None else dataset.masks.nbytes)
            streamed = byte_count > get_max_resident_bytes() or dataset.pixels.size >= MAX_RESIDENT_VALUES
        self.dataset, self.streamed = dataset, streamed
        labels = None if dataset.labels is None else dataset.labels[:, -get_task(dataset.schema).outputs :]
        self.labels, self.shapes = jax.device_put((labels, dataset.shapes.astype(np.int32)))

    @functools.cached_property
    def resident_images(self) -> ResidentImages:
        """All images on the device. They are copied on first use."""
        arrays = (self.dataset.pixels, self.dataset.masks, self.dataset.offsets.astype(np.int32))
        pixels, masks, offsets = jax.device_put(jax.tree.map(np.asarray, arrays))
        return ResidentImages(pixels, masks, offsets, self.shapes)


class TrainLoader:
    """The training split of a data set or of one of its folds.

    Args:
      dataset: the data or the fold.
      buffer: the whole data set's, to share its device memory.
      spatial_rank: 2 to train on images and slices, or 3 on volumes.

    Attributes:
      task: what the targets mean.
      examples: the data at that rank.
      image_shape: a typical training example's spatial shape.
    """

    def __init__(self, dataset: Dataset, buffer: ImageBuffer | None = None, spatial_rank: int = 2) -> None:
        self.dataset, self.buffer = dataset, buffer or ImageBuffer(dataset)
        self.examples = Examples(dataset, spatial_rank)
        self.task, self.image_shape = get_task(dataset.schema), get_input_shape(self.examples)

    @functools.cached_property
    def prevalence(self) -> np.ndarray:
        """For classification, the `[logit_count]` fractions of positive training images, smoothed away from 0 and 1."""
        assert self.dataset.labels is not None
        labels = self.dataset.labels[self.examples.get_rows("train"), -self.task.outputs :]
        return ((labels == 1).sum(0) + 0.5) / ((labels >= 0).sum(0) + 1)

    @functools.cached_property
    def split(self) -> TrainSplit:
        """The training rows and what is fitted on them, as NumPy arrays."""
        rng = np.random.default_rng(0)
        rows, examples = rng.permutation(self.examples.get_rows("train")), self.examples
        points = self._sample_foreground_points(
            rng, rng.permutation(self.dataset.indices("train"))[:MAX_SURVEYED_IMAGES]
        )
        return TrainSplit(
            rows=np.resize(rows, len(self.dataset)).astype(np.int32),
            row_count=np.int32(len(rows)),
            extents=np.column_stack([examples.first_rows, examples.shapes[:, :-2].prod(1)]).astype(np.int32),
            foreground_points=np.resize(points, (FOREGROUND_POINT_COUNT, 3)).astype(np.int32),
            has_rare_classes=np.bool(len(points)),
            normalization_stats=get_normalization_stats(self.dataset.schema),
            class_weights=self._compute_class_weights(),
        )

    def _compute_class_weights(self) -> np.ndarray:
        """For each logit's class, the square root of how much rarer it is than the others."""
        if self.task.segmentation:
            return np.ones(self.task.outputs, np.float32)
        prevalence = self.prevalence
        odds = (1 - prevalence) / prevalence if self.task.sigmoid else 1 / (len(prevalence) * prevalence)
        return np.clip(np.sqrt(odds), 1 / MAX_CLASS_WEIGHT, MAX_CLASS_WEIGHT).astype(np.float32)

    def _sample_foreground_points(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """`[point_count, 3]` as (row, y, x), equally many on each class that covers few pixels. Empty if none does."""
        if not self.task.segmentation:
            return np.zeros((0, 3))
        get_mask, class_count = self.dataset.mask, self.task.classes
        counts = np.array([np.bincount(get_mask(row).ravel(), minlength=class_count)[:class_count] for row in rows])
        totals = counts.sum(0)
        rare_classes = np.flatnonzero((totals > 0) & (totals < RARE_CLASS_FRACTION * totals.sum()))
        samples = [np.zeros((0, 3))]
        for class_index in rare_classes:
            points = [
                (row, *point)
                for row in rows[counts[:, class_index] > 0]
                for point in rng.choice(np.argwhere(get_mask(row) == class_index), POINTS_PER_IMAGE)
            ]
            samples.append(np.resize(rng.permutation(points), (FOREGROUND_POINT_COUNT // len(rare_classes), 3)))
        return np.concatenate(samples)
