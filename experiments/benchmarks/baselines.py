"""Runs the drivers under third_party/ in subprocesses, and passes them data sets and genomes as files."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from experiments import commands
from medsearch_jax.data import Dataset, Examples
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome, to_json
from medsearch_jax.model import get_task
from medsearch_jax.model.trained import get_normalization_stats, normalize_pixels
from medsearch_jax.search import Trial
from medsearch_jax.store import files

PEER_PYTHON = flags.DEFINE_string("peer_python", None, "The Python of the environment that has the baselines.")
EXTRA_DRIVERS = flags.DEFINE_multi_string(
    "extra_driver", [], "NAME=COMMAND: also time a program that serves the protocol of third_party/README.md."
)

KERAS = "third_party.keras_tensorflow.training"
PYTORCH = "third_party.pytorch.training"


class Response(NamedTuple):
    """A driver function's return value, and its seconds as the driver measured them, without the driver's start-up."""

    value: Any
    seconds: float


DriverCall = Callable[..., Response]  # Takes a function's name and its keyword arguments.


def get_command(module: str, python: str | None = None) -> list[str]:
    """Returns the command that runs `module` from the repository's root, by default with `--peer_python`."""
    python = python or PEER_PYTHON.value
    if not python:
        raise UserError("--peer_python is missing. third_party/README.md describes how to create that environment.")
    return [os.path.abspath(python) if os.sep in python else python, "-m", module]


def start_driver(module: str, python: str | None = None) -> contextlib.AbstractContextManager[DriverCall]:
    """Starts a driver module with empty compilation caches. The context yields a blocking call into it."""
    return _start_process(get_command(module, python))


@contextlib.contextmanager
def start_extra_drivers() -> Iterator[dict[str, DriverCall]]:
    """Starts each `--extra_driver`, and yields their calls by name."""
    with contextlib.ExitStack() as stack:
        calls = {}
        for value in EXTRA_DRIVERS.value:
            name, _, command = value.partition("=")
            if not name or not command.strip():
                raise UserError(f"--extra_driver must be NAME=COMMAND, not {value!r}.")
            calls[name] = stack.enter_context(_start_process(shlex.split(command)))
        yield calls


def build_network(call: DriverCall, name: str, genome: Genome, data_path: Path, **options: Any) -> Response:
    """Builds `genome` in a driver under `name`, with the driver's `options`, and checks its parameter count."""
    response = call("build", name=name, genome=write_genome(genome, data_path.parent), data=data_path, **options)
    if response.value != genome.params:
        raise RuntimeError(f"The driver's network has {response.value} parameters, expected {genome.params}.")
    return response


def make_step_timer(
    call: DriverCall, name: str, genome: Genome, data_path: Path, step_count: int, **options: Any
) -> Callable[[], float]:
    """Builds `genome` in a driver. The returned timer takes `step_count` more steps, and returns the seconds of one."""
    build_network(call, name, genome, data_path, **options)
    return lambda: call("advance", name=name, steps=step_count).seconds / step_count


def time_trial(call: DriverCall, trial: Trial, data_path: Path, **options: Any) -> float:
    """Returns a driver's seconds to build a trial's network, train it from random weights, and score it."""
    seconds = build_network(call, "trial", trial.genome, data_path, **options).seconds
    seconds += call("advance", name="trial", steps=trial.steps).seconds
    return seconds + call("finish", name="trial", score_on=["val"]).seconds


def write_genome(genome: Genome, directory: Path) -> Path:
    """Writes the genome's JSON into `directory`, and returns its path."""
    path = directory / f"{genome.digest}.json"
    files.write_json(path, to_json(genome))
    return path


def write_arrays(dataset: Dataset, path: Path, spatial_rank: int = 2) -> Path:
    """Writes the data set's splits, normalized as for our training, in the format of third_party/exchange.py."""
    if get_task(dataset.schema).outputs != 1 or len(np.unique(dataset.shapes)) > 1:
        raise UserError(f"{dataset.source}: the baseline drivers require two classes and square images of one size.")
    arrays: dict[str, Any] = {}
    examples = Examples(dataset, spatial_rank)
    for split in ("train", "val", "test"):
        if len(rows := examples.get_rows(split)):
            pixels: Any = np.stack([examples.get_image(row) for row in rows])
            stats: Any = get_normalization_stats(dataset.schema)
            arrays[f"{split}_images"] = np.asarray(normalize_pixels(pixels, stats))
            if dataset.labels is None:
                arrays[f"{split}_targets"] = np.stack([examples.get_mask(row) for row in rows])[..., None]
            else:
                arrays[f"{split}_targets"] = dataset.labels[rows, None, None, -1:]
    np.savez(path, **arrays)
    return path


@contextlib.contextmanager
def _start_process(command: Sequence[str]) -> Iterator[DriverCall]:
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=commands.ROOT,
            env=commands.make_environment(cache_directory)
            | {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"},
            text=True,
        ) as process,
    ):

        def call(function: str, **arguments: Any) -> Response:
            assert process.stdin and process.stdout
            request = json.dumps([function, arguments], default=os.path.abspath) + "\n"
            with contextlib.suppress(BrokenPipeError):  # Unbuffered, so that closing the pipe cannot fail either.
                os.write(process.stdin.fileno(), request.encode())
            if not (line := process.stdout.readline()):
                raise UserError(
                    f"`{shlex.join(command)}` exited with status {process.wait()} during {function!r}; its message is "
                    "above. Check that its requirements.txt is installed."
                )
            return Response(**json.loads(line))

        try:
            yield call
        finally:
            process.terminate()
