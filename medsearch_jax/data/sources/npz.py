"""An .npz file in MedMNIST's format, read one image at a time and never unpickled."""

import math
import shutil
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources.arrays import attach_labels, wrap_array
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.data.sources.labels import order_classes, select_classes
from medsearch_jax.data.sources.medmnist import get_label_names
from medsearch_jax.errors import UserError

_SPLITS = ("train", "val", "test")
_MAX_BUFFERED_BYTES = 2**25


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except UserError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read: it is corrupt or holds Python objects ({error}).") from error


class _ImageArray:
    """An archive's array of images. Compressed data has no random access, so the first read extracts it to disk."""

    def __init__(self, path: Path, member: str) -> None:
        self._path, self._member = path, member
        self._lock = threading.Lock()
        self._extracted: IO[bytes] | None = None
        with _open_archive(path) as archive, archive.open(member) as stream:
            is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            self.shape, self._is_fortran_order, self._dtype = read_header(stream)
            self._offset = stream.tell()
            if self._dtype.hasobject or not self.shape:
                raise ValueError(f"{member} is no array of numbers")
            if archive.getinfo(member).file_size < self._offset + math.prod(self.shape) * self._dtype.itemsize:
                raise ValueError(f"{member} is truncated")

    def read_sample(self, row: int) -> Sample:
        """Returns one image or volume."""
        byte_count = math.prod(self.shape[1:]) * self._dtype.itemsize
        with self._lock:
            file = self._extracted = self._extracted or self._extract()
            if self._is_fortran_order:  # An image is not contiguous.
                pixels = np.array(np.memmap(file, self._dtype, "r", self._offset, self.shape, "F")[row])
            else:
                file.seek(self._offset + row * byte_count)
                pixels = np.frombuffer(file.read(byte_count), self._dtype).reshape(self.shape[1:])
        is_grey_volume = pixels.ndim == 3 and pixels.shape[-1] > 4
        return wrap_array(pixels[..., None] if is_grey_volume else pixels)

    def _extract(self) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES)  # noqa: SIM115 (it lives as long as this array)
        weakref.finalize(self, file.close)
        with _open_archive(self._path) as archive, archive.open(self._member) as stream:
            try:
                shutil.copyfileobj(stream, file)
            except OSError as error:
                raise UserError(f"it cannot be extracted ({error}); set TMPDIR to a disk with more space") from error
        return file


def list_npz_images(path: Path) -> list[SampleRef]:
    """Lists the images of each split, without reading any."""
    with _open_archive(path) as archive:
        members = set(archive.namelist())
    entries = []
    for split in _SPLITS:
        if (member := f"{split}_images.npy") in members:
            images = _ImageArray(path, member)
            rows = range(images.shape[0])
            entries += [SampleRef(f"{split}/{row}", partial(images.read_sample, row), split=split) for row in rows]
    if not entries:
        raise UserError(f"{path} has no train_images. Save train_images, train_labels, test_images, ...")
    return entries


def list_npz(path: Path, options: DataOptions, model_classes: tuple[str, ...] = ()) -> SampleIndex:
    """Lists the file with its own split.

    A MedMNIST set has its published label names, with the disease as the positive class, unless `model_classes`
    or `--labels` refer to the labels by number.
    """
    entries = list_npz_images(path)
    parts = []
    with _open_archive(path) as archive:
        unused = set(archive.namelist()) - {f"{split}_{kind}.npy" for split in _SPLITS for kind in ("images", "labels")}
        for split in _SPLITS:
            if count := sum(entry.split == split for entry in entries):
                parts.append(_read_labels(archive, split, count))
    if any(part is None for part in parts) or len({part.shape[1] for part in parts if part is not None}) > 1:
        raise UserError(f"{path}: each SPLIT_images needs SPLIT_labels of its length. Save it with them.")
    labels = np.concatenate([part for part in parts if part is not None])
    references = model_classes or options.labels
    names = () if references and all(map(str.isdigit, references)) else get_label_names(path.name, labels)
    index = attach_labels(entries, labels, names, str(path), options)
    if len(names) == 2 and order_classes(names) != sorted(names):
        index = select_classes(index, {name: (name,) for name in order_classes(names)}, str(path))
    return replace(index, containers=(str(path),)).add_ignored_files({"other array in the .npz file": len(unused)})


def _read_labels(archive: zipfile.ZipFile, split: str, count: int) -> np.ndarray | None:
    if f"{split}_labels.npy" not in archive.namelist():
        return None
    with archive.open(f"{split}_labels.npy") as stream:
        labels = np.lib.format.read_array(stream, allow_pickle=False)
    return labels.reshape(count, -1) if labels.shape[:1] == (count,) else None
