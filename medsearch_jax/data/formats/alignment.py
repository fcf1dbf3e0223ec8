"""Brings a mask, or a further channel, onto an image's grid in physical space."""

import itertools
from typing import Literal

import numpy as np

from medsearch_jax.data.formats.geometry import Geometry
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.errors import UserError

type Role = Literal["mask", "channel"]

_MIN_OVERLAP_FRACTION = 0.8
_STEP_TOLERANCE = 0.01  # In voxels per voxel.


def align_to_image(sample: Sample, image: Sample, role: Role) -> np.ndarray:
    """Returns the pixels of `sample` on the grid of `image`, [slices, height, width, channels].

    If both have a position in the patient, they are matched there. Otherwise they must have one size, and a
    raster file is taken to follow the stored pixel order of a DICOM image.

    Raises:
        UserError: the two do not cover the same region.
    """
    source, target = sample.geometry, image.geometry
    if source and target and _is_located(source) and _is_located(target):
        if source.is_sliceable and source.plane != target.plane:
            sample = sample.with_geometry(source := source.orient(target.plane))
        if _is_same_grid(source, target):
            return sample.pixels
        _check_overlap(source, target, role)
        return _resample(sample.pixels, source, target, role)
    pixels, expected_shape = sample.pixels, image.pixels.shape[:3]
    is_unoriented = source is None or source.file_affine is None
    if is_unoriented and image.file_format == "series":
        raise UserError(
            f"the {role} has no position, so its slice order in the DICOM series is unknown; save it as NIfTI, "
            "NRRD or MetaImage"
        )
    follows_file_layout = is_unoriented and image.file_format == "dicom"
    if target and follows_file_layout:
        expected_shape = target.file_shape
    if pixels.shape[:3] != expected_shape:
        sizes = _format_size(pixels.shape), _format_size(expected_shape)
        raise UserError(f"the {role}'s size is {sizes[0]} and the image's {sizes[1]}; save them at one size")
    return target.from_file_layout(pixels) if target and follows_file_layout else pixels


def _format_size(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape[2::-1])).removesuffix("x1")


def _is_located(geometry: Geometry) -> bool:
    return geometry.file_affine is not None and geometry.has_origin


def _compute_index_transform(source: Geometry, target: Geometry) -> np.ndarray:
    """[4, 4] from the indices of `source` to those of `target`."""
    return np.linalg.solve(target.affine, source.affine)


def _list_corners(shape: tuple[int, ...], margin: float = 0.0) -> np.ndarray:
    """[4, 8] homogeneous indices of the corner voxels' centres, moved outward by `margin` voxels."""
    return np.array([[*corner, 1] for corner in itertools.product(*((-margin, n - 1 + margin) for n in shape))]).T


def _is_same_grid(source: Geometry, target: Geometry) -> bool:
    """Whether voxels with the same index coincide, to half a voxel."""
    if source.shape != target.shape:
        return False
    if np.array_equal(source.affine, target.affine):
        return True
    corners = _list_corners(source.shape)
    is_matched = np.abs(_compute_index_transform(source, target) @ corners - corners).max(0) < 0.5
    slice_step, *in_plane_steps = (step / np.linalg.norm(step) for step in target.affine[:3, :3].T)
    is_tilted = np.abs(np.array(in_plane_steps) @ slice_step).max() > _STEP_TOLERANCE
    if target.frame_origins is None and not (is_tilted and target.file_format in ("series", "dicom")):
        return bool(is_matched.all())
    # ITK-based viewers load a tilted or uneven series as a regular grid that starts at one of its end slices.
    return bool(is_matched[:4].all() or is_matched[4:].all())


def _check_overlap(source: Geometry, target: Geometry, role: Role) -> None:
    """Accepts a cropped, padded or resampled copy of the image's region, but not a lost or unrelated header."""
    transform = _compute_index_transform(source, target)
    corners = (transform @ _list_corners(source.shape, 0.5))[:3] + 0.5
    starts, stops, target_sizes = corners.min(1), corners.max(1), np.array(target.shape)
    overlaps = np.maximum(np.minimum(stops, target_sizes) - np.maximum(starts, 0), 0)
    overlap_fraction = np.prod(overlaps / np.minimum(stops - starts, target_sizes))
    has_same_steps = np.abs(transform[:3, :3] - np.eye(3)).max() < _STEP_TOLERANCE
    # The same size with other steps, or with a default origin, is the image's array under a wrong header.
    assert source.file_affine is not None
    has_lost_header = sorted(source.shape) == sorted(target.shape) and not (
        has_same_steps and source.file_affine[:3, 3].any()
    )
    if overlap_fraction < _MIN_OVERLAP_FRACTION or has_lost_header or source.frame_origins is not None:
        raise UserError(
            f"the {role} lies on another grid than the image ({_describe_grid(source)}, against "
            f"{_describe_grid(target)}); save it with the image's spacing, origin and orientation"
        )


def _describe_grid(geometry: Geometry) -> str:
    spacing = "x".join(f"{value:.3g}" for value in geometry.compute_spacing()[::-1])
    origin = ", ".join(f"{value + 0.0:.4g}" for value in geometry.affine[:3, 3])
    return f"{_format_size(geometry.shape)} voxels of {spacing} mm from ({origin})"


def _resample(pixels: np.ndarray, source: Geometry, target: Geometry, role: Role) -> np.ndarray:
    """Interpolates each target slice at its own position. Voxels outside `source` are 0."""
    import SimpleITK

    is_label_map = role == "mask" and pixels.dtype.kind in "iu" and pixels.shape[-1] == 1
    mask_interpolator = SimpleITK.sitkLabelLinear if is_label_map else SimpleITK.sitkNearestNeighbor
    interpolator = mask_interpolator if role == "mask" else SimpleITK.sitkLinear
    # Both images keep ITK's default geometry, so that the transform maps (column, row, slice) indices.
    matrix = _compute_index_transform(target, source)[2::-1, 2::-1].ravel().tolist()
    world_to_source = np.linalg.inv(source.affine)
    offsets = target.compute_slice_origins() @ world_to_source[:3, :3].T + world_to_source[:3, 3]
    result = np.empty((*target.shape, pixels.shape[-1]), pixels.dtype.newbyteorder("="))
    for channel in range(pixels.shape[-1]):
        volume = SimpleITK.GetImageFromArray(pixels[..., channel].astype(result.dtype), isVector=False)
        for index, offset in enumerate(offsets):
            transform = SimpleITK.AffineTransform(matrix, offset[::-1].tolist())
            plane = SimpleITK.Resample(volume, (target.shape[2], target.shape[1], 1), transform, interpolator)
            result[index, ..., channel] = SimpleITK.GetArrayViewFromImage(plane)[0]
    return result
