"""Crash-safe writes, which leave either the old content or the new, and validated reads."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from medsearch_jax.atomic import replace_file
from medsearch_jax.errors import UserError

RESERVED_BYTES = 2**22


def require_space(directory: Path, byte_count: int) -> None:
    """Raises `UserError` unless the disk of `directory` has `byte_count` bytes free, plus a reserve."""
    free_bytes, required_bytes = shutil.disk_usage(directory).free, byte_count + RESERVED_BYTES
    if free_bytes < required_bytes:
        raise UserError(
            f"The disk that holds {directory} is full: {free_bytes:,} bytes are free, and {required_bytes:,} are "
            "needed. Free some space and run the same command again."
        )


def make_corruption_error(path: Path, cause: str) -> UserError:
    """Returns the error for a stored file that cannot be used."""
    return UserError(f"{path} is corrupt: {cause}. Restore it from a copy.")


def write_text(path: Path, text: str) -> None:
    """Replaces a file atomically with UTF-8 text."""
    require_space(path.parent, len(text))
    replace_file(path, text.encode(errors="surrogateescape"))  # A file name that is not UTF-8 keeps its bytes.


def write_json(path: Path, value: Any) -> None:
    """Replaces a file atomically with JSON."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path, max_version: int | None = None, keys: Collection[str] = ()) -> Any:
    """Reads a stored JSON file.

    Args:
      path: the file.
      max_version: if given, the file's `version` must be from 1 to this.
      keys: the keys that the file's object must have.

    Raises:
      UserError: the file is corrupt, or from a newer release.
    """
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise make_corruption_error(path, f"it is not valid JSON ({error})") from None
    if max_version is not None:
        _require_keys(path, value, ["version"])
        if value["version"] not in range(1, max_version + 1):
            raise UserError(
                f"{path} has format version {value['version']}, and this release reads up to {max_version}. "
                "Upgrade medsearch_jax."
            )
    _require_keys(path, value, keys)
    return value


def _require_keys(path: Path, value: Any, keys: Collection[str]) -> None:
    for key in keys:
        if not isinstance(value, dict) or key not in value:
            raise make_corruption_error(path, f"it lacks the key {key!r}")


def append_line(path: Path, value: Any) -> None:
    """Appends one line to a JSON Lines log, and syncs it to disk."""
    require_space(path.parent, 0)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(value, allow_nan=False) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path, keys: Collection[str] = ()) -> list[Any]:
    """Returns the values of a JSON Lines log, each with all of `keys`, without a partially written last line."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        values = [json.loads(line) for line in lines]
    except ValueError as error:
        raise make_corruption_error(path, f"a line is not valid JSON ({error})") from None
    for value in values:
        _require_keys(path, value, keys)
    return values


def truncate_partial_line(path: Path) -> None:
    """Removes a partially written last line, so that the log can be appended to."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


@contextlib.contextmanager
def replace_directory(path: Path) -> Iterator[Path]:
    """Yields an empty temporary directory, which replaces `path` if the block succeeds."""
    temporary_path, backup_path = (path.with_name(f".{path.name}.medsearch-{role}") for role in ("new", "old"))
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        if path.exists():
            shutil.rmtree(backup_path, ignore_errors=True)
            path.rename(backup_path)
        temporary_path.rename(path)
        shutil.rmtree(backup_path, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
