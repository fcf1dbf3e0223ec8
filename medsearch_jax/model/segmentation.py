"""Turns a network's tiles into class indices on each image's own grid, one tile and one class at a time."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from medsearch_jax.genome import Genome
from medsearch_jax.model.inference import Apply, Request, Span, Tile, run_tiles

type Window = tuple[int | slice, ...]  # In 3D, a slice index and then rows and columns.
# Takes a window of the output grid, a class index, and that class's probabilities in the window.
type ProbabilityCallback = Callable[[Window, int, np.ndarray], None]


class MaskRequest(NamedTuple):
    """A [*spatial, channels] image on the training grid, and the shape of its mask, which differs only in plane."""

    image: np.ndarray
    shape: tuple[int, ...]
    on_probabilities: ProbabilityCallback | None = None


def predict_masks(
    genome: Genome, apply_classes: Apply, apply_probabilities: Apply, requests: Iterable[MaskRequest]
) -> Iterator[np.ndarray]:
    """Yields each request's uint8 class indices: the argmax of its bilinearly resized probabilities.

    An image that needs no resizing and has no callback is decoded on the device, by `apply_classes`.
    """
    pending: collections.deque[MaskRequest] = collections.deque()

    def make_tile_request(request: MaskRequest) -> Request:
        pending.append(request)
        if request.shape == request.image.shape[:-1]:
            return Request(request.image, apply_probabilities if request.on_probabilities else apply_classes)
        filter_radius = max(1, *(old / new for old, new in zip(request.image.shape, request.shape, strict=False)))
        return Request(request.image, apply_probabilities, math.ceil(filter_radius) + 1)

    mask = None
    for tile, output in run_tiles(genome, map(make_tile_request, requests)):
        request = pending[0]
        if mask is None:
            mask = np.empty(request.shape, np.uint8)
        if tile.request.apply is apply_classes:
            mask[tuple(span.core for span in tile.spans)] = output
        else:
            for slice_window, probabilities in _iterate_slices(tile, output):
                _decode_slice(tile, slice_window, probabilities, mask[slice_window], request.on_probabilities)
        if tile.is_last:
            pending.popleft()
            yield mask
            mask = None


def _iterate_slices(tile: Tile, output: np.ndarray) -> Iterator[tuple[Window, np.ndarray]]:
    """Yields the index of each slice in a tile's core, which is () in 2D, with its [height, width, classes] output."""
    if len(tile.spans) == 2:
        yield (), output
        return
    span = tile.spans[0]
    for index in range(span.core.start, span.core.stop):
        yield (index,), output[index - span.output.start]


def _decode_slice(
    tile: Tile, slice_window: Window, probabilities: np.ndarray, mask: np.ndarray, callback: ProbabilityCallback | None
) -> None:
    """Fills the pixels of the [height, width] `mask` whose centres lie in the tile's core."""
    rows, top, bottom = _map_span(tile.spans[-2], tile.request.image.shape[-3], mask.shape[0])
    columns, left, right = _map_span(tile.spans[-1], tile.request.image.shape[-2], mask.shape[1])
    classes = mask[rows, columns]
    if not classes.size:
        return
    classes[...], highest = 0, np.full(classes.shape, -np.inf, np.float32)
    for class_index in range(probabilities.shape[-1]):
        plane = probabilities[..., class_index]
        if tile.request.margin:
            box = left, top, right, bottom
            plane = np.asarray(Image.fromarray(plane).resize(classes.shape[::-1], Image.Resampling.BILINEAR, box))
        if callback:
            callback((*slice_window, rows, columns), class_index, plane)
        np.putmask(classes, plane > highest, class_index)
        np.maximum(highest, plane, out=highest)


def _map_span(span: Span, side: int, mask_side: int) -> tuple[slice, float, float]:
    """The mask pixels whose centres lie in a span's core, and their outer edges relative to its output."""
    start, stop = (-((side - 2 * edge * mask_side) // (2 * side)) for edge in (span.core.start, span.core.stop))
    return slice(start, stop), start * side / mask_side - span.output.start, stop * side / mask_side - span.output.start
