"""The position of a sample's voxels in the patient, and the mapping between its axes and its file's."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

# The patient directions in which the slice, row and column indices increase, in the order of the RAS axes.
PLANE_AXES = {"sagittal": ("R", "I", "P"), "coronal": ("A", "I", "L"), "axial": ("S", "P", "L")}
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
UNKNOWN_SPACING = (math.nan, math.nan, math.nan)
_THICK_SLICE_RATIO = 2

type Spacing = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Geometry:
    """How a sample's (slice, row, column) array relates to its file and to the patient.

    Attributes:
        file_format: "nifti", "nrrd", "metaimage", "dicom" (one file), "series" (a DICOM series) or "tiff".
        file_shape: the size of the file's three spatial axes.
        file_affine: [4, 4] from the file's indices to RAS millimetres, or None if the file has no orientation.
        has_origin: whether the translation in `file_affine` comes from the file.
        axes: the file axis behind each of the sample's axes.
        flipped_axes: the file axes whose direction is reversed in the sample.
        frame_order: the permutation that sorts a multi-frame file's first axis by position. `file_affine`
            and `frame_origins` describe the sorted frames.
        frame_origins: [frames, 3] RAS position of each frame's first pixel, if the gaps are uneven.
            `file_affine` then holds the mean gap.
        plane: the key of `PLANE_AXES` that the sample's slices lie in, or "" if unknown.
        header: what the format's writer needs to reproduce the file's grid.
    """

    file_format: str
    file_shape: tuple[int, ...]
    file_affine: np.ndarray | None = None
    has_origin: bool = True
    axes: tuple[int, ...] = (0, 1, 2)
    flipped_axes: tuple[int, ...] = ()
    frame_order: np.ndarray | None = None
    frame_origins: np.ndarray | None = None
    plane: str = ""
    header: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        """(slices, rows, columns)."""
        return tuple(self.file_shape[axis] for axis in self.axes)

    @property
    def affine(self) -> np.ndarray:
        """[4, 4] from (slice, row, column) to RAS millimetres."""
        assert self.file_affine is not None
        affine = self.file_affine.copy()
        for axis in self.flipped_axes:
            affine[:, 3] += affine[:, axis] * (self.file_shape[axis] - 1)
            affine[:, axis] *= -1
        return affine[:, [*self.axes, 3]]

    @property
    def is_sliceable(self) -> bool:
        """Whether the voxels form a regular 3D grid, which can be sliced in any plane."""
        is_located = self.file_affine is not None and self.has_origin
        return is_located and self.frame_origins is None and min(self.file_shape) > 1

    def compute_slice_origins(self) -> np.ndarray:
        """[slices, 3] RAS position of each slice's first pixel."""
        affine, indices = self.affine, np.arange(self.shape[0])[:, None]
        origins = affine[:3, 3] + indices * affine[:3, 0]
        if self.frame_origins is None or self.file_affine is None:
            return origins
        deviations = self.frame_origins - (self.file_affine[:3, 3] + indices * self.file_affine[:3, 0])
        return origins + (deviations[::-1] if 0 in self.flipped_axes else deviations)

    def compute_spacing(self) -> Spacing:
        """Millimetres between slices (along their normal, which matters under gantry tilt), rows and columns."""
        slice_step, row_step, column_step = self.affine[:3, :3].T
        normal = np.cross(row_step, column_step)
        slice_gap = abs(slice_step @ normal) / math.hypot(*normal)
        return make_spacing(slice_gap, math.hypot(*row_step), math.hypot(*column_step))

    def from_file_layout(self, array: np.ndarray) -> np.ndarray:
        """Converts an array whose first three axes are the file's to (slice, row, column, ...)."""
        array = array if self.frame_order is None else array[self.frame_order]
        return np.flip(array, self.flipped_axes).transpose(*self.axes, *range(3, array.ndim))

    def to_file_layout(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `from_file_layout`."""
        array = np.flip(array.transpose(*np.argsort(self.axes), *range(3, array.ndim)), self.flipped_axes)
        return array if self.frame_order is None else array[np.argsort(self.frame_order)]

    def orient(self, plane: str = "") -> Geometry:
        """Returns the same grid with its slices in `plane`, in the radiological orientation.

        By default the plane is axial, unless the file is one slice, has uneven gaps, or has thick slices in
        another plane. An oblique volume keeps its own voxels, and takes the closest plane.
        """
        from nibabel import orientations

        assert self.file_affine is not None
        file_orientation = orientations.io_orientation(self.file_affine)
        file_axis_by_ras_axis = np.argsort(file_orientation[:, 0])
        plane = plane or list(PLANE_AXES)[self._choose_slice_axis(file_axis_by_ras_axis)]
        transform = orientations.ornt_transform(file_orientation, orientations.axcodes2ornt(PLANE_AXES[plane]))
        axes, flipped_axes = np.argsort(transform[:, 0]), np.flatnonzero(transform[:, 1] < 0)
        return replace(self, axes=tuple(axes.tolist()), flipped_axes=tuple(flipped_axes.tolist()), plane=plane)

    def _choose_slice_axis(self, file_axis_by_ras_axis: np.ndarray) -> int:
        """The RAS axis to slice along."""
        assert self.file_affine is not None
        if self.frame_origins is not None or not self.has_origin:
            return int(file_axis_by_ras_axis.argmin())
        shape = np.array(self.file_shape)[file_axis_by_ras_axis]
        if shape.min() == 1:
            return int(shape.argmin())
        sizes = np.linalg.norm(self.file_affine[:3, :3], axis=0)[file_axis_by_ras_axis]
        return int(sizes.argmax()) if sizes.max() > _THICK_SLICE_RATIO * np.median(sizes) else 2


def make_spacing(between_slices: float, between_rows: float, between_columns: float) -> Spacing:
    """Rounds to float32's precision, so that formats agree, and replaces non-positive values by NaN."""
    first, second, third = (
        float(f"{value:.7g}") if 0 < value < math.inf else math.nan
        for value in (between_slices, between_rows, between_columns)
    )
    return first, second, third
