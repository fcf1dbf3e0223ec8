"""Shows a run's progress on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from medsearch_jax.search.run_state import Progress

STAGE_LABELS = {
    "search": "searching",
    "member": "final training",
    "final": "final training",
    "front": "smaller models",
    "fold": "folds",
}
LOG_INTERVAL_SECONDS = 10


def format_progress(progress: Progress, seconds_left: float | None) -> str:
    """Returns the stage, the trial count, the best result and the remaining time as one line."""
    parts = [STAGE_LABELS[progress.stage]]
    if progress.trial_count:
        parts.append(f"{progress.trial_count} trial{'s' * (progress.trial_count > 1)}")
    if progress.best:
        parts.append(f"best {progress.best.score:.4f} with {progress.best.genome.params:,} parameters")
    if seconds_left is not None:
        parts.append("{}:{:02} left".format(*divmod(max(round(seconds_left), 0), 60)))
    return ", ".join(parts)


@contextlib.contextmanager
def open_progress_bar() -> Iterator[Callable[[Progress], None]]:
    """Yields a callback that draws a bar on a terminal, and elsewhere logs a line at intervals."""
    console, log_time = Console(stderr=True), -float(LOG_INTERVAL_SECONDS)
    origin: Progress | None = None  # The first progress of the current stage.
    columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
    with Bar(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("reading the data", total=1)

        def on_progress(progress: Progress) -> None:
            nonlocal log_time, origin
            if (
                origin is None
                or progress.completed_fraction < origin.completed_fraction
                or progress.stage != origin.stage
            ):
                origin = progress
            remaining_seconds, fraction_gained = (
                progress.seconds_left,
                progress.completed_fraction - origin.completed_fraction,
            )
            if remaining_seconds is None and fraction_gained > 0:
                remaining_seconds = (
                    (1 - progress.completed_fraction)
                    * (progress.elapsed_seconds - origin.elapsed_seconds)
                    / fraction_gained
                )
            bar.update(
                task, completed=progress.completed_fraction, description=format_progress(progress, remaining_seconds)
            )
            if not console.is_terminal and time.monotonic() - log_time > LOG_INTERVAL_SECONDS:
                console.print(
                    format_progress(progress, remaining_seconds), markup=False, highlight=False, soft_wrap=True
                )
                log_time = time.monotonic()

        yield on_progress
