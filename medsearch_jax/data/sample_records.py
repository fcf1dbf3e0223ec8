"""Decodes each sample into its pixels and a small record, on threads and in bounded memory."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from medsearch_jax.data.masks.raw import RawMask
from medsearch_jax.data.masks.reading import SpecialValues, read_mask
from medsearch_jax.data.preprocessing.grid import SampleGrid, get_sample_grid
from medsearch_jax.data.preprocessing.pipeline import Preprocessing
from medsearch_jax.data.preprocessing.statistics import IntensityStats, measure_intensities
from medsearch_jax.data.sources.index import SampleRef
from medsearch_jax.data.splits.duplicates import thumbnail
from medsearch_jax.errors import UserError

CHUNK_BYTES = 2**21
_MAX_BYTES_IN_FLIGHT = 2**29
_MIN_THREADED_BYTES = 2**14


class SampleRecord(NamedTuple):
    """What is kept in memory of each sample.

    Attributes:
        shape, dtype: of its decoded pixels, [rows, height, width, channels].
        source_slices: for each row, the slice of the sample's own grid that it was taken from.
        hashes, is_blank: for each row, of that slice as read.
    """

    stats: IntensityStats
    grid: SampleGrid
    shape: tuple[int, ...]
    dtype: np.dtype
    patient: int
    study: int
    source_slices: Sequence[int]
    hashes: tuple[int, ...]
    is_blank: tuple[bool, ...]
    mask: RawMask | None


class DecodedSample(NamedTuple):
    """A sample's pixels and thumbnails as bytes, with its record."""

    pixels: bytes
    thumbnails: bytes
    record: SampleRecord


def compute_content_hash(array: np.ndarray) -> int:
    """Returns 64 bits of a hash of an array's shape and bytes. Saved models store these."""
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return int.from_bytes(digest.digest()[:8])


def decode_sample(
    entry: SampleRef, preprocessing: Preprocessing, special: SpecialValues, is_fitted: bool, allow_mismatch: bool
) -> DecodedSample | str:
    """Decodes an entry, or returns why it is invalid.

    Args:
        is_fitted: whether `preprocessing` is a model's, which the sample must suit, or is still being planned.
    """
    try:
        image = entry.read()
        sample = preprocessing.standardize(image) if is_fitted or image.padding_range else image
        mask = read_mask(entry, image, sample, special) if entry.masks else None
        pixels = preprocessing.prepare(sample, allow_mismatch) if is_fitted else preprocessing.transform(sample)
    except UserError as error:
        return str(error)
    source_slices: Sequence[int] = range(len(pixels))
    if preprocessing.resample_slices:
        source_slices = preprocessing.select_slices(sample).tolist()
    slices = [sample.pixels[index] for index in source_slices]
    thumbnails = [thumbnail(image) for image in slices]
    record = SampleRecord(
        measure_intensities(entry.name, sample),
        get_sample_grid(sample),
        pixels.shape,
        pixels.dtype,
        sample.patient,
        sample.study,
        source_slices,
        tuple(map(compute_content_hash, slices)),
        tuple(bool(np.count_nonzero(image) < 0.01 * image.size) for image in thumbnails),
        mask,
    )
    return DecodedSample(pixels.tobytes(), b"".join(image.tobytes() for image in thumbnails), record)


def map_in_parallel[T](
    function: Callable[[SampleRef], T], entries: Sequence[SampleRef], sample_bytes: int
) -> Iterator[T]:
    """`map` on threads, since decoders release the GIL. `sample_bytes` is the size of a large sample."""
    worker_count = min(os.process_cpu_count() or 1, 16, _MAX_BYTES_IN_FLIGHT // (4 * sample_bytes))
    if worker_count < 2 or sample_bytes < _MIN_THREADED_BYTES:  # Small images take only interpreter time.
        yield from map(function, entries)
        return
    chunk_size = max(1, CHUNK_BYTES // sample_bytes)
    chunks = (map(function, entries[start : start + chunk_size]) for start in range(0, len(entries), chunk_size))
    with ThreadPoolExecutor(worker_count) as pool:
        for results in pool.map(lambda chunk: [*chunk], chunks, buffersize=worker_count):
            yield from results
