"""Marks predicted masks with a checksum, so that they are neither read as truth nor overwritten once edited."""

import gzip
import hashlib
import os
import re
import zlib

_MARKER = b"medsearch prediction"
_DIGEST_LENGTH = 32
_HEADER_BYTES = 2048
_CRC_BYTES = 4
_SIGNED_MARKER = re.compile(_MARKER + rb" ([0-9a-f]{%d})" % _DIGEST_LENGTH)
_PNG_KEYWORD = b"tEXtSoftware\0"
_OUTPUT_SUFFIXES = (".png", ".tif", ".tiff", ".nii", ".nii.gz", ".nrrd", ".mha")

UNSIGNED_MARKER = f"{_MARKER.decode()} {'0' * _DIGEST_LENGTH}"


def sign_content(content: bytes) -> bytes:
    """Writes the checksum of an encoded file into the `UNSIGNED_MARKER` in its header."""
    match = _SIGNED_MARKER.search(content, 0, _HEADER_BYTES)
    assert match is not None
    start, stop = match.span(1)
    signed = bytearray(content)
    signed[start:stop] = _compute_digest(content, start, stop)
    if content.startswith(b"\x89PNG"):  # The marker ends a text chunk, whose CRC follows.
        chunk = signed[match.start() - len(_PNG_KEYWORD) : stop]
        signed[stop : stop + _CRC_BYTES] = zlib.crc32(chunk).to_bytes(_CRC_BYTES)
    return bytes(signed)


def is_unmodified_prediction(path: str | os.PathLike[str]) -> bool:
    """Whether a file is byte for byte what `predict` wrote."""
    match = _SIGNED_MARKER.search(_read_content(path, _HEADER_BYTES))
    return match is not None and match[1] == _compute_digest(_read_content(path), *match.span(1))


def is_prediction(path: str | os.PathLike[str]) -> bool:
    """Whether a file is a prediction that shows no edit. Those of format version 1 have no checksum to show one."""
    if not os.fspath(path).lower().endswith(_OUTPUT_SUFFIXES):
        return False
    header = _read_content(path, _HEADER_BYTES)
    return _MARKER in header and (not _SIGNED_MARKER.search(header) or is_unmodified_prediction(path))


def _compute_digest(content: bytes, start: int, stop: int) -> bytes:
    """Covers all bytes except the digest at [start, stop) and the CRC that follows it in a PNG file."""
    digest = hashlib.sha256(content[:start])
    digest.update(memoryview(content)[stop + _CRC_BYTES :])
    return digest.hexdigest()[:_DIGEST_LENGTH].encode()


def _read_content(path: str | os.PathLike[str], size: int = -1) -> bytes:
    """The first `size` bytes, decompressed; none if the file is unreadable."""
    try:
        with (gzip.open if os.fspath(path).lower().endswith(".gz") else open)(path, "rb") as file:
            return file.read(size)
    except OSError, EOFError, ValueError, zlib.error:
        return b""
