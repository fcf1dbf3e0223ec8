"""A whole GA-UNet search with the paper's settings, and the same trials in PyTorch."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import flags

from experiments.benchmarks import baselines, timing, workloads
from experiments.gpu_check.execution import list_pytorch_settings
from experiments.tables import format_table
from medsearch_jax.api.runs import run_search
from medsearch_jax.cli.commands import COMMANDS
from medsearch_jax.cli.extensions import load_extensions
from medsearch_jax.cli.flags import parse_flags
from medsearch_jax.genome import from_json
from medsearch_jax.search import Trial

FLAGFILE = Path(__file__).parents[1] / "flagfiles" / "ga_unet.flags"
TRAIN_IMAGES = flags.DEFINE_integer("train_images", 193, "Training images in the search.", lower_bound=2)
SEARCH_FLAGS = flags.DEFINE_list("search_flags", [], "Overrides of the paper's flags, as in precision=bfloat16.")
PYTORCH_SETTING = flags.DEFINE_integer("pytorch_setting", -1, "The index of PyTorch's setting in the step table.")


def time_search(side: int) -> str:
    """Returns a table of the seconds that all trials take, from an empty compilation cache."""
    arguments = [f"--flagfile={FLAGFILE}", "--data=-", "--workdir=-", *(f"--{each}" for each in SEARCH_FLAGS.value)]
    options = parse_flags("search", [*COMMANDS["search"].flags, *load_extensions("search", arguments)], arguments)
    del options["data"], options["workdir"]
    with timing.start_cold_process() as process:
        total_seconds, records = process.submit(_run_search, side, TRAIN_IMAGES.value, options).result()
    trial_seconds, step_seconds = (sum(record[key] for record in records) for key in ("seconds", "busy_seconds"))
    rows: list[list[Any]] = [
        ["ours, the whole command", f"{total_seconds:.1f}", None],
        [f"ours, its {len(records)} trials", f"{trial_seconds:.1f}", "1.00"],
        [f"ours, their {sum(record['steps'] for record in records):,} steps", f"{step_seconds:.1f}", None],
    ]
    if baselines.PEER_PYTHON.value:
        label, settings = list(list_pytorch_settings().items())[PYTORCH_SETTING.value]
        dataset = workloads.make_discs(side, train_count=TRAIN_IMAGES.value)
        trials = [Trial(from_json(record["genome"]), record["steps"]) for record in records if record["steps"]]
        with tempfile.TemporaryDirectory() as directory, baselines.start_driver(baselines.PYTORCH) as call:
            data_path = baselines.write_arrays(dataset, Path(directory) / "data.npz")
            seconds = sum(baselines.time_trial(call, trial, data_path, **settings) for trial in trials)
        rows.append([f"PyTorch, {label}, the same trials", f"{seconds:.1f}", f"{seconds / trial_seconds:.2f}"])
    return format_table(["GA-UNet's search", "Seconds", "Its time / ours"], rows)


def _run_search(side: int, train_count: int, options: dict[str, Any]) -> tuple[float, list[dict[str, Any]]]:
    """Returns the search's seconds and the lines of its trials.jsonl."""
    dataset = workloads.make_discs(side, train_count=train_count)
    with tempfile.TemporaryDirectory() as workdir:
        start_time = time.perf_counter()
        run_search(dataset, workdir, **options)
        seconds = time.perf_counter() - start_time
        return seconds, [json.loads(line) for line in (Path(workdir) / "trials.jsonl").read_text().splitlines()]
