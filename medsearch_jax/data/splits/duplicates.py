"""Finds near-duplicate images by perceptual hash, in time linear in their number.

Two images are near-duplicates if the fine structure of their thumbnails correlates. Plain correlation is not
enough: all chest X-rays share their coarse structure, and would chain into one group. A hash holds the signs of
random projections of that structure (SimHash), so the fraction of differing bits estimates the angle between two.

Models store these hashes. A change to `thumbnail` or `compute_perceptual_hashes` invalidates the stored ones.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

SIDE = 32
MIN_CORRELATION = 0.85
HASH_BYTES = 64
_MIN_SIMILARITY = 8 * HASH_BYTES * (1 - 2 * math.acos(MIN_CORRELATION) / math.pi)  # Equal minus differing bits.
_MAX_EXHAUSTIVE_COUNT = 6000
_BLOCK_SIZE = 512
_NEIGHBOUR_COUNT = 16
_BACKGROUND_TOLERANCE = 12
_OUTLINE_WIDTH = 3  # The resampling filter spreads an edge over two pixels, and the Laplacian over one more.
_MIN_INTERIOR_FRACTION = 0.2


def thumbnail(image: np.ndarray) -> np.ndarray:
    """Reduces [H, W, C] to [SIDE, SIDE] uint8 grey values that span their full range."""
    grey = image[..., min(1, image.shape[-1] - 1)].astype(np.float32)
    if image.shape[-1] > 1:
        grey += image[..., 0]
        grey += image[..., -1]
    elif image.dtype.kind != "u":
        grey = np.maximum(grey, -1024)  # The edge of a CT scanner's padding is the same for every patient.
    small = np.asarray(Image.fromarray(grey).resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    low, high = small.min(), small.max()
    return ((small - low) * (255 / (high - low) if high > low else 0) + 0.5).astype(np.uint8)


@threadpool_limits.wrap(limits=1, user_api="blas")  # On a busy machine, BLAS threads spin for each other.
def compute_perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Hashes [N, SIDE, SIDE] thumbnails to [N, HASH_BYTES] uint8. A flat image hashes to zeros, which match nothing."""
    hashes = np.zeros((len(thumbnails), HASH_BYTES), np.uint8)
    for start in range(0, len(thumbnails), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        hashes[rows] = np.packbits(_extract_detail(thumbnails[rows]) @ _get_hyperplanes() > 0, axis=1)
    return hashes


@threadpool_limits.wrap(limits=1, user_api="blas")
def find_near_pairs(hashes: np.ndarray) -> np.ndarray:
    """Returns [pairs, 2] rows of `hashes` that are near-duplicates. A row's closest few suffice to connect a group."""
    count = len(hashes)
    pair_keys = np.zeros(0, np.int64)
    for blocks in _iterate_rounds(hashes):
        round_keys = [pair_keys]
        for rows in blocks:
            vectors = _to_sign_vectors(hashes[rows])
            neighbour_count = min(_NEIGHBOUR_COUNT, len(rows))
            for start in range(0, len(rows), _BLOCK_SIZE):
                similarity = vectors[start : start + _BLOCK_SIZE] @ vectors.T
                np.fill_diagonal(similarity[:, start:], 0)
                matched = np.flatnonzero(similarity.max(1) >= _MIN_SIMILARITY)
                closest = np.argpartition(-similarity[matched], neighbour_count - 1, axis=1)[:, :neighbour_count]
                index, rank = np.nonzero(np.take_along_axis(similarity[matched], closest, 1) >= _MIN_SIMILARITY)
                first, second = rows[start + matched[index]], rows[closest[index, rank]]
                round_keys.append(np.minimum(first, second) * count + np.maximum(first, second))
        pair_keys = np.unique(np.concatenate(round_keys))
    return np.stack(np.divmod(pair_keys, max(count, 1)), axis=1)


@threadpool_limits.wrap(limits=1, user_api="blas")
def match_perceptual_hashes(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Finds the images that have a near-duplicate among others, such as a model's training images.

    Args:
        hashes: [N, HASH_BYTES] uint8.
        reference_hashes: [M, HASH_BYTES] uint8. It may be empty.

    Returns:
        [N] bool.
    """
    count = len(hashes)
    matched = np.zeros(count, bool)
    if not count or not reference_hashes.size:
        return matched
    combined = np.concatenate([hashes, reference_hashes])
    is_exhaustive = min(count, len(reference_hashes)) <= _MAX_EXHAUSTIVE_COUNT
    for blocks in [[np.arange(len(combined))]] if is_exhaustive else _iterate_rounds(combined):
        for rows in blocks:
            for queries in _split_rows(rows[rows < count]):
                vectors = _to_sign_vectors(combined[queries])
                for references in _split_rows(rows[rows >= count]):
                    matched[queries] |= (vectors @ _to_sign_vectors(combined[references]).T).max(1) >= _MIN_SIMILARITY
    return matched


def _extract_detail(thumbnails: np.ndarray) -> np.ndarray:
    """Returns each thumbnail's Laplacian, [N, (SIDE - 2) ** 2], with strong edges damped so that none dominates.

    All images from a fundus camera, an endoscope or an ultrasound probe share the outline of their field of view.
    Where an outline encloses a large interior, it is scaled down to at most the interior's energy.
    """
    x = thumbnails.astype(np.float32)
    detail = 4 * x[:, 1:-1, 1:-1] - x[:, :-2, 1:-1] - x[:, 2:, 1:-1] - x[:, 1:-1, :-2] - x[:, 1:-1, 2:]
    detail = (detail / np.sqrt(np.abs(detail) + 4)).reshape(len(x), -1)
    outline = _find_outline(x)[:, 1:-1, 1:-1].reshape(len(x), -1)
    outline &= outline.mean(axis=1, keepdims=True) <= 1 - _MIN_INTERIOR_FRACTION
    outline_norm, interior_norm = (np.linalg.norm(detail * part, axis=1, keepdims=True) for part in (outline, ~outline))
    return np.where(outline, detail * np.minimum(1, interior_norm / np.maximum(outline_norm, 1e-6)), detail)


def _find_outline(thumbnails: np.ndarray) -> np.ndarray:
    """Returns [N, SIDE, SIDE] bool: the flat background that reaches the left or right border, and its edge."""
    background = np.median(thumbnails[:, :: SIDE - 1, :: SIDE - 1], axis=(1, 2), keepdims=True)
    is_background = np.abs(thumbnails - background) <= _BACKGROUND_TOLERANCE
    outline: np.ndarray = np.logical_and.accumulate(is_background, axis=2)
    outline |= np.logical_and.accumulate(is_background[..., ::-1], axis=2)[..., ::-1]
    for _ in range(_OUTLINE_WIDTH):
        padded = np.pad(outline, ((0, 0), (1, 1), (1, 1)))
        outline |= padded[:, :-2, 1:-1] | padded[:, 2:, 1:-1] | padded[:, 1:-1, :-2] | padded[:, 1:-1, 2:]
    return outline


@cache
def _get_hyperplanes() -> np.ndarray:
    """Returns [(SIDE - 2) ** 2, bits] of +1 and -1. SHAKE's output, unlike NumPy's generators, is fixed forever."""
    stream = hashlib.shake_128(b"perceptual hash").digest((SIDE - 2) ** 2 * HASH_BYTES)
    return _to_sign_vectors(np.frombuffer(stream, np.uint8).reshape(-1, HASH_BYTES))


def _to_sign_vectors(hashes: np.ndarray) -> np.ndarray:
    vectors = np.unpackbits(hashes, axis=1).astype(np.float32) * 2 - 1
    vectors[~hashes.any(axis=1)] = 0
    return vectors


def _split_rows(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + 4 * _BLOCK_SIZE] for start in range(0, len(rows), 4 * _BLOCK_SIZE)]


def _iterate_rounds(hashes: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yields blocks of rows to compare in full: all rows, or neighbours in file order and by each 32 hash bits."""
    count = len(hashes)
    if count <= _MAX_EXHAUSTIVE_COUNT:
        yield [np.arange(count)] if count else []
        return
    keys = np.ascontiguousarray(hashes).view(">u4")
    for order in (np.arange(count), *np.argsort(keys.T, kind="stable")):
        yield [order[start : start + _BLOCK_SIZE] for start in range(0, count, _BLOCK_SIZE - _NEIGHBOUR_COUNT)]
