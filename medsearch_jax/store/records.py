"""Reads a workdir's records, without its weights or data, and migrates those of earlier format versions."""

from pathlib import Path
from typing import Any, NamedTuple

from medsearch_jax.errors import UserError
from medsearch_jax.store.files import read_json, read_lines

VERSION = 2
DETAILS_VERSION = 2
RUN_KEYS = ("command", "settings", "totals", "fingerprint", "fitness", "data", "notes", "versions", "device")
TRIAL_KEYS = ("id", "stage", "score", "error", "params", "digest", "genome", "curve", "samples", "clock")
DETAILS_KEYS = ("val", "test", "breakdown", "worst", "latency")
RESULT_KEYS = ("params", "finished", "val", "test", "seconds", "best_trial", "records", "front", "genome")


class Records(NamedTuple):
    """A workdir's run.json, trials.jsonl, result.json and details.json, and the size of best/ in bytes."""

    run: dict[str, Any]
    trials: list[dict[str, Any]]
    result: dict[str, Any] | None
    details: dict[str, Any] | None
    model_bytes: int | None


def read_run(workdir: Path) -> Records:
    """Reads the records of a finished, running or interrupted run. Files that are not written yet are None."""
    if not (workdir / "run.json").is_file():
        raise UserError(f"{workdir} is no workdir: it has no run.json. Give the --workdir of a search or training.")
    run = read_json(workdir / "run.json", VERSION, RUN_KEYS)
    result_path, details_path = workdir / "result.json", workdir / "details.json"
    result = read_json(result_path, keys=RESULT_KEYS) if result_path.exists() else None
    details = read_json(details_path, DETAILS_VERSION, DETAILS_KEYS) if details_path.exists() else None
    if details is not None and details["version"] == 1:
        _migrate_details(details)
    model_bytes = sum(path.stat().st_size for path in (workdir / "best").rglob("*") if path.is_file())
    return Records(run, read_lines(workdir / "trials.jsonl", TRIAL_KEYS), result, details, model_bytes or None)


def _migrate_details(details: dict[str, Any]) -> None:
    """Converts the content of a version 1 details.json to version 2, in place."""
    if details["latency"]["batch"] > 1:
        details["latency"]["single_ms"] = None  # It was the time of a padded batch.
    breakdown = details["breakdown"] or {}
    case_dice = {case["name"]: case["dice"] for case in breakdown.get("cases", ())}
    for example in breakdown.get("examples", ()):
        if example["name"] not in case_dice:  # A slice, named VOLUME#INDEX.
            example["volume_dice"] = case_dice.get(example["name"].rpartition("#")[0])
    details["version"] = 2
