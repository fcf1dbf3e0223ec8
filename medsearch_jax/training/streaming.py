"""Streams a data set that is too large for the device, one chunk of steps ahead of the training."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from medsearch_jax.data import Dataset
from medsearch_jax.training.augmentation import ImageLayout
from medsearch_jax.training.batches import StreamedImages
from medsearch_jax.training.config import Augmentation, BatchConfig
from medsearch_jax.training.loader import MAX_RESIDENT_VALUES, ImageBuffer, get_max_resident_bytes
from medsearch_jax.training.sampling import PatchParams, TrainSplit, sample_patch_params

_prefetch_pool = ThreadPoolExecutor(1, thread_name_prefix="medsearch-prefetch")


class ChunkConfig(NamedTuple):
    """The static shape of a chunk.

    Attributes:
      batch: the batches that it serves.
      step_count: the steps that it covers.
      region_side: the side of the square, around a patch's center, that holds every pixel that the patch reads.
      region_size: the most pixels that such a square holds of any image.
    """

    batch: BatchConfig
    step_count: int
    region_side: int
    region_size: int

    @classmethod
    def create(
        cls, dataset: Dataset, batch: BatchConfig, max_log_zoom: float, member_count: int, max_step_count: int
    ) -> ChunkConfig:
        """The longest chunk, up to `max_step_count` steps, of which a few fit on the device together."""
        side = int(np.hypot(*batch.patch_shape[-2:]) * np.exp(max_log_zoom)) + 6
        size = int(np.minimum(side, dataset.shapes).prod(1).max())
        bytes_per_step = member_count * batch.batch_size * batch.slice_count * size * (dataset.pixels[0].nbytes + 1)
        max_bytes = min(get_max_resident_bytes() // 4, MAX_RESIDENT_VALUES)
        return cls(batch, int(np.clip(max_bytes // bytes_per_step, 1, max_step_count)), side, size)


class ImageStream:
    """The chunks of one training run. Chunk i covers the steps from `i * config.step_count`.

    For a population, `split`, `augmentation`, `key` and each chunk have a leading axis of members.
    """

    def __init__(
        self, buffer: ImageBuffer, config: ChunkConfig, split: TrainSplit, augmentation: Augmentation, key: Array
    ) -> None:
        self._dataset, self._config = buffer.dataset, config
        self._sample = functools.partial(_sample_chunk, config, buffer.shapes, split, augmentation, key)
        self._chunks: dict[int, Future[StreamedImages]] = {}

    def get_chunk(self, step: int) -> StreamedImages:
        """The chunk that covers `step`, on the device. The next one starts loading."""
        first_step = step - step % self._config.step_count
        self._chunks = {
            start: self._chunks.get(start) or self._load_async(start)
            for start in (first_step, first_step + self._config.step_count)
        }
        return self._chunks[first_step].result()

    def get_chunk_shapes(self) -> StreamedImages:
        """A chunk of `jax.ShapeDtypeStruct`s, to compile for."""
        params = jax.eval_shape(self._sample, np.int32(0))
        *member_shape, step_count, batch_size = params.rows.shape
        buffer_shape = (*member_shape, step_count * batch_size * self._config.region_size)
        pixels, masks = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(buffer_shape + array.shape[1:], array.dtype),
            (self._dataset.pixels, self._dataset.masks),
        )
        layout = ImageLayout(params.rows, params.rows, jax.ShapeDtypeStruct((*params.rows.shape, 2), np.int32))
        return StreamedImages(pixels, masks, jax.ShapeDtypeStruct(member_shape, np.int32), params, layout)

    def _load_async(self, first_step: int) -> Future[StreamedImages]:
        # Sampled in this thread, so that it is queued on the device before the steps that the copying overlaps with.
        return _prefetch_pool.submit(self._load, first_step, self._sample(np.int32(first_step)))

    def _load(self, first_step: int, params: PatchParams) -> StreamedImages:
        rows, affine = jax.device_get((params.rows, params.affine))
        pixels, masks, layout = _copy_regions(self._dataset, self._config, rows, affine[..., 2])
        first_steps = np.full(rows.shape[:-2], first_step, np.int32)
        return jax.device_put(StreamedImages(pixels, masks, first_steps, params, layout))


@functools.partial(jax.jit, static_argnums=0)
def _sample_chunk(
    config: ChunkConfig, shapes: Array, split: TrainSplit, augmentation: Augmentation, key: Array, first_step: Array
) -> PatchParams:
    def sample_member(split: TrainSplit, augmentation: Augmentation, key: Array) -> PatchParams:
        sample_step = functools.partial(sample_patch_params, config.batch, shapes, split, augmentation, key)
        return jax.vmap(sample_step)(first_step + np.arange(config.step_count, dtype=np.int32))

    return (jax.vmap(sample_member) if key.ndim else sample_member)(split, augmentation, key)


def _copy_regions(
    dataset: Dataset, config: ChunkConfig, rows: np.ndarray, centers: np.ndarray
) -> tuple[np.ndarray, Any, ImageLayout]:
    """Copies the region around each `[..., steps, batch, 2]` center into a slot of a buffer for each member."""
    shapes = dataset.shapes[rows]
    region_shapes = np.minimum(shapes, config.region_side)
    corners = np.clip(centers.astype(int) - config.region_side // 2 + 1, 0, shapes - region_shapes)

    def copy(source: np.ndarray) -> np.ndarray:
        slots = np.empty((rows.size, config.region_size, *source.shape[1:]), source.dtype)
        geometry = np.concatenate([dataset.offsets[rows][..., None], shapes, corners, region_shapes], -1)
        for slot, values in zip(slots, geometry.reshape(rows.size, -1).tolist(), strict=True):
            offset, height, width, top, left, region_height, region_width = values
            image = source[offset : offset + height * width].reshape(height, width, -1)
            region = slot[: region_height * region_width].reshape(region_height, region_width, -1)
            region[:] = image[top : top + region_height, left : left + region_width]
        return slots.reshape(*rows.shape[:-2], -1, *source.shape[1:])

    slot_offsets = np.arange(np.prod(rows.shape[-2:])).reshape(rows.shape[-2:]) * config.region_size
    offsets = slot_offsets - corners[..., 0] * region_shapes[..., 1] - corners[..., 1]
    layout = ImageLayout(*(values.astype(np.int32) for values in (offsets, region_shapes[..., 1], shapes)))
    return copy(dataset.pixels), None if dataset.masks is None else copy(dataset.masks), layout
