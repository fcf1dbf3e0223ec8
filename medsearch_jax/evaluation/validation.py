"""Scores candidate networks on the validation split. Predictions are reduced on the device."""

import collections
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled

from medsearch_jax.data import stretch_slices
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.errors import UserError
from medsearch_jax.evaluation.fitness import count_overlaps, score_classification, score_segmentation
from medsearch_jax.genome import Genome, Node, Task
from medsearch_jax.metrics import choose_thresholds
from medsearch_jax.model import Network, Variables, make_variable_template
from medsearch_jax.model.trained import normalize_pixels
from medsearch_jax.training.compilation import compile_async
from medsearch_jax.training.config import get_max_patch_shape
from medsearch_jax.training.loader import TrainLoader

MAX_IMAGES = 2048
MAX_MASK_PIXELS = 2**22
PIXELS_PER_BATCH = 2**18
MAX_BATCH_SIZE = 64
CONCURRENT_BATCHES = 2  # XLA spreads a small network over CPU cores poorly.


class Score(NamedTuple):
    """A network's validation score.

    Attributes:
      per_image_scores: `[image_count]`. Their mean is the score, and their spread its sampling noise.
      thresholds: for a sigmoid classifier, each logit's decision threshold.
    """

    per_image_scores: np.ndarray
    thresholds: tuple[float, ...] = ()

    @property
    def value(self) -> float:
        return float(self.per_image_scores.mean())


class Region(NamedTuple):
    """The part of a validation example that is scored."""

    row: int
    slices: tuple[slice, ...] = ()


class _Batch(NamedTuple):
    pixels: Any  # [batch, *spatial, channels], raw.
    masks: Any  # [batch, *spatial], with IGNORE_INDEX in the padding; None for classification.
    unpadded_shapes: Any  # [batch, rank]; None if no image is padded.


