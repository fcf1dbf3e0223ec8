"""Counts the connected components of a mask that another mask overlaps."""

import numpy as np


class ComponentCounter:
    """Counts each class's face-connected components in an image, or in a volume slice by slice.

    Each slice is labeled alone, and labels that touch across slices are merged at the end, so only the previous slice
    is held in memory.
    """

    def __init__(self) -> None:
        self._label_classes = [0]  # Label 0 is the background.
        self._matched_labels = [np.zeros(0, np.int32)]
        self._edges = [np.zeros((2, 0), np.int32)]
        self._previous: tuple[int, np.ndarray, np.ndarray] | None = None

    def add_slice(self, mask: np.ndarray, other_mask: np.ndarray, slice_index: int = 0) -> None:
        """Adds a [height, width] mask of class indices, with the mask to match. `slice_index` must increase."""
        from scipy import ndimage

        labels = np.zeros(mask.shape, np.int32)
        for class_index, box in enumerate(ndimage.find_objects(mask), 1):
            if box is not None:
                box_labels, count = ndimage.label(mask[box] == class_index)
                np.add(box_labels, len(self._label_classes) - 1, out=labels[box], where=box_labels > 0)
                self._label_classes += [class_index] * count
        is_foreground = mask > 0
        self._matched_labels.append(np.unique(labels[is_foreground & (mask == other_mask)]))
        if self._previous is not None and self._previous[0] == slice_index - 1:
            _, previous_mask, previous_labels = self._previous
            touches = is_foreground & (mask == previous_mask)
            edge_keys = np.unique(previous_labels[touches].astype(np.int64) << 32 | labels[touches])
            self._edges.append(np.stack(np.divmod(edge_keys, 2**32)).astype(np.int32))
        self._previous = slice_index, mask, labels

    def count_components(self, class_count: int) -> np.ndarray:
        """Returns [classes, 2]: the components that share a pixel with the other mask's class, and those that don't.

        The row of the background, class 0, is zero.
        """
        from scipy.sparse import coo_array, csgraph

        sources, targets = np.concatenate(self._edges, axis=1)
        graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(self._label_classes),) * 2)
        component_count, label_components = csgraph.connected_components(graph, directed=False)
        classes, is_unmatched = np.zeros(component_count, np.intp), np.ones(component_count, np.intp)
        classes[label_components] = self._label_classes
        is_unmatched[label_components[np.concatenate(self._matched_labels)]] = 0
        return np.bincount((2 * classes + is_unmatched)[classes > 0], minlength=2 * class_count).reshape(-1, 2)
