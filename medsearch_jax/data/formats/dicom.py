"""DICOM files. Of their tags only the geometry, the modality and two hashed identifiers leave this module."""

import hashlib
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from medsearch_jax.data.formats.geometry import LPS_TO_RAS, Geometry, make_spacing
from medsearch_jax.data.formats.sample import Sample, check_size
from medsearch_jax.errors import UserError

POSITION_TOLERANCE_MM = 0.01
_EVEN_GAP_TOLERANCE = 0.05  # As a fraction of the mean gap.
_PLACEHOLDER_ID = re.compile(
    r"anon(ymous|ymi[sz]ed)?|unknown|none|null|na|removed|redacted|deidentified|dummy|patient(id)?|noid|0*|x+"
)


@dataclass(frozen=True, eq=False)
class Frames:
    """Decoded DICOM frames in the order of their files.

    Attributes:
        sample: the pixels and tags, without a geometry.
        directions: [2, 3] LPS unit vectors of increasing row and column index, if all frames share them.
        positions: [frames, 3] LPS position of each frame's first pixel, if every frame has one.
    """

    sample: Sample
    directions: np.ndarray | None
    positions: np.ndarray | None


def read_dicom(path: str) -> Sample:
    """Reads all frames of a file, in the modality's units and the default orientation."""
    return assemble_frames(read_frames(path), "dicom")


def open_dicom(path: str, **options: Any) -> Any:
    """Returns a pydicom data set, with or without the 128-byte preamble. `options` go to `dcmread`."""
    import pydicom
    from pydicom import uid

    # pydicom warns of every nonconforming tag, quoting its value. A defect that matters raises an exception.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")
    dataset = pydicom.dcmread(path, force=True, **options)
    if dataset.preamble is None and "SOPClassUID" not in dataset and "Rows" not in dataset:
        raise UserError("it is not the image that its suffix says; replace or rename it")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    return dataset


def read_frames(path: str) -> Frames:
    """Decodes a file's frames, with white as the highest value."""
    from pydicom.pixels import apply_color_lut

    dataset = open_dicom(path, defer_size="1 MB")
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UserError("this DICOM file has no pixels (a plan, a report, or truncated); leave it out")
    shape = int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns, dataset.SamplesPerPixel
    check_size(*shape)
    pixels = dataset.pixel_array.reshape(shape)
    modality, units, padding_range = str(dataset.get("Modality") or ""), "", None
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels[..., 0], dataset)[..., :3]
        if pixels.dtype != np.uint8:
            pixels = (pixels >> 8 if pixels.max() > 255 else pixels).astype(np.uint8)
    elif dataset.SamplesPerPixel == 1:
        stored, pixels = pixels, np.stack([_apply_modality_transform(x, dataset, i) for i, x in enumerate(pixels)])
        padding_range = _find_padding_range(stored, pixels, dataset)
        if pixels.dtype != np.uint8 or modality == "MR":
            units = "hounsfield" if modality == "CT" else "relative"
    patient_id = str(dataset.get("PatientID") or "").strip()
    is_placeholder = _PLACEHOLDER_ID.fullmatch(re.sub(r"[\W_]", "", patient_id.casefold()))
    sample = Sample(
        pixels,
        units,
        _read_spacing(dataset),
        patient=0 if is_placeholder else _hash_identifier(patient_id),
        study=_hash_identifier(str(dataset.get("StudyInstanceUID") or "")),
        modality=modality,
        padding_range=padding_range,
    )
    return Frames(sample, read_directions(dataset, shape[0]), read_positions(dataset, shape[0]))


def assemble_frames(frames: Frames, file_format: str) -> Sample:
    """Sorts frames by position and orients them. Frames without distinct positions keep their order."""
    sample, positions = frames.sample, frames.positions
    shape = sample.pixels.shape[:3]
    directions = frames.directions
    if directions is None and positions is not None and len(positions) > 1:
        distances = np.linalg.norm(positions - positions[0], axis=1)
        gap = np.ptp(distances) / (len(positions) - 1)
        sample = replace(sample, spacing=make_spacing(gap or sample.spacing[0], *sample.spacing[1:]))
    if directions is None:
        return sample
    normal = np.cross(directions[1], directions[0])
    nominal_spacing = np.nan_to_num(sample.spacing, nan=1.0)
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([normal, *directions]) * nominal_spacing
    order = None if positions is None else np.argsort(positions @ normal, kind="stable")
    if positions is None or (np.diff(positions[order] @ normal) < POSITION_TOLERANCE_MM).any():
        geometry = Geometry(file_format, shape, LPS_TO_RAS @ affine, has_origin=False).orient()
        # The first axis may be time, so it keeps its direction.
        return sample.with_geometry(replace(geometry, flipped_axes=tuple(set(geometry.flipped_axes) - {0})))
    positions, frame_origins = positions[order], None
    if file_format == "series":  # Separate files have no order to return to.
        sample, order = replace(sample, pixels=sample.pixels[order]), None
    affine[:3, 3] = positions[0]
    if len(positions) > 1:
        affine[:3, 0] = step = (positions[-1] - positions[0]) / (len(positions) - 1)
        deviations = positions - np.linspace(positions[0], positions[-1], len(positions))
        if np.abs(deviations).max() > _EVEN_GAP_TOLERANCE * np.linalg.norm(step):
            frame_origins = positions @ LPS_TO_RAS[:3, :3]
        sample = replace(sample, spacing=make_spacing(step @ normal, *sample.spacing[1:]))
    has_scale = not np.isnan(sample.spacing[1:]).any()
    geometry = Geometry(
        file_format, shape, LPS_TO_RAS @ affine, has_origin=has_scale, frame_order=order, frame_origins=frame_origins
    )
    return sample.with_geometry(geometry.orient())


