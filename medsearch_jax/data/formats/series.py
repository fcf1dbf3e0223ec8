"""DICOM series: groups files into spatial stacks by their headers, and reads a stack as one volume."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medsearch_jax.data.formats.dicom import (
    POSITION_TOLERANCE_MM,
    Frames,
    assemble_frames,
    open_dicom,
    read_directions,
    read_frames,
    read_positions,
)
from medsearch_jax.data.formats.failures import explain_failure
from medsearch_jax.data.formats.sample import Sample, check_size
from medsearch_jax.errors import UserError

_STACK_KEYWORDS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID", "Rows", "Columns", "SamplesPerPixel")
_DIRECTION_TOLERANCE = 1e-3


class DicomSeries(str):
    """The files of one series, usable wherever the path of an image is. Its value is the first path."""

    paths: tuple[str, ...]

    def __new__(cls, paths: Sequence[str]) -> DicomSeries:
        series = super().__new__(cls, paths[0])
        series.paths = tuple(paths)
        return series

    def __reduce__(self) -> tuple[type, tuple[tuple[str, ...]]]:
        return DicomSeries, (self.paths,)


class _SliceHeader(NamedTuple):
    path: str
    stack_key: tuple[object, ...]
    directions: np.ndarray
    position: np.ndarray
    instance_number: int


def group_dicom_series(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Groups DICOM files into spatial stacks, reading only their headers.

    A stack's files share a directory, a series, a size and an orientation, and differ in position. Where
    positions repeat (echoes, time points), the k-th instance at each position belongs to the k-th stack.

    Returns:
        Every path once, in the order of `paths`. A file that is no slice of a stack is a group of one.
    """
    groups: list[list[str]] = []
    orientations_by_key: dict[tuple[object, ...], list[list[_SliceHeader]]] = defaultdict(list)
    for path in paths:
        if (header := _read_slice_header(path)) is None:
            groups.append([path])
            continue
        orientations = orientations_by_key[header.stack_key]
        for headers in orientations:
            if np.abs(headers[0].directions - header.directions).max() < _DIRECTION_TOLERANCE:
                headers.append(header)
                break
        else:
            orientations.append([header])
    for orientations in orientations_by_key.values():
        for headers in orientations:
            groups += _split_repeated_positions(headers)
    index_by_path = {path: index for index, path in enumerate(paths)}
    sorted_groups = [tuple(sorted(group, key=index_by_path.__getitem__)) for group in groups]
    return sorted(sorted_groups, key=lambda group: index_by_path[group[0]])


def _read_slice_header(path: str) -> _SliceHeader | None:
    try:
        with explain_failure():
            dataset = open_dicom(path, stop_before_pixels=True)
            directions, positions = read_directions(dataset, 1), read_positions(dataset, 1)
            if directions is None or positions is None or int(dataset.get("NumberOfFrames") or 1) > 1:
                return None
            key = os.path.dirname(path), *(str(dataset.get(keyword)) for keyword in _STACK_KEYWORDS)
            return _SliceHeader(path, key, directions, positions[0], int(dataset.get("InstanceNumber") or 0))
    except UserError:
        return None  # Reading its pixels reports the cause.


def _split_repeated_positions(headers: list[_SliceHeader]) -> list[list[str]]:
    normal = np.cross(*headers[0].directions)
    stacks: dict[int, list[str]] = defaultdict(list)
    repeat_counts: Counter[int] = Counter()
    for header in sorted(headers, key=lambda header: header.instance_number):
        position_index = round(header.position @ normal / POSITION_TOLERANCE_MM)
        stacks[repeat_counts[position_index]].append(header.path)
        repeat_counts[position_index] += 1
    return list(stacks.values())


def read_series(paths: Sequence[str]) -> Sample:
    """Reads the files of one stack as a volume, ordered by position whatever their names."""
    slices: list[Frames] = []
    for path in paths:
        try:
            with explain_failure():
                slices.append(read_frames(path))
        except UserError as error:
            raise UserError(f"{os.path.basename(path)}: {error}") from error
        check_size(len(paths), *slices[0].sample.pixels.shape[1:])
    samples = [frames.sample for frames in slices]
    positions = [frames.positions for frames in slices if frames.positions is not None]
    if len(positions) < len(slices) or slices[0].directions is None:
        raise UserError("its files lack ImagePositionPatient or ImageOrientationPatient; list them one by one")
    if not np.allclose([sample.spacing[1:] for sample in samples], samples[0].spacing[1:], 1e-3, equal_nan=True):
        raise UserError("its files differ in PixelSpacing; keep the files of one reconstruction")
    padding_limits = [limit for sample in samples for limit in sample.padding_range or ()]
    volume = replace(
        samples[0],
        pixels=np.concatenate([sample.pixels for sample in samples]),
        padding_range=(min(padding_limits), max(padding_limits)) if padding_limits else None,
    )
    return assemble_frames(Frames(volume, slices[0].directions, np.concatenate(positions)), "series")
