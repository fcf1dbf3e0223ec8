"""A trained network with the preprocessing that it needs to read an image."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from medsearch_jax.data import DataSchema, Dataset, Examples, Sample, as_sample, resize, stretch_slices
from medsearch_jax.data.formats.geometry import make_spacing
from medsearch_jax.data.preprocessing.label_schema import LabelSchema
from medsearch_jax.data.preprocessing.pipeline import Preprocessing, find_nearest_indices
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome, Size, Task
from medsearch_jax.model import runtime
from medsearch_jax.model.inference import Apply, run_images
from medsearch_jax.model.network import Network
from medsearch_jax.model.segmentation import MaskRequest, Window, predict_masks
from medsearch_jax.model.variables import Variables, check_variables


def get_task(schema: LabelSchema) -> Task:
    """Returns the task that a label schema poses."""
    return Task(schema.task == "segmentation", len(schema.classes), schema.multilabel)


def get_normalization_stats(preprocessing: Preprocessing) -> np.ndarray:
    """Returns the low, high, mean and std that `normalise` takes, as [4, channels]."""
    return np.array([preprocessing.low, preprocessing.high, preprocessing.mean, preprocessing.std], np.float32)


def normalize_pixels(pixels: jax.Array, stats: jax.Array) -> jax.Array:
    """Converts [..., channels] pixels to the network's input: (clip(x, low, high) - mean) / std."""
    return (jnp.clip(pixels.astype(jnp.float32), stats[0], stats[1]) - stats[2]) / stats[3]


