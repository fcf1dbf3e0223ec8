"""Pytrees of arrays as Orbax checkpoints."""

import errno
import functools
import glob
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore

from medsearch_jax.errors import UserError
from medsearch_jax.store.files import require_space


@functools.cache
def _get_checkpointer() -> Any:
    import orbax.checkpoint  # Slow to import, and only writing needs it.

    return orbax.checkpoint.StandardCheckpointer()


def save_arrays(path: Path, tree: Any) -> None:
    """Writes a pytree of arrays as a checkpoint at `path`, which must not exist."""
    tree = jax.tree.map(np.asarray, tree)
    require_space(path.parent, sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
    # Orbax globs its directory unescaped, and under a name such as "study [1]" leaves the checkpoint unreadable.
    parent = path.parent.resolve()
    with tempfile.TemporaryDirectory(dir=None if glob.has_magic(str(parent)) else parent) as staging_directory:
        staged_path = Path(staging_directory) / path.name
        _write_checkpoint(staged_path, tree, path)
        shutil.move(staged_path, path)


def _write_checkpoint(staged_path: Path, tree: Any, path: Path) -> None:
    try:
        _get_checkpointer().save(staged_path, tree)
        _get_checkpointer().wait_until_finished()
    except ValueError as error:  # TensorStore's type for a failed write. An exceeded quota is detected only here.
        for code in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code), str(path)) from None
        raise
    if not (staged_path / "manifest.ocdbt").exists():
        raise UserError(f"Orbax cannot write under {staged_path.parent}. Set TMPDIR to a path without brackets.")
    (staged_path / "commit_success.txt").write_text("Complete.\n")  # Orbax writes the absolute path, which is private.


def load_arrays(path: Path, template: Any) -> Any:
    """Reads a checkpoint as NumPy arrays, in a pytree with the structure of `template`.

    It reads through TensorStore, Orbax's storage layer. After one failed read, Orbax's own `restore` closes its event
    loop with the other reads pending, and each of them prints a traceback.

    Raises:
      UserError: the checkpoint is corrupt, or lacks a leaf of `template`.
    """
    database = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path.resolve()}/"}}
    context = tensorstore.Context()

    def read_leaf(key_path: Any, _: Any) -> np.ndarray:
        kvstore = database | {"path": jax.tree_util.keystr(key_path, simple=True, separator=".")}
        spec = {"driver": "zarr", "kvstore": kvstore, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True, context=context).result().read().result()

    try:
        return jax.tree.map_with_path(read_leaf, template)
    except ValueError as error:
        status = str(error).partition(":")[0]
        raise UserError(f"{path} is corrupt or incomplete ({status}). Restore it from a copy.") from None
