"""Resume checks and the state directory."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.store import files
from medsearch_jax.store.records import RUN_KEYS
from medsearch_jax.store.workdir import Workdir

STOP_LIMITS = {"budget": None, "trials": 2}


class Moments(NamedTuple):
    count: np.ndarray
    values: list


@pytest.fixture
def workdir(tmp_path):
    workdir = Workdir(tmp_path / "study [1]")
    workdir.path.mkdir()
    settings = {"trials": 2, "max_params": 5, "removed_flag": 7}
    workdir.start_run(dict.fromkeys(RUN_KEYS) | {"command": "search", "settings": settings, "totals": STOP_LIMITS})
    files.append_line(workdir.journal, {})
    return workdir


def test_removed_flags_are_ignored_and_added_flags_must_have_their_default(workdir):
    settings = {"trials": 2, "max_params": 5, "seed": 0, "labels": []}
    workdir.check_resumable("search", settings, STOP_LIMITS)
    with pytest.raises(UserError, match="with --seed=0, and this run is with --seed=3"):
        workdir.check_resumable("search", settings | {"seed": 3}, STOP_LIMITS)


def test_checkpoint_of_any_pytree_round_trips(workdir):
    state = {"moments": (Moments(np.int32(3), [np.ones((2, 3), jax.numpy.bfloat16), None]), ()), "key": np.uint32([1])}
    for step in (1, 2, 2):
        workdir.save_checkpoint(0, state, {"step": step})
    arrays, progress = workdir.load_checkpoint(0, state)
    jax.tree.map(lambda actual, expected: np.testing.assert_equal(actual.tobytes(), expected.tobytes()), arrays, state)
    assert progress == {"step": 2}
    assert len(list((workdir.path / "state").iterdir())) == 1


def test_cleanup_keeps_a_users_directory(workdir):
    for name in ("weights-1", "weights-2", "weights-2-backup", ".weights-3.medsearch-new", "checkpoint-2-0001"):
        (workdir.path / "state" / name).mkdir()
    workdir.retain_weights([1])
    assert {path.name for path in (workdir.path / "state").iterdir()} == {"weights-1", "weights-2-backup"}