class SlicePrediction(NamedTuple):
    """The true and the predicted [height, width] class indices of one slice of a sample's own grid.

    Attributes:
      row: the data set's row that it is predicted from.
      slice_index: its index in its volume.
    """

    row: int
    slice_index: int
    truth: np.ndarray
    predicted: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A genome with trained weights, its preprocessing and its class names.

    Attributes:
      genome: the network.
      variables: its weights.
      schema: the preprocessing and the label schema.
      size: the typical training example's spatial shape, at which FLOPs are stated. A 3D classifier stretches every
        volume to it.
      thresholds: for binary and multi-label classifiers, the probability from which each logit's
        class is predicted. Otherwise empty: the most probable class is predicted.
      trained_on: sorted content hashes of the training images, for detecting them in later data.
      perceptual_hashes: [images, bytes] uint8, for detecting their near-duplicates.
    """

    genome: Genome
    variables: Variables
    schema: DataSchema
    size: Size
    thresholds: tuple[float, ...] = ()
    trained_on: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    perceptual_hashes: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0), np.uint8))

    def __post_init__(self) -> None:
        actual, expected = (
            (self.genome.channels, self.genome.output.channels),
            (self.schema.channels, self.task.outputs),
        )
        if actual != expected:
            raise UserError(f"The genome has {actual} channels and logits, and the data needs {expected}.")

    @property
    def task(self) -> Task:
        return get_task(self.schema)

    @property
    def params(self) -> int:
        return self.genome.params

    @property
    def flops(self) -> int:
        return self.genome.flops(self.size)

    def __repr__(self) -> str:
        return f"Model({self.schema.task}, {self.params:,} parameters, {self.flops:,} FLOPs)"

    def normalize(self, pixels: np.ndarray) -> jax.Array:
        """Returns the network's input for [..., channels] pixels as `Dataset.image` gives them."""
        return normalize_pixels(jnp.asarray(pixels), jnp.asarray(get_normalization_stats(self.schema)))

    def replace_variables(self, variables: Variables, dataset: Dataset, rows: np.ndarray) -> Model:
        """Returns a copy with other `variables`, which also records that it trained on `rows` of `dataset`."""
        check_variables(self.genome, variables)
        perceptual_hashes = [*self.perceptual_hashes, *dataset.perceptual_hashes[rows]]
        return dataclasses.replace(
            self,
            variables=jax.device_get(variables),
            trained_on=np.union1d(self.trained_on, dataset.hashes[rows]),
            perceptual_hashes=np.unique(perceptual_hashes, axis=0),
        )

    def predict(
        self, images: Iterable[np.ndarray], *, spacing: Sequence[float] | None = None, allow_mismatch: bool = False
    ) -> list[np.ndarray]:
        """Predicts arrays of raw pixels.

        Args:
          images: each [height, width], [height, width, channels], or a volume [slices, height, width, channels].
          spacing: their millimetres between columns, rows and optionally slices, as in --spacing. By default they
            are taken to have the training spacing.
          allow_mismatch: whether to accept images that are unlike the training data.

        Returns:
          For each image, a mask of class indices at its size, or the probability of each class. A 2D classifier
          gives those of each slice of a volume.
        """
        arrays = [np.asarray(image) for image in images]
        if any(array.ndim not in (2, 3, 4) for array in arrays):
            raise UserError("predict takes a list of images, each [height, width] or [height, width, channels].")
        if spacing is None:
            spacing = self.schema.describe_spacing() or (math.nan, math.nan)
        elif np.shape(spacing) not in ((2,), (3,)) or not all(0 < value < math.inf for value in spacing):
            raise UserError(f"spacing must be 2 or 3 positive numbers, in millimetres, got {spacing}.")
        sample_spacing = make_spacing(*(*spacing, math.nan)[2::-1])
        samples = (dataclasses.replace(as_sample(array), spacing=sample_spacing) for array in arrays)
        outputs = self.predict_samples((sample, self.prepare(sample, allow_mismatch)) for sample in samples)
        has_slices = self.task.segmentation or self.genome.spatial_rank == 2
        return [
            output if array.ndim == 4 and has_slices else output[0]
            for output, array in zip(outputs, arrays, strict=True)
        ]

    def prepare(self, sample: Sample, allow_mismatch: bool = False) -> np.ndarray:
        """Checks a standardized sample, and returns its [slices, height, width, channels] on the training grid."""
        if self.genome.spatial_rank == 3 and len(sample.pixels) == 1 and not allow_mismatch:
            raise UserError("it is a single image, and the model is 3D; give it volumes, or pass --allow_mismatch")
        return self.schema.prepare(sample, allow_mismatch)

    def predict_samples(self, samples: Iterable[tuple[Sample, np.ndarray]]) -> Iterator[np.ndarray]:
        """Predicts standardized samples, each given with its prepared pixels. Slices of many samples share batches.

        Yields:
          [slices, height, width] class indices on each sample's own grid, or [slices, classes] probabilities, with
          one row for a 3D classifier.
        """
        pending: collections.deque[tuple[int, np.ndarray | slice]] = collections.deque()
        is_3d = self.genome.spatial_rank == 3

        def iterate_requests() -> Iterator[MaskRequest]:
            for sample, pixels in samples:
                rows: np.ndarray | slice = slice(None)
                if self.schema.resample_slices:
                    rows = find_nearest_indices(self.schema.select_slices(sample), np.arange(len(sample.pixels)))
                images = pixels[None] if is_3d else pixels
                pending.append((len(images), rows))
                yield from (MaskRequest(image, (*image.shape[:-3], *sample.pixels.shape[1:3])) for image in images)

        if self.task.segmentation:
            outputs = self._predict_masks(iterate_requests())
        else:
            outputs = self.probabilities(request.image for request in iterate_requests())
        for first_output in outputs:
            row_count, rows = pending.popleft()
            if is_3d and self.task.segmentation:
                yield first_output[rows]
            else:
                yield np.stack([first_output, *itertools.islice(outputs, row_count - 1)])[rows]

    def predict_rows(
        self,
        dataset: Dataset,
        rows: Iterable[int],
        on_probabilities: Callable[[int, int, np.ndarray, np.ndarray], None] | None = None,
    ) -> Iterator[SlicePrediction]:
        """Yields the masks that `predict` would write for rows of a segmentation data set, with the true ones.

        Args:
          on_probabilities: called with (row, class index, true class indices, probabilities) for each class and
            each window of a slice, before that slice is yielded.

        Raises:
          UserError: a probability is NaN.
        """
        examples = Examples(dataset, self.genome.spatial_rank)
        # For each example, its first row and the (slice index, true class indices) pairs of each requested row.
        pending: collections.deque[tuple[int, dict[int, list[tuple[int, np.ndarray]]]]] = collections.deque()

        def observe_window(window: Window, class_index: int, probabilities: np.ndarray) -> None:
            first_row, truths = pending[0]
            row = first_row + (window[0] if isinstance(window[0], int) else 0)
            if np.isnan(probabilities).any():
                raise UserError(
                    f"The model's prediction for {dataset.names[row]} is NaN, so it cannot be scored. "
                    "Train again, in a new --workdir and with a lower --learning_rate."
                )
            if on_probabilities:
                for _, truth in truths.get(row, ()):
                    on_probabilities(row, class_index, truth[window[-2:]], probabilities)

        def iterate_requests() -> Iterator[MaskRequest]:
            for first_row, members in itertools.groupby(map(int, rows), lambda row: int(examples.first_rows[row])):
                truths = {row: list(dataset.iterate_native_masks(row)) for row in members}
                if shapes := [truth.shape for pairs in truths.values() for _, truth in pairs]:
                    pending.append((first_row, truths))
                    image = examples.get_image(first_row)
                    yield MaskRequest(image, (*image.shape[:-3], *shapes[0]), observe_window)

        for predicted in self._predict_masks(iterate_requests()):
            first_row, truths = pending.popleft()
            slices = predicted.reshape(-1, *predicted.shape[-2:])
            for row, pairs in truths.items():
                yield from (SlicePrediction(row, index, truth, slices[row - first_row]) for index, truth in pairs)

    def probabilities(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields class probabilities for images as `DataSchema.prepare` or `Dataset.image` gives them.

        A 3D model takes whole volumes. Each output is [*spatial, classes] for segmentation, and otherwise [classes].
        """
        if self.genome.spatial_rank == 3 and not self.task.segmentation:
            images = (stretch_slices(volume, self.size[0]) for volume in images)
        return run_images(self._apply_probabilities, self.genome, images)

    def decode_probabilities(self, probabilities: np.ndarray, size: Size | None = None) -> np.ndarray:
        """Returns class indices for [..., classes] probabilities, or for multi-label targets, a boolean for each.

        A mask's probabilities are first resized to `size`, if that differs from their own.
        """
        if self.task.multilabel:
            return probabilities >= np.array(self.thresholds)
        if self.thresholds:
            return (probabilities[..., 1] >= self.thresholds[0]).astype(np.uint8)
        if size is not None:
            probabilities = resize(probabilities, (size[0], size[1]))
        if self.task.classes == 2:  # Several times faster than argmax over so short an axis.
            return (probabilities[..., 1] > probabilities[..., 0]).astype(np.uint8)
        return probabilities.argmax(-1).astype(np.uint8 if self.task.segmentation else np.int64)

    def _predict_masks(self, requests: Iterable[MaskRequest]) -> Iterator[np.ndarray]:
        return predict_masks(self.genome, self._apply_classes, self._apply_probabilities, requests)

    @functools.cached_property
    def _apply_probabilities(self) -> Apply:
        return self._compile(self.task.probabilities)

    @functools.cached_property
    def _apply_classes(self) -> Apply:
        return self._compile(_decode_logits)

    def _compile(self, decode: Callable[[jax.Array], jax.Array]) -> Apply:
        runtime.configure()
        network = Network(self.genome)

        @jax.jit
        def apply(variables: Variables, stats: jax.Array, pixels: jax.Array, shapes: jax.Array | None) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return decode(
                    jnp.asarray(network.apply(variables, normalize_pixels(pixels, stats), unpadded_shape=shapes))
                )

        return functools.partial(apply, *jax.device_put((self.variables, get_normalization_stats(self.schema))))


def _decode_logits(logits: jax.Array) -> jax.Array:
    """The uint8 index of the most probable class. A single logit is that of class 1."""
    return (logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1)).astype(jnp.uint8)
