"""Decoded data, and the growing arrays that it is written to, in memory or on disk."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from medsearch_jax.data.preprocessing.data_schema import DataSchema


class BlobWriter:
    """Bytes that are appended to, and then read as one array. Without a directory they stay in memory."""

    def __init__(self, directory: Path | None, name: str) -> None:
        self._path = None if directory is None else directory / f"{name}.bin"
        self._buffer = bytearray()
        self.size = 0
        if self._path:
            self._path.write_bytes(b"")

    def append(self, data: bytes) -> None:
        """Appends `data`."""
        self._buffer += data
        self.size += len(data)
        if self._path and len(self._buffer) > 2**24:
            self._flush(self._path)

    def finish(self) -> np.ndarray:
        """Returns all appended bytes as read-only uint8."""
        if self._path is None:
            return np.frombuffer(memoryview(self._buffer).toreadonly(), np.uint8)
        self._flush(self._path)
        return _map_file(self._path)

    def _flush(self, path: Path) -> None:
        with open(path, "ab") as file:
            file.write(self._buffer)
        self._buffer.clear()


def _map_file(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.zeros(0, np.uint8)


@dataclass(frozen=True, eq=False)
class Decoded:
    """All that decoding yields. Nothing in it depends on labels or on the split.

    Attributes:
        schema: complete but for the fixed normalization and the labels' classes.
        blobs: bytes. "pixels"; for segmentation also "masks", and "native": the compressed mask of each native
            slice (a slice of a sample's own grid) that was resampled.
        index: small arrays.
            For each row: "shapes", "native_shapes", "scans", "spacing", "hashes", "perceptual_hashes", "blank";
            for segmentation also "class_pixels", "mask_hashes" and "source_slices" (its native slice).
            For each native slice, in segmentation: "native_rows" (the row that predicts it), "native_indices"
            (its index in its volume) and "native_ends" (the end of its bytes in "native").
            For each sample: "patients" and "studies".
            Also "near_pairs", and "range", the lowest and highest value read.
        skipped: (index, reason) of the entries that --skip_invalid left out. "scans" numbers only the others.
    """

    schema: DataSchema
    dtype: str
    notes: tuple[str, ...]
    blobs: dict[str, np.ndarray]
    index: dict[str, Any]
    skipped: tuple[tuple[int, str], ...] = ()

    def save(self, directory: Path) -> None:
        """Completes the directory that the blob writers wrote to, and waits until it is on the disk."""
        np.savez(directory / "index.npz", **self.index)
        sizes = {name: len(blob) for name, blob in self.blobs.items()}
        record = {"coding": self.schema.to_json(), "dtype": self.dtype, "notes": self.notes, "sizes": sizes}
        (directory / "decoded.json").write_text(json.dumps(record | {"skipped": self.skipped}), encoding="utf-8")
        for path in directory.iterdir():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())

    @classmethod
    def open(cls, directory: Path) -> Decoded:
        """Maps what `save` wrote. Raises ValueError if a blob is truncated."""
        record = json.loads((directory / "decoded.json").read_text(encoding="utf-8"))
        blobs = {name: _map_file(directory / f"{name}.bin") for name in record["sizes"]}
        if {name: len(blob) for name, blob in blobs.items()} != record["sizes"]:
            raise ValueError(f"{directory} is incomplete")
        with open(directory / "index.npz", "rb") as stream, np.load(stream, allow_pickle=False) as file:
            index = dict(file)
        skipped = tuple((entry_index, reason) for entry_index, reason in record["skipped"])
        return cls(
            DataSchema.from_json(record["coding"]), record["dtype"], tuple(record["notes"]), blobs, index, skipped
        )
