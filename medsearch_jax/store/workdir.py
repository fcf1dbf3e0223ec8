"""The workdir: the one directory that holds a run, and lets it resume."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from medsearch_jax.data import DataOptions
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables, make_variable_template
from medsearch_jax.settings import Settings
from medsearch_jax.store import files
from medsearch_jax.store.arrays import load_arrays, save_arrays
from medsearch_jax.store.records import RUN_KEYS, VERSION

LOCK_FILENAME = ".medsearch.lock"
STOP_LIMITS = ("budget", "trials")
# A run writes these only after its run.json and its first decision.
OUTPUT_NAMES = (
    "trials.jsonl",
    "result.json",
    "details.json",
    "splits.csv",
    "cases.csv",
    "skipped_files.csv",
    "replay.flags",
    "best",
    "front",
)
# The directories under state/, and their temporary names in `files.replace_directory`.
STATE_DIRECTORY_PATTERN = re.compile(r"\.?(weights-\d+|checkpoint-\d+-\d+)(\.medsearch-(new|old))?")


@contextlib.contextmanager
def open_workdir(path: Path) -> Iterator[Workdir]:
    """Locks a new, empty or existing workdir for this process, and yields it."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--workdir={path} is a file. Give a new or empty directory.")
    names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if names and LOCK_FILENAME not in names and not {"run.json", "journal.jsonl"} <= names:
        raise UserError(f"--workdir={path} holds other files, such as {min(names)}. Give a new or empty directory.")
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOCK_FILENAME)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is using --workdir={path}. Wait for it, or give another directory.") from None
    try:
        yield Workdir(path)
    finally:
        lock.release()
        (path / LOCK_FILENAME).touch()  # It also marks a workdir that holds only the cache.


