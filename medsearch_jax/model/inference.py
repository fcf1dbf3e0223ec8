"""Runs a network over images of any size, in bounded memory and with few XLA executables.

Segmentation pads images to a few bucket sizes, and splits large ones into overlapping tiles. Neither changes the
prediction: layers see each image's true edge, and tiles overlap by the network's receptive field.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from medsearch_jax.genome import Genome, Size

TILE_SIDE = 768
VOLUME_TILE_SIDE = 128
MAX_TILE_VALUES = 2**25  # Pixels times logits.
BATCH_PIXELS = 2**18
BATCH_SIZES = (1, 8, 64)
CONCURRENT_BATCHES = 2  # XLA spreads a small network over cores poorly.
QUEUE_VALUES = 2**24  # Pixels times logits.

# Maps a batch of raw images and their unpadded shapes (None if no image is padded) to one output for each.
type Apply = Callable[[np.ndarray, np.ndarray | None], jax.Array]


class Request(NamedTuple):
    """A [*spatial, channels] image, the function to run on it, and the overlap of its tiles' outputs."""

    image: np.ndarray
    apply: Apply
    margin: int = 0


class Span(NamedTuple):
    """A tile's extent along one axis of its image. Each range contains the next.

    Attributes:
        input: the pixels that the network sees.
        output: the pixels whose outputs are returned.
        core: the pixels that belong to this tile alone.
    """

    input: slice
    output: slice
    core: slice


class Tile(NamedTuple):
    """A part of a request's image, with a span for each spatial axis."""

    request: Request
    spans: tuple[Span, ...]

    @property
    def is_last(self) -> bool:
        """Whether no tile of the same image follows."""
        return all(span.core.stop == side for span, side in zip(self.spans, self.request.image.shape, strict=False))

    @property
    def pixels(self) -> np.ndarray:
        """The network's input."""
        return self.request.image[tuple(span.input for span in self.spans)]


def run_tiles(genome: Genome, requests: Iterable[Request]) -> Iterator[tuple[Tile, np.ndarray]]:
    """Yields each request's tiles in order, each with the output for its `output` spans, or a classifier's."""
    values_per_pixel = 2 if genome.output.is_global else max(2, genome.output.channels)
    queue, queued_values = [], 0
    for request in requests:
        sides = request.image.shape[:-1]
        axis_spans = (_split_axis(genome, axis, side, request.margin) for axis, side in enumerate(sides))
        for spans in itertools.product(*axis_spans):
            queue.append(tile := Tile(request, spans))
            queued_values += tile.pixels[..., 0].size * values_per_pixel
            if queued_values >= QUEUE_VALUES and len(queue) >= CONCURRENT_BATCHES:
                yield from _run_queue(genome, queue)
                queue, queued_values = [], 0
    yield from _run_queue(genome, queue)


def run_images(apply: Apply, genome: Genome, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the whole output for each [*spatial, channels] image, in order."""
    result = None
    for tile, output in run_tiles(genome, (Request(image, apply) for image in images)):
        if result is None and tile.is_last:
            yield np.array(output)
            continue
        if result is None:
            result = np.empty(tile.request.image.shape[:-1] + output.shape[len(tile.spans) :], output.dtype)
        result[tuple(span.core for span in tile.spans)] = output
        if tile.is_last:
            yield result
            result = None


def get_max_batch_size(size: Size) -> int:
    """Returns the largest batch size for images of a size."""
    return max(1, min(BATCH_PIXELS // math.prod(size), BATCH_SIZES[-1]))


def _run_queue(genome: Genome, tiles: list[Tile]) -> Iterator[tuple[Tile, np.ndarray]]:
    inputs, indices_by_key = [tile.pixels for tile in tiles], collections.defaultdict(list)
    shapes = [pixels.shape[:-1] for pixels in inputs]
    padded_shapes = shapes if genome.output.is_global else _choose_padded_shapes(shapes)
    for index, (tile, shape, padded_shape) in enumerate(zip(tiles, shapes, padded_shapes, strict=True)):
        indices_by_key[tile.request.apply, padded_shape, padded_shape != shape].append(index)
    batches = []
    for (apply, padded_shape, is_padded), indices in indices_by_key.items():
        batch_size = min([get_max_batch_size(padded_shape), *(size for size in BATCH_SIZES if size >= len(indices))])
        for batch_indices in itertools.batched(indices, batch_size, strict=False):
            batches.append((apply, (batch_size, *padded_shape), is_padded, batch_indices))

    def run_batch(batch: tuple[Apply, tuple[int, ...], bool, tuple[int, ...]]) -> Iterator[tuple[int, np.ndarray]]:
        apply, shape, is_padded, indices = batch
        images = np.zeros((*shape, inputs[indices[0]].shape[-1]), np.float32)
        unpadded_shapes = np.ones((len(images), len(shape) - 1), np.int32)
        for row, index in enumerate(indices):
            unpadded_shapes[row] = inputs[index].shape[:-1]
            images[row][tuple(slice(side) for side in inputs[index].shape)] = inputs[index]
        return zip(indices, np.asarray(apply(images, unpadded_shapes if is_padded else None)), strict=False)

    if len(batches) > 1:
        with ThreadPoolExecutor(CONCURRENT_BATCHES) as pool:
            outputs = dict(itertools.chain.from_iterable(pool.map(run_batch, batches)))
    else:
        outputs = dict(itertools.chain.from_iterable(map(run_batch, batches)))
    for index, tile in enumerate(tiles):
        window = [slice(s.output.start - s.input.start, s.output.stop - s.input.start) for s in tile.spans]
        yield tile, outputs.pop(index)[... if genome.output.is_global else tuple(window)]


def _choose_padded_shapes(shapes: list[Size]) -> list[Size]:
    """Rounds each side up to a bucket. Small volumes share one shape, since padding them is cheaper than compiling."""
    buckets = [tuple(map(_get_bucket_size, shape)) for shape in shapes]
    common = tuple(map(max, zip(*buckets, strict=True)))
    return [common] * len(shapes) if len(common) == 3 and math.prod(common) <= BATCH_PIXELS else buckets


def _get_bucket_size(side: int) -> int:
    """The first of 32, 48, 64, 96, 128, 192, ... that is at least `side`."""
    power = max(32, 1 << (side - 1).bit_length())
    return power * 3 // 4 if power > 32 and side <= power * 3 // 4 else power


def _split_axis(genome: Genome, axis: int, side: int, margin: int) -> list[Span]:
    """Covers one axis with tiles that start at multiples of the network's largest stride."""
    whole = [Span(*[slice(0, side)] * 3)]
    rank = genome.spatial_rank
    tile_side = VOLUME_TILE_SIDE if rank == 3 else TILE_SIDE
    if tile_side**rank * genome.output.channels > MAX_TILE_VALUES:
        tile_side //= 2
    if genome.output.is_global or side <= tile_side:
        return whole
    stride = int(np.lcm.reduce([spec.strides[axis] for spec in genome.specs.values()]))
    halo = -(-(genome.output.receptive_field_radius[axis] + margin) // stride) * stride
    tile_side = _get_bucket_size(max(tile_side, 4 * halo, stride))
    has_few_logits = (2 * tile_side) ** rank * genome.output.channels <= MAX_TILE_VALUES
    if side <= (2 * tile_side if has_few_logits else tile_side):
        return whole
    step = (tile_side - 2 * halo) // stride * stride
    return [
        Span(*(slice(max(start - extra, 0), min(start + step + extra, side)) for extra in (halo, margin, 0)))
        for start in range(0, side, step)
    ]
