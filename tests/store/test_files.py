"""Interrupted and failed writes."""

import errno
import os
from unittest import mock

import numpy as np
import pytest

from medsearch_jax.store import arrays, files
from tests.fixtures.harness import read_contents


def test_truncated_log_keeps_complete_lines_and_accepts_appends(tmp_path):
    log, content = tmp_path / "log", b'{"a": 1}\n{"a": 2}\n'
    for length in range(len(content) + 1):
        log.write_bytes(content[:length])
        expected = [{"a": 1}, {"a": 2}][: length // 9]
        assert files.read_lines(log) == expected
        files.truncate_partial_line(log)
        files.append_line(log, {"a": 3})
        assert files.read_lines(log) == [*expected, {"a": 3}]


def test_failed_write_keeps_the_old_content(tmp_path, monkeypatch):
    files.write_text(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
    with pytest.raises(OSError, match="full"):
        files.write_text(tmp_path / "file", "new")
    assert read_contents(tmp_path) == {"file": b"old"}
    with pytest.raises(OSError, match="full"), files.replace_directory(tmp_path) as temporary_path:
        files.write_text(temporary_path / "other", "new")
    assert read_contents(tmp_path) == {"file": b"old"}
    assert not temporary_path.exists()


def test_concurrent_writes_do_not_corrupt_each_other(tmp_path, monkeypatch):
    path, pending = tmp_path / "file", ["a longer text"]
    monkeypatch.setattr(os, "fsync", lambda _: pending and files.write_text(path, pending.pop()))
    files.write_text(path, "short")
    assert read_contents(tmp_path) == {"file": b"short"}


def test_exceeded_quota_in_orbax_raises_os_error(tmp_path, monkeypatch):
    failure = ValueError(f"RESOURCE_EXHAUSTED: Failed to write [OS error: {os.strerror(errno.EDQUOT)}]")
    monkeypatch.setattr(arrays, "_get_checkpointer", lambda: mock.Mock(save=mock.Mock(side_effect=failure)))
    with pytest.raises(OSError, match="weights") as raised:
        arrays.save_arrays(tmp_path / "weights", {"a": np.zeros(1)})
    assert raised.value.errno == errno.EDQUOT
