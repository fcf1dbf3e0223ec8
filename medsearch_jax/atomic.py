"""Atomic file writes, and a checksum trailer that tells an unmodified output from a user's file."""

import hashlib
import os
import secrets
from pathlib import Path


def replace_file(path: Path, content: bytes, sync: bool = True) -> None:
    """Replaces a file atomically.

    Args:
      path: the file to create or replace.
      content: its new bytes.
      sync: whether to call fsync, which costs milliseconds, so that the write is also atomic after a power failure.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.new")  # Unique, for concurrent writers of one path.
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def append_checksum(content: bytes) -> bytes:
    """Returns `content` followed by its SHA-256 as an HTML comment, which image decoders also ignore."""
    return content + f"<!-- medsearch_jax sha256:{hashlib.sha256(content).hexdigest()} -->".encode()


CHECKSUM_LENGTH = len(append_checksum(b""))


def is_user_file(path: Path) -> bool:
    """Returns whether `path` exists and holds anything but unmodified bytes from `append_checksum`."""
    content = path.read_bytes() if path.is_file() else b""
    return path.exists() and append_checksum(content[:-CHECKSUM_LENGTH]) != content
