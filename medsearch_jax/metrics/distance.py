"""Distances between the surfaces of two masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class SurfaceMetrics(NamedTuple):
    """The metrics of one class in one case. Distances are in the unit of the spacing.

    Attributes:
      surface_dice: the fraction of both surfaces' points that lie within the tolerance of the other surface.
      hd95: the larger of the two directions' 95th percentiles of the distance to the other surface.
      mean_surface_distance: the mean of that distance over both surfaces' points.
    """

    surface_dice: float
    hd95: float
    mean_surface_distance: float


def find_boundary(mask: np.ndarray) -> np.ndarray:
    """Returns where a pixel of a [height, width] mask has a 4-neighbor of another class. Padding is background."""
    padded = np.pad(mask, 1)
    neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.any([neighbor != mask for neighbor in neighbors], axis=0)


class SurfaceCollector:
    """Collects the surface points of each class of an image, or of a volume slice by slice.

    A point is on the surface if one of its face neighbors (four in an image, six in a volume) is of
    another class or outside. Only the previous slice is held in memory.

    Args:
      is_complete_volume: whether what lies beyond the given slices is outside. For an image or a part of a
        volume it is unknown, and adds no surface.
    """

    def __init__(self, is_complete_volume: bool) -> None:
        self._is_complete_volume = is_complete_volume
        self._slice_index = -1
        self._pending_mask: np.ndarray | None = None
        self._pending_surface = np.zeros((0, 0), bool)  # As far as it is known without the next slice.
        self._point_chunks = [np.zeros((0, 4), np.int32)]

    def add_slice(self, mask: np.ndarray, slice_index: int = 0) -> None:
        """Adds a [height, width] mask of class indices. `slice_index` must increase with each call."""
        is_adjacent = self._pending_mask is not None and slice_index == self._slice_index + 1
        differs = self._pending_mask != mask if is_adjacent else self._is_complete_volume
        self._flush_slice(differs)
        self._pending_mask, self._pending_surface, self._slice_index = mask, find_boundary(mask) | differs, slice_index

    def get_points(self, class_index: int) -> np.ndarray:
        """Returns the [n, 3] slice, row and column indices of a class's surface. Call it after the last slice."""
        self._flush_slice(self._is_complete_volume)
        if len(self._point_chunks) > 1:
            self._point_chunks = [np.concatenate(self._point_chunks)]
        (points,) = self._point_chunks
        return points[points[:, 3] == class_index, :3]

    def _flush_slice(self, differs_from_next: np.ndarray | bool) -> None:
        if (mask := self._pending_mask) is not None:
            flat_indices = np.flatnonzero((self._pending_surface | differs_from_next) & (mask > 0))
            rows, columns = np.divmod(flat_indices, mask.shape[1])
            slices = np.full(len(flat_indices), self._slice_index)
            self._point_chunks.append(np.stack([slices, rows, columns, mask.flat[flat_indices]], 1).astype(np.int32))
            self._pending_mask = None


def compute_surface_metrics(
    true_points: np.ndarray, predicted_points: np.ndarray, spacing: Sequence[float], tolerance: float
) -> SurfaceMetrics:
    """Compares two surfaces.

    Args:
      true_points: [n, 3] indices.
      predicted_points: [m, 3] indices.
      spacing: the distance between neighbors along each of the three axes.
      tolerance: the largest distance that surface Dice accepts, in the unit of `spacing`.

    Returns:
      The metrics. Distances are NaN if either surface is empty, and surface Dice is NaN if both are.

    >>> compute_surface_metrics(np.array([[0, 0, 0]]), np.array([[0, 3, 2]]), (1, 1, 2), tolerance=5)
    SurfaceMetrics(surface_dice=1.0, hd95=5.0, mean_surface_distance=5.0)
    """
    if not len(true_points) or not len(predicted_points):
        return SurfaceMetrics(0.0 if len(true_points) or len(predicted_points) else np.nan, np.nan, np.nan)
    from scipy.spatial import KDTree

    surfaces = [points * np.asarray(spacing, np.float64) for points in (true_points, predicted_points)]
    directed_distances = [KDTree(target).query(source)[0] for source, target in (surfaces, surfaces[::-1])]
    distances = np.concatenate(directed_distances)
    return SurfaceMetrics(
        surface_dice=float(np.mean(distances <= tolerance * (1 + 1e-6))),  # Files store spacing as float32.
        hd95=float(max(np.percentile(directed, 95) for directed in directed_distances)),
        mean_surface_distance=float(distances.mean()),
    )
