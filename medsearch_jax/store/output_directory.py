"""Outputs in a directory that the user chose, which replace only their own unmodified earlier versions.

CSV and JSON cannot hold a checksum of their own, so a hidden file lists the SHA-256 of what was written.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from medsearch_jax.atomic import replace_file
from medsearch_jax.errors import UserError, make_overwrite_error
from medsearch_jax.store.files import require_space

CHECKSUMS_FILENAME = ".medsearch-outputs.sha256"


def require_replaceable_outputs(directory: Path, names: Iterable[str]) -> None:
    """Raises `UserError` if a file of one of these `names` exists and is not as `write_outputs` left it."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--out={directory} is a file. Give a directory.")
    checksums = _read_checksums(directory)
    for path in (directory / name for name in names):
        if path.exists() and not (path.is_file() and _format_checksum(path.name, path.read_bytes()) in checksums):
            raise make_overwrite_error(path, "Give another --out.")


def write_outputs(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Writes each file's content by name into `directory`, after the check of `require_replaceable_outputs`."""
    require_replaceable_outputs(directory, contents)
    directory.mkdir(parents=True, exist_ok=True)
    require_space(directory, sum(map(len, contents.values())))
    old_lines = _read_checksums(directory)
    new_lines = [_format_checksum(name, content) for name, content in contents.items()]
    # Both versions are listed during the writes, so that a crash leaves every file replaceable.
    replace_file(directory / CHECKSUMS_FILENAME, b"".join(old_lines + new_lines))
    for name, content in contents.items():
        replace_file(directory / name, content)
    other_lines = [line for line in old_lines if os.fsdecode(line).strip().partition("  ")[2] not in contents]
    replace_file(directory / CHECKSUMS_FILENAME, b"".join(other_lines + new_lines))


def _read_checksums(directory: Path) -> list[bytes]:
    path = directory / CHECKSUMS_FILENAME
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _format_checksum(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()
