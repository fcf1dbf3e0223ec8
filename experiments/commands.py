"""Runs commands in subprocesses as a user would, each with an empty compilation cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medsearch_jax.errors import UserError
from medsearch_jax.store import files

ROOT = Path(__file__).parents[1]
MEDSEARCH = (sys.executable, "-m", "medsearch_jax")


def format_flags(**values: Any) -> list[str]:
    """Returns flags for the values that are not None. Paths are made absolute, since commands run in `ROOT`.

    >>> format_flags(budget="5m", max_params=None, seed=0)
    ['--budget=5m', '--seed=0']
    """
    present = {name: value for name, value in values.items() if value is not None}
    return [f"--{name}={value.absolute() if isinstance(value, Path) else value}" for name, value in present.items()]


def make_environment(cache_directory: str | Path) -> dict[str, str]:
    """Returns this process's environment variables, with the compilation caches under `cache_directory`."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return environment | dict.fromkeys(("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"), os.path.abspath(cache_directory))


def time_command(command: Sequence[str], log_path: Path, cache_directory: Path | None = None) -> float:
    """Runs a command, appends its output to the log, and returns its wall-clock seconds.

    The compilation cache is empty unless `cache_directory` is given. A nonzero exit status raises `UserError`.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as empty_directory, log_path.open("a", encoding="utf-8") as log:
        environment = make_environment(cache_directory or empty_directory)
        start_time = time.perf_counter()
        status = subprocess.call(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
        seconds = time.perf_counter() - start_time
    if status:
        log_tail = "\n".join(log_path.read_text(encoding="utf-8", errors="replace").splitlines()[-5:])
        raise UserError(f"{' '.join(command)} exited with status {status}. The end of {log_path}:\n{log_tail}")
    return seconds


def read_finished_result(workdir: Path) -> dict[str, Any] | None:
    """Returns a finished run's result.json with the `wall_seconds` of its command, or None if it is unfinished.

    A resumed run had several commands, so `wall_seconds` is the elapsed time that it recorded.
    """
    result_path, wall_time_path = workdir / "result.json", _get_wall_time_path(workdir)
    if not result_path.is_file() or not (result := files.read_json(result_path))["finished"]:
        return None
    return result | {"wall_seconds": files.read_json(wall_time_path) if wall_time_path.is_file() else result["seconds"]}


def run_to_completion(command: Sequence[str], workdir: Path) -> None:
    """Starts or resumes a search or a training in `workdir`, unless it is finished."""
    if read_finished_result(workdir):
        return
    print(f"Running {workdir}", file=sys.stderr, flush=True)
    is_new_run = not workdir.exists()
    seconds = time_command([*command, *format_flags(workdir=workdir)], workdir.with_name(f"{workdir.name}.log"))
    if is_new_run:
        files.write_json(_get_wall_time_path(workdir), round(seconds, 1))


def _get_wall_time_path(workdir: Path) -> Path:
    return workdir.with_name(f"{workdir.name}.wall.json")