class Evaluator:
    """Scores networks on the whole validation split or, if it is large, on one fixed sample of it.

    Args:
      loader: the data set or fold.
      fitness: the name of the score.
      fit_thresholds: whether thresholds are fitted on the validation split. If not, they are the classes' prevalence.
      gpu_kernels: as in `ExecutionOptions`.
    """

    def __init__(
        self,
        loader: TrainLoader,
        fitness: str = "smooth",
        fit_thresholds: bool = True,
        gpu_kernels: str = "deterministic",
    ) -> None:
        if fitness not in ("smooth", "accuracy") and (fitness == "dice") != loader.task.segmentation:
            raise UserError(f"--fitness={fitness} does not apply to {loader.dataset.schema.task}. Omit the flag.")
        self._loader, self._dataset, self._task = loader, loader.dataset, loader.task
        self._examples = loader.examples
        self._fitness, self._fit_thresholds, self._gpu_kernels = fitness, fit_thresholds, gpu_kernels

    def compile(self, genome: Genome) -> list[Future[Compiled]]:
        """Starts compiling what `score` runs, and returns the future executable of each batch."""
        arguments = (make_variable_template(genome), self._loader.split.normalization_stats)
        static_arguments = {"nodes": genome.nodes, "task": self._task, "fitness": self._fitness}
        return [
            compile_async(_reduce_batch, *arguments, batch, gpu_kernels=self._gpu_kernels, **static_arguments)
            for _, batch in self._batches
        ]

    def score(self, genome: Genome, variables: Variables) -> Score:
        """Scores a network in inference mode. The score is NaN if its outputs are."""
        arguments = jax.device_put((variables, self._loader.split.normalization_stats))

        def run_batch(executable: Future[Compiled], indices: list[int], batch: _Batch) -> np.ndarray:
            return np.asarray(executable.result()(*arguments, batch))[: len(indices)]

        indices, batches = zip(*self._batches, strict=True)
        with ThreadPoolExecutor(CONCURRENT_BATCHES) as pool:
            outputs = np.concatenate(list(pool.map(run_batch, self.compile(genome), indices, batches)))
        outputs = outputs[np.argsort(np.concatenate(indices))]
        if not np.isfinite(outputs).all():
            return Score(np.full(len(outputs), np.nan))
        if self._dataset.labels is None:
            return Score(score_segmentation(self._fitness, outputs))
        labels = self._dataset.labels[[region.row for region in self.regions], -self._task.outputs :]
        prevalence = self._loader.prevalence
        scores = score_classification(self._fitness, outputs, labels, prevalence)
        if not self._task.sigmoid:
            return Score(scores)
        return Score(scores, choose_thresholds(labels, outputs, prevalence) if self._fit_thresholds else (*prevalence,))

    @functools.cached_property
    def regions(self) -> list[Region]:
        """What is scored, in the order of `Score.per_image_scores`."""
        rng = np.random.default_rng(0)
        rows = rng.permutation(self._examples.get_rows("val"))[:MAX_IMAGES]
        if not self._task.segmentation:
            return [Region(row) for row in np.sort(rows).tolist()]
        sizes = np.minimum(self._examples.shapes[rows], get_max_patch_shape(self._examples.spatial_rank)).prod(1)
        return [self._choose_region(rng, row) for row in rows[np.cumsum(sizes) <= MAX_MASK_PIXELS].tolist()]

    def _choose_region(self, rng: np.random.Generator, row: int) -> Region:
        """The whole of a small example, or the part of a large one around a random foreground pixel."""
        shape, mask = self._examples.shapes[row], self._examples.get_mask(row)
        region_shape = np.minimum(shape, get_max_patch_shape(len(shape)))
        if (region_shape == shape).all():
            return Region(row)
        foreground = np.flatnonzero((mask > 0) & (mask != IGNORE_INDEX))
        center = np.array(np.unravel_index(rng.choice(foreground if len(foreground) else mask.size), shape))
        corner = np.clip(center - region_shape // 2, 0, shape - region_shape)
        return Region(row, tuple(map(slice, corner.tolist(), (corner + region_shape).tolist(), strict=True)))

    def _get_image(self, region: Region) -> np.ndarray:
        image = self._examples.get_image(region.row)[region.slices]
        is_volume_classifier = self._examples.spatial_rank == 3 and not self._task.segmentation
        return stretch_slices(image, self._loader.image_shape[0]) if is_volume_classifier else image

    @functools.cached_property
    def _batches(self) -> list[tuple[list[int], _Batch]]:
        """Each batch with the indices of its regions. Every padded shape costs a compilation for every network."""
        shapes = np.array([self._get_image(region).shape[:-1] for region in self.regions])
        buckets = collections.defaultdict(list)
        for index, shape in enumerate(shapes):
            buckets[int(shape.max()).bit_length() if self._task.segmentation else tuple(shape)].append(index)
        batches = []
        for indices in buckets.values():
            padded_shape = shapes[indices].max(0)
            max_size = np.clip(PIXELS_PER_BATCH // padded_shape.prod(), 1, MAX_BATCH_SIZE)
            chunks = np.array_split(indices, -(-len(indices) // max_size))
            is_padded = bool((shapes[indices] != padded_shape).any())
            batches += [(c.tolist(), self._make_batch(c, (len(chunks[0]), *padded_shape), is_padded)) for c in chunks]
        return batches

    def _make_batch(self, indices: np.ndarray, shape: tuple[int, ...], is_padded: bool) -> _Batch:
        pixels = np.zeros((*shape, self._dataset.schema.channels), self._dataset.pixels.dtype)
        masks = np.full(shape, IGNORE_INDEX, np.uint8) if self._task.segmentation else None
        unpadded_shapes = np.ones((len(pixels), len(shape) - 1), np.int32)
        for position, region in enumerate(self.regions[index] for index in indices):
            image = self._get_image(region)
            unpadded_shapes[position], window = image.shape[:-1], tuple(map(slice, image.shape[:-1]))
            pixels[position][window] = image
            if masks is not None:
                masks[position][window] = self._examples.get_mask(region.row)[region.slices]
        return jax.device_put(_Batch(pixels, masks, unpadded_shapes if is_padded else None))


def _reduce_batch(
    variables: Variables, stats: Array, batch: _Batch, nodes: tuple[Node, ...], task: Task, fitness: str
) -> Array:
    """`[batch, 3, class_count]` overlap counts for segmentation, or `[batch, logit_count]` probabilities."""
    images = normalize_pixels(batch.pixels, stats)
    logits: Any = Network(Genome(nodes)).apply(variables, images, unpadded_shape=batch.unpadded_shapes)
    return (
        count_overlaps(fitness, task.probabilities(logits), batch.masks) if task.segmentation else task.activate(logits)
    )
