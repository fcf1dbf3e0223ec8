"""report.html: one self-contained page, rendered from stored records alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medsearch_jax.atomic import append_checksum, is_user_file, replace_file
from medsearch_jax.data import describe, describe_patients
from medsearch_jax.errors import make_overwrite_error
from medsearch_jax.evaluation.thumbnails import COLORS
from medsearch_jax.metrics import RESAMPLE_COUNT
from medsearch_jax.report import formatting
from medsearch_jax.report.diagram import layout_diagram
from medsearch_jax.report.history import summarize_trials
from medsearch_jax.report.plots import build_breakdown_charts
from medsearch_jax.store.files import require_space
from medsearch_jax.store.records import Records, read_run

_SPLIT_NAMES = {"train": "Training", "val": "Validation", "test": "Test"}


def write_report(workdir: Path) -> Path:
    """Writes `workdir/report.html` for a finished, running or interrupted run, and returns its path.

    Raises:
      UserError: a record is corrupt, or report.html exists and is not an unmodified earlier report.
    """
    records, path = read_run(workdir), workdir / "report.html"
    if is_user_file(path) and not (records.run["version"] == 1 and _is_version_1_report(path)):
        raise make_overwrite_error(path, f"Move it, and run `medsearch report --workdir={workdir}`.")
    content = append_checksum(_render_template("run.html", _build_run_context(records), workdir.resolve().name))
    require_space(workdir, len(content))
    replace_file(path, content)
    return path


def render_evaluation_report(result: Mapping[str, Any], details: Mapping[str, Any], name: str) -> bytes:
    """Returns the page of one `evaluate` call.

    Args:
      result: what `medsearch_jax.evaluate` returns.
      details: the `data` summary, the `breakdown` and `worst` cases, and the `model`'s params, flops and genome.
      name: the page's title.
    """
    label = "Scored images"
    context = _build_data_context(details["data"]) | {
        "result": result,
        "details": details,
        "split_names": _SPLIT_NAMES | {"test": label},
        "scored": formatting.label_test_metrics(label, result, result["test_without_near_copies"]),
        "breakdown_charts": build_breakdown_charts(details["breakdown"], result),
        "model": details["model"],
        "network": layout_diagram(details["model"]["genome"]),
    }
    return _render_template("evaluation.html", context, name)


def _is_version_1_report(path: Path) -> bool:
    """Version 1 wrote no checksum, so its reports are recognized by their title."""
    content = path.read_bytes() if path.is_file() else b""
    return b": medsearch report</title>" in content and b"medsearch_jax sha256" not in content


def _render_template(template_name: str, context: Mapping[str, Any], name: str) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("medsearch_jax", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(formatting=formatting, colors=COLORS, resample_count=RESAMPLE_COUNT)
    environment.filters.update(commas="{:,}".format, number=formatting.format_number, si=formatting.format_si)
    page = environment.get_template(template_name).render(context, name=name)
    return page.encode(errors="replace")  # File names need not be valid UTF-8.


def _build_run_context(records: Records) -> dict[str, Any]:
    run, result, details = records.run, records.result, _get_matching_details(records)
    scored: dict[str, formatting.Metrics] = {}
    if result and result["test"]:
        scored |= formatting.label_test_metrics("Test", result["test"], result.get("test_without_near_copies"))
    if result and result["val"]:
        scored["Validation"] = result["val"]
    smoothed_name = "smoothed Dice" if run["data"]["task"] == "segmentation" else "smoothed AUC"
    fitness = {"smooth": smoothed_name, "dice": "pooled Dice"}.get(run["fitness"], run["fitness"])
    search = summarize_trials(records.trials, result, fitness)
    is_being_extended = result is not None and len(records.trials) > result["records"]
    model = result or search["best"]
    breakdown = details["breakdown"] if details else None
    return {
        **records._asdict(),
        **_build_data_context(run["data"]),
        "details": details,
        "split_names": _SPLIT_NAMES,
        "notes": list(dict.fromkeys([*run["data"]["notes"], *run["notes"]])),
        "finished": bool(result and result["finished"] and not is_being_extended),
        "search_trial_count": sum(trial["stage"] == "search" for trial in records.trials),
        "seconds": max([result["seconds"] if result else 0, *(trial["clock"] for trial in records.trials)]),
        "scored": scored,
        "search": search,
        "model": model,
        "network": model and layout_diagram(model["genome"]),
        "breakdown_charts": details and breakdown and build_breakdown_charts(breakdown, details[breakdown["split"]]),
    }


def _build_data_context(summary: dict[str, Any]) -> dict[str, Any]:
    # The first paragraph of what `inspect` prints has a one-word heading and a value on each line.
    lines = describe(summary | {"source": "-"}).partition("\n\n")[0].splitlines()
    return {
        "data": summary,
        "data_facts": dict(line.split(maxsplit=1) for line in lines) | {"Data": summary["source"]},
        "patient_statement": describe_patients(summary),
        "notes": summary["notes"],
    }


def _get_matching_details(records: Records) -> dict[str, Any] | None:
    """Returns the details, unless they describe another model than the result, as after a crash between the writes."""
    result, details = records.result, records.details
    if result is None or details is None or any(result[split] != details[split] for split in ("val", "test")):
        return None
    return details
