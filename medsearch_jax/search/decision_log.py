"""journal.jsonl: the record of every decision that depended on wall-clock time."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from medsearch_jax.errors import UserError
from medsearch_jax.store import files


class DecisionLog:
    """Makes each named decision once. A resumed run reads it back, and a replay takes it from another run.

    Args:
      path: the workdir's log of decisions.
      start_time: the `time.monotonic()` at which this command began.
      previous_seconds: what earlier commands spent on this workdir, as far as other records show.
      replayed_decisions: another run's decisions, to repeat in place of making any.
    """

    def __init__(
        self,
        path: Path,
        start_time: float,
        previous_seconds: float = 0.0,
        replayed_decisions: Mapping[str, Any] | None = None,
    ) -> None:
        lines = files.read_lines(path, ("name", "value", "clock"))
        self.decisions = {line["name"]: line["value"] for line in lines}
        self.replayed_decisions = replayed_decisions
        self._path = path
        self._time_origin = start_time - max([previous_seconds, *(line["clock"] for line in lines)])

    @property
    def elapsed_seconds(self) -> float:
        """Over all commands on this workdir."""
        return time.monotonic() - self._time_origin

    def has_decision(self, name: str) -> bool:
        """Whether `get_or_record` would return a decision that is already made."""
        return name in self.decisions or name in (self.replayed_decisions or ())

    def get_or_record(self, name: str, decide: Callable[[], Any]) -> Any:
        """Returns the recorded decision of this name, or else records the JSON value that `decide` returns."""
        if name not in self.decisions:
            if self.replayed_decisions is not None and name not in self.replayed_decisions:
                raise UserError(f"--decisions lacks {name!r}: it is from another run, or one that never finished.")
            value = decide() if self.replayed_decisions is None else self.replayed_decisions[name]
            files.append_line(self._path, {"name": name, "value": value, "clock": round(self.elapsed_seconds, 3)})
            self.decisions[name] = value
        return self.decisions[name]
