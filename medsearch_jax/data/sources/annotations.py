"""Decides whether an image's several masks are parts of one annotation, which may be merged."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from medsearch_jax.data.formats.readers import read_file
from medsearch_jax.data.sources.index import sample_evenly
from medsearch_jax.errors import UserError

_SAMPLED_IMAGE_COUNT = 8
_SAMPLED_MASK_COUNT = 4
_MAX_OVERLAP = 0.5


def find_merge_conflict(mask_paths: Sequence[Sequence[str]], globs: Sequence[Sequence[str]] = ()) -> str:
    """Examines a sample of the images that have several masks.

    Masks may be merged if they are numbered objects, a left and a right side, or classes with distinct values.

    Args:
        mask_paths: the mask files of each such image.
        globs: for each of those files, a glob for its kind, if the files come from a directory.

    Returns:
        Why the masks must not be merged, as a clause, or "".
    """
    pairs = [pair for paths in sample_evenly(mask_paths, _SAMPLED_IMAGE_COUNT) for pair in _compare_masks(paths)]
    if not pairs:
        return ""
    is_hidden, is_distinct = np.mean(pairs, axis=0) > 0.5
    if is_hidden:
        return "they overlap, as two observers' masks or a field of view and an annotation do"
    kinds = Counter(kind for names in globs for kind in {re.sub(r"(?i)left|right|[\W\d_]", "", x) for x in names})
    if not is_distinct and sum(count > 1 for count in kinds.values()) > 1:
        return "their names differ and their values do not"
    return ""


def _compare_masks(paths: Sequence[str]) -> Iterator[tuple[bool, bool]]:
    """Yields, for pairs of non-empty masks, whether merging hides one, and whether their values differ."""
    masks = []
    for path in paths[:_SAMPLED_MASK_COUNT]:
        try:
            sample = read_file(path)
        except UserError:
            continue  # Decoding reports it.
        values = (sample.pixels[..., :-1] if sample.alpha else sample.pixels).max(axis=-1)
        foreground = values > values.min()
        if area := np.count_nonzero(foreground):
            masks.append((area, float(values.max()), foreground))
    for small, large in combinations(sorted(masks, key=lambda mask: mask[0]), 2):
        (area, small_value, small_foreground), (_, large_value, large_foreground) = small, large
        if small_foreground.shape == large_foreground.shape:
            is_distinct = small_value != large_value and {small_value, large_value} != {1, 255}
            overlaps = np.count_nonzero(small_foreground & large_foreground) > _MAX_OVERLAP * area
            yield bool(overlaps and not (is_distinct and small_value > large_value)), is_distinct
