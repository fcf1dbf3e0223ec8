"""Thumbnails of a volume in the two planes that are orthogonal to its slices."""

from collections.abc import Sequence

import numpy as np

from medsearch_jax.data import Dataset, resize
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.data.preprocessing.pixels import resize_nearest
from medsearch_jax.evaluation import thumbnails


def render_orthogonal_views(
    dataset: Dataset, rows: Sequence[int], predictions: Sequence[np.ndarray], depth: float
) -> list[dict[str, str]]:
    """Returns the `image`, `truth` and `prediction` in the plane of one row, and in that of one column.

    Each view has the volume's physical aspect ratio and its last slice on top, and crosses the most foreground.

    Args:
      dataset: the data.
      rows: the volume's slices, in order.
      predictions: the [height, width] predicted class indices of each, at any size.
      depth: the volume's extent along its slices, in the unit of `dataset.spacing`.
    """
    masks = [dataset.mask(row) for row in rows]
    foreground_counts = np.zeros(masks[0].shape, np.int64)
    for mask in masks:
        foreground_counts += (mask > 0) & (mask != IGNORE_INDEX)
    extents = np.nan_to_num(dataset.spacing[rows[0], 1:], nan=1) * dataset.native_mask(rows[0]).shape
    views = []
    for axis in (0, 1):
        profile = foreground_counts.sum(1 - axis)
        position = (profile.argmax() + 0.5) / profile.size if profile.any() else 0.5
        view_extents = np.array([depth, extents[1 - axis]])
        height, width = np.ceil(thumbnails.LONGER_SIDE * view_extents / view_extents.max()).astype(int).tolist()
        image = _extract_plane([dataset.image(row) for row in rows], axis, position)
        views.append(
            {"image": thumbnails.encode_pixels(dataset.schema, resize(image, (height, width)))}
            | {
                name: thumbnails.encode_mask(resize_nearest(_extract_plane(slices, axis, position), (height, width)))
                for name, slices in (("truth", masks), ("prediction", predictions))
            }
        )
    return views


def _extract_plane(slices: Sequence[np.ndarray], axis: int, position: float) -> np.ndarray:
    """Stacks each slice's line at the fraction `position` of `axis`."""
    return np.stack([image.take(int(position * image.shape[axis]), axis) for image in reversed(slices)])
