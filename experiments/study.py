"""A paper's runs on one data set: searches and trainings in sibling workdirs, configured by its flagfile."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from medsearch_jax.api.runs import Run, execute
from medsearch_jax.cli.commands import COMMANDS
from medsearch_jax.cli.extensions import load_extensions
from medsearch_jax.cli.flags import parse_flags
from medsearch_jax.cli.progress import open_progress_bar
from medsearch_jax.data import DataOptions, load
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome, from_json
from medsearch_jax.settings import Settings
from medsearch_jax.store import files
from medsearch_jax.store.records import read_run

FLAGFILE_DIRECTORY = Path(__file__).parent / "flagfiles"


class FinishedRun(NamedTuple):
    """The records of a finished run that the papers' tables need."""

    workdir: Path
    result: dict[str, Any]
    trials: list[dict[str, Any]]
    model_megabytes: float
    train_image_count: int

    @property
    def best_trial(self) -> dict[str, Any]:
        """The trial that trained the saved model."""
        return self.trials[self.result["best_trial"]]

    @property
    def genome(self) -> Genome:
        return from_json(self.result["genome"])

    def count_epochs(self, step_count: int) -> float:
        """Converts steps of the saved model's recipe to epochs."""
        return step_count / self.genome.recipe.steps_per_epoch(self.train_image_count)


def parse_search_options(flagfile_name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Parses a paper's flagfile and then `arguments`, which override it, as `medsearch search` does."""
    arguments = [f"--flagfile={FLAGFILE_DIRECTORY / flagfile_name}", *arguments]
    return parse_flags("search", [*COMMANDS["search"].flags, *load_extensions("search", arguments)], arguments)


class Study:
    """Takes the options of `medsearch search`. Each run has a subdirectory of `workdir`, with the run's name."""

    def __init__(self, task: str, data: str, workdir: str, cache_dir: str | None = None, **options: Any) -> None:
        self.directory = Path(workdir)
        data_options = {f.name: options.pop(f.name) for f in dataclasses.fields(DataOptions) if f.name in options}
        self.dataset = load(data, DataOptions(**data_options), cache_dir=cache_dir or self.directory / "cache")
        if self.dataset.schema.task != task:
            raise UserError(f"--data must be a {task} data set, but {data} is for {self.dataset.schema.task}.")
        self.options = options

    def run_search(self, name: str, **overrides: Any) -> Run:
        """Runs or resumes a search with the study's options and `overrides`."""
        return self._execute("search", name, self.options | overrides)

    def run_training(self, name: str, genome: Genome | str, epochs: int | None = None) -> Run:
        """Trains from random weights as a search's final training does, but without the size limits."""
        train_option_names = {field.name for field in Settings.list_fields("train")} - {"max_params", "max_flops"}
        options = {key: value for key, value in self.options.items() if key in train_option_names}
        return self._execute(
            "train", name, options | {"genome": genome, "epochs": epochs or self.options["final_epochs"]}
        )

    def read_finished_runs(self) -> dict[str, FinishedRun]:
        """Returns every finished run in the directory by name, whichever command started it."""
        runs = {path.parent: read_run(path.parent) for path in sorted(self.directory.glob("*/result.json"))}
        image_count = len(self.dataset.indices("train"))
        return {
            workdir.name: FinishedRun(workdir, run.result, run.trials, (run.model_bytes or 0) / 1e6, image_count)
            for workdir, run in runs.items()
            if run.result and run.result["finished"]
        }

    def write_tables(self, *paragraphs: str) -> None:
        """Writes tables.md, and prints it."""
        text = "\n\n".join(paragraphs)
        files.write_text(self.directory / "tables.md", text + "\n")
        print(text)

    def _execute(self, command: str, name: str, options: dict[str, Any]) -> Run:
        print(f"Running {self.directory / name}", file=sys.stderr)
        with open_progress_bar() as on_progress:
            return execute(command, self.dataset, self.directory / name, observe=on_progress, **options)


def format_duration(seconds: float) -> str:
    """Returns hours, minutes and seconds, as in the GA-UNet paper's tables.

    >>> format_duration(90_143.4)
    '25:02:23'
    """
    minutes, remaining_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{remaining_seconds:02}"
