"""A data set as a network of one spatial rank sees it: as images and slices, or as volumes."""

import numpy as np

from medsearch_jax.data.dataset import Dataset


class Examples:
    """A view of a data set, in which an example is named by its first row.

    In 2D, every row is an example. In 3D, an example is a run of consecutive slices of one scan that share a split.

    Args:
      dataset: the data.
      spatial_rank: 2 or 3.

    Attributes:
      first_rows: `[row_count]`, the first row of each row's example.
      shapes: `[row_count, spatial_rank]`, the spatial shape of each row's example.
    """

    def __init__(self, dataset: Dataset, spatial_rank: int = 2) -> None:
        self.dataset, self.spatial_rank = dataset, spatial_rank
        self.first_rows, self.shapes = np.arange(len(dataset)), dataset.shapes
        if spatial_rank == 3:
            is_first = np.r_[True, (np.diff(dataset.scans) != 0) | (dataset.split[1:] != dataset.split[:-1])]
            example_indices = np.cumsum(is_first) - 1
            self.first_rows = np.flatnonzero(is_first)[example_indices]
            self.shapes = np.column_stack([np.bincount(example_indices)[example_indices], dataset.shapes])

    def get_rows(self, split: str) -> np.ndarray:
        """Returns the first row of each example in a split."""
        return np.unique(self.first_rows[self.dataset.indices(split)])

    def get_row_range(self, row: int) -> range:
        """Returns all rows of the example that `row` belongs to."""
        first_row = int(self.first_rows[row])
        return range(first_row, first_row + (int(self.shapes[row, 0]) if self.spatial_rank == 3 else 1))

    def get_typical_shape(self) -> tuple[int, ...]:
        """Returns the median size of the training examples along each axis."""
        return tuple(np.quantile(self.shapes[self.get_rows("train")], 0.5, axis=0, method="lower").tolist())

    def get_image(self, row: int) -> np.ndarray:
        """Returns the `[*spatial, channels]` pixels of the example that `row` belongs to, without copying."""
        return self.dataset.pixels[self._get_pixel_range(row)].reshape(*self.shapes[row], -1)

    def get_mask(self, row: int) -> np.ndarray:
        """Returns its `[*spatial]` class indices."""
        assert self.dataset.masks is not None
        return self.dataset.masks[self._get_pixel_range(row)].reshape(self.shapes[row])

    def _get_pixel_range(self, row: int) -> slice:
        offset = self.dataset.offsets[self.first_rows[row]]
        return slice(offset, offset + self.shapes[row].prod(dtype=np.int64))


def stretch_slices(volume: np.ndarray, slice_count: int) -> np.ndarray:
    """Returns `slice_count` slices that cover `[slices, ...]` evenly, each the nearest one. A 3D classifier's input.

    >>> stretch_slices(np.arange(3), 6).tolist(), stretch_slices(np.arange(6), 2).tolist()
    ([0, 0, 1, 1, 2, 2], [1, 4])
    """
    return volume[((2 * np.arange(slice_count) + 1) * len(volume) - 1) // (2 * slice_count)]
