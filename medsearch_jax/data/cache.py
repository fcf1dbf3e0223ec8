"""Keeps decoded pixels on disk for as long as their files stay the same.

An item is a directory `decoded-SLOT-KEY`. KEY covers the files' names, sizes and times and the options;
SLOT covers the source's location and the options, so that a new item replaces the one it outdates.
An item gets its name only when it is complete, so a killed process leaves nothing that could be opened.
"""

import hashlib
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from medsearch_jax.data.decoding import decode
from medsearch_jax.data.formats.readers import list_source_files
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources.index import SampleIndex
from medsearch_jax.data.store import Decoded
from medsearch_jax.errors import UserError

_VERSION = 2


def decode_cached(
    sample_index: SampleIndex,
    options: DataOptions,
    reference: DataSchema | None,
    source: str,
    cache_directory: Path,
    *,
    allow_mismatch: bool = False,
) -> Decoded:
    """Opens the item for `sample_index` in `cache_directory`, after creating it with `decode` if there is none."""
    from filelock import FileLock

    settings = repr((_VERSION, _list_settings(sample_index, options), reference, allow_mismatch))
    key = _compute_key(sample_index, settings)
    if decoded := _open_item(cache_directory, key):
        return decoded
    slot = hashlib.sha256(repr((os.path.abspath(source), settings)).encode()).hexdigest()[:12]
    temporary_path = cache_directory / f"decoding-{slot}"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / f"decoding-{slot}.lock"):
            if decoded := _open_item(cache_directory, key):  # Another process created it while this one waited.
                return decoded
            for outdated_path in (temporary_path, *cache_directory.glob(f"decoded-{slot}-*")):
                shutil.rmtree(outdated_path, ignore_errors=True)
            temporary_path.mkdir()
            try:
                decoded = decode(
                    sample_index, options, reference, source, temporary_path, allow_mismatch=allow_mismatch
                )
                decoded.save(temporary_path)
                return Decoded.open(temporary_path.rename(cache_directory / f"decoded-{slot}-{key}"))
            finally:
                shutil.rmtree(temporary_path, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in {cache_directory}: {error.strerror or error}. Free some space there, or pass "
            "another --cache_dir."
        ) from error


def _list_settings(sample_index: SampleIndex, options: DataOptions) -> Sequence[object]:
    """All that `decode` reads besides the files. Labels and splits are not among it."""
    settings = [
        options.image_size,
        options.spacing,
        options.intensity,
        options.skip_invalid,
        sample_index.channel_names,
    ]
    if sample_index.labels is not None:
        return settings
    declared = sample_index.classes, sample_index.mask_values, sample_index.ignore_value
    return [*settings, *declared, options.mask_values, options.background, options.ignore_value, options.classes]


def _compute_key(sample_index: SampleIndex, settings: str) -> str:
    digest = hashlib.sha256(repr((settings, [_get_file_stamp(path) for path in sample_index.containers])).encode())
    for entry in sample_index.entries:
        stamps = [_get_file_stamp(path) for source in entry.files for path in list_source_files(source)]
        digest.update(repr((entry.cache_key, stamps)).encode())
    return digest.hexdigest()[:24]


def _get_file_stamp(path: str) -> tuple[str, int, int, int] | None:
    """The change time also detects a file replaced by a copy that kept its modification time."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    return os.path.basename(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _open_item(cache_directory: Path, key: str) -> Decoded | None:
    for directory in cache_directory.glob(f"decoded-*-{key}"):
        try:
            return Decoded.open(directory)
        except OSError, ValueError, EOFError, zipfile.BadZipFile:
            continue  # A corrupt item is decoded again.
    return None