def read_directions(dataset: Any, frame_count: int) -> np.ndarray | None:
    """[2, 3] LPS unit vectors of increasing row and column index, or None if absent, invalid or not shared."""
    cosines = _read_frame_vectors(dataset, "PlaneOrientationSequence", "ImageOrientationPatient", frame_count, 6)
    if cosines is None or np.ptp(cosines, axis=0).max() > 1e-3:
        return None
    directions = cosines[0].reshape(2, 3)[::-1]
    return directions if np.abs(directions @ directions.T - np.eye(2)).max() < 0.01 else None


def read_positions(dataset: Any, frame_count: int) -> np.ndarray | None:
    """[frames, 3] LPS position of each frame's first pixel, or None."""
    return _read_frame_vectors(dataset, "PlanePositionSequence", "ImagePositionPatient", frame_count, 3)


def _read_frame_vectors(dataset: Any, sequence: str, keyword: str, frame_count: int, size: int) -> np.ndarray | None:
    vectors = [_get_frame_tags(dataset, sequence, index).get(keyword) for index in range(frame_count)]
    if not all(isinstance(vector, Sequence) and len(vector) == size for vector in vectors):
        return None
    return np.array(vectors, float)


def _get_frame_tags(dataset: Any, sequence: str, frame_index: int) -> Any:
    """Enhanced files keep a frame's tags in functional groups, and other files at the top level."""
    for key, index in (("PerFrameFunctionalGroupsSequence", frame_index), ("SharedFunctionalGroupsSequence", 0)):
        groups = dataset.get(key) or ()
        if index < len(groups) and groups[index].get(sequence):
            return groups[index].get(sequence)[0]
    return dataset


def _apply_modality_transform(stored: np.ndarray, dataset: Any, frame_index: int) -> np.ndarray:
    """Applies the rescaling or the Modality LUT, and inverts MONOCHROME1 within the output range."""
    from pydicom.pixels import apply_modality_lut

    tags = _get_frame_tags(dataset, "PixelValueTransformationSequence", frame_index)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" and dataset.get("Modality") != "CT"
    if tags.get("ModalityLUTSequence"):
        values = apply_modality_lut(stored, tags).astype(np.int32)
        return 2 ** tags.ModalityLUTSequence[0].LUTDescriptor[2] - 1 - values if is_inverted else values
    if is_inverted:  # Rescaling is linear, so mirroring the stored range mirrors the output range.
        stored = ~stored if dataset.PixelRepresentation else (2**dataset.BitsStored - 1) - stored
    if tags.get("RescaleSlope") in (None, 1) and not tags.get("RescaleIntercept"):
        return stored
    values = apply_modality_lut(stored, tags)
    integers = values.astype(np.int32)
    return integers if np.array_equal(integers, values) else values.astype(np.float32)


def _find_padding_range(stored: np.ndarray, values: np.ndarray, dataset: Any) -> tuple[float, float] | None:
    limits = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers often give the tag the wrong signedness, which the cast undoes.
    limits = np.array([limit for limit in limits if isinstance(limit, int)], np.int64).astype(stored.dtype).tolist()
    if not limits:
        return None
    padding = values[(stored >= min(limits)) & (stored <= max(limits))]
    return (float(padding.min()), float(padding.max())) if padding.size else None


def _read_spacing(dataset: Any) -> tuple[float, float, float]:
    """A radiograph without PixelSpacing gives the spacing at its detector."""
    tags = _get_frame_tags(dataset, "PixelMeasuresSequence", 0)
    between_slices = tags.get("SpacingBetweenSlices") or tags.get("SliceThickness") or math.nan
    in_plane = (
        tags.get("PixelSpacing") or dataset.get("ImagerPixelSpacing") or dataset.get("NominalScannedPixelSpacing")
    )
    return make_spacing(abs(float(between_slices)), *np.broadcast_to(np.array(in_plane or math.nan, float), 2))


def _hash_identifier(identifier: str) -> int:
    return int.from_bytes(hashlib.sha256(identifier.encode()).digest()[:8]) if identifier else 0