class Workdir:
    """A run's logs, and under `state/` the weights that it still needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal.jsonl"
        self.trials = path / "trials.jsonl"
        self._state_directory = path / "state"

    def check_resumable(
        self, command: str, settings: Mapping[str, Any], stop_limits: Mapping[str, float | None]
    ) -> None:
        """Raises `UserError` unless the workdir is new, or can resume with these arguments. Writes nothing.

        Args:
          command: `search` or `train`.
          settings: JSON values by flag name. A flag that the stored run lacks counts as having had its default,
            and a stored flag that is absent here is ignored, so that releases can add and remove flags.
          stop_limits: the total `budget` in seconds and `trials`, which may only be raised.
        """
        stored_run = self._read_stored_run()
        if stored_run is None:
            return
        if stored_run["version"] < VERSION:
            raise UserError(
                f"{self.path} has format version {stored_run['version']}: an earlier release trained it, and this "
                "one cannot resume or extend it. Its models and `medsearch report` still work. Give a new --workdir."
            )
        if stored_run["command"] != command:
            raise UserError(f"{self.path} holds a run of `medsearch {stored_run['command']}`. Give a new --workdir.")
        stored_settings = _get_default_settings() | stored_run["settings"]
        for name, value in settings.items():
            if name not in STOP_LIMITS and stored_settings.get(name, value) != value:
                raise UserError(
                    f"{self.path} was started {_format_flag(name, stored_settings[name])}, and this run is "
                    f"{_format_flag(name, value)}. Give the same settings to resume, or a new --workdir."
                )
        for name, stored_limit in stored_run["totals"].items():
            limit = stop_limits[name]
            if (stored_limit is None) != (limit is None) or (limit or 0) < (stored_limit or 0):
                raise UserError(
                    f"{self.path} was started {_format_flag(name, stored_settings.get(name))}. A total may be kept "
                    "or raised; for anything else, give a new --workdir."
                )

    def start_run(self, run: Mapping[str, Any]) -> None:
        """Writes `run` to run.json and prepares the logs, unless the stored run has another fingerprint."""
        stored_run = self._read_stored_run()
        if stored_run is not None and stored_run["fingerprint"] != run["fingerprint"]:
            raise UserError(
                f"{self.path} was started on other data or another genome: an image, label or split differs. "
                "Give the same --data to resume, or a new --workdir."
            )
        files.write_json(self.path / "run.json", {"version": VERSION, **run})
        self._state_directory.mkdir(exist_ok=True)
        for log_path in (self.journal, self.trials):
            files.truncate_partial_line(log_path)

    def _read_stored_run(self) -> dict[str, Any] | None:
        """Returns the content of run.json, if that run recorded at least one decision."""
        path = self.path / "run.json"
        run = files.read_json(path, VERSION, RUN_KEYS) if path.exists() else None
        if run and self.journal.exists():
            return run
        names = OUTPUT_NAMES if run else (*OUTPUT_NAMES, self.journal.name, self._state_directory.name, "report.html")
        for name in names:
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} holds {name} but no {(self.journal if run else path).name}, so it cannot be "
                    "resumed. Restore that file, or give a new --workdir."
                )
        return None

    def save_weights(self, trial_id: int, variables: Variables) -> None:
        """Stores a trial's variables as one vector, which Orbax writes much faster than a tree."""
        vector = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(variables)])
        with files.replace_directory(self._state_directory / f"weights-{trial_id}") as temporary_path:
            save_arrays(temporary_path / "arrays", {"vector": vector})

    def load_weights(self, trial_id: int, genome: Genome) -> Variables:
        """Returns the variables that `save_weights` stored for a trial of `genome`."""
        directory = self._state_directory / f"weights-{trial_id}"
        if not directory.exists():
            raise UserError(
                f"{directory} is missing. Restore it from a copy; or if the strategy is your own, have its `needs` "
                "list the trials that it inherits from."
            )
        leaves, tree_definition = jax.tree.flatten(make_variable_template(genome))
        vector = load_arrays(directory / "arrays", {"vector": 0})["vector"]
        ends = np.cumsum([leaf.size for leaf in leaves])
        if vector.size != ends[-1]:
            raise files.make_corruption_error(directory, f"it holds {vector.size:,} weights, not {ends[-1]:,}")
        chunks = zip(np.split(vector, ends[:-1]), leaves, strict=True)
        return jax.tree.unflatten(tree_definition, [chunk.reshape(leaf.shape) for chunk, leaf in chunks])

    def retain_weights(self, trial_ids: Collection[int]) -> None:
        """Deletes the weights of all other trials, and every checkpoint."""
        retained_names = {f"weights-{trial_id}" for trial_id in trial_ids}
        for directory in self._state_directory.iterdir():
            if directory.name not in retained_names and STATE_DIRECTORY_PATTERN.fullmatch(directory.name):
                shutil.rmtree(directory)

    def save_checkpoint(self, trial_id: int, arrays: Any, progress: Mapping[str, Any]) -> None:
        """Stores a pytree of arrays and JSON `progress` at `progress["step"]`, and deletes earlier checkpoints."""
        previous_checkpoints = self._list_checkpoints(trial_id)
        directory = self._state_directory / f"checkpoint-{trial_id}-{progress['step']:012}"
        with files.replace_directory(directory) as temporary_path:
            save_arrays(temporary_path / "arrays", arrays)
            files.write_json(temporary_path / "progress.json", progress)
        for previous in previous_checkpoints:
            if previous != directory:
                shutil.rmtree(previous)

    def load_checkpoint(self, trial_id: int, template: Any) -> tuple[Any, dict[str, Any]] | None:
        """Returns the trial's latest arrays, in the structure of `template`, and progress; or None."""
        for directory in self._list_checkpoints(trial_id)[-1:]:
            return load_arrays(directory / "arrays", template), files.read_json(directory / "progress.json")
        return None

    def _list_checkpoints(self, trial_id: int) -> list[Path]:
        return sorted(self._state_directory.glob(f"checkpoint-{trial_id}-*"))


def _get_default_settings() -> dict[str, Any]:
    """Returns each flag's default as JSON holds it."""
    fields = (*dataclasses.fields(Settings), *dataclasses.fields(DataOptions))
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}


def _format_flag(name: str, value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    return f"without --{name}" if value in (None, []) else f"with --{name}={text}"
