"""Checks and times the trainer on JAX's default device, beside PyTorch with its entire step in a CUDA graph.

    python -m experiments.gpu_check --peer_python=BASELINES/bin/python

It generates its own data. Without `--peer_python`, it times only this package. It exits with status 1 if a check fails.
"""

import os
import sys
import time

import jax
from absl import flags

from experiments import binary
from experiments.gpu_check import checks, execution, search
from experiments.tables import format_table
from medsearch_jax.model import runtime
from medsearch_jax.morphisms import OPERATORS

SECTION_NAMES = ["checks", "execution", "search"]
SECTIONS = flags.DEFINE_multi_enum("section", SECTION_NAMES, SECTION_NAMES, "What to run.")
SIDE = flags.DEFINE_integer("side", 256, "The images' height and width: a multiple of 16.", lower_bound=16)
LAWS_OF = flags.DEFINE_list("laws_of", ["widen", "skip"], f"The operators to check, of: {', '.join(OPERATORS)}.")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.
    jax.config.update("jax_enable_compilation_cache", False)
    runtime.configure()
    start_time, outcomes = time.monotonic(), {}
    print(f"{jax.devices()[0].device_kind}, {os.process_cpu_count()} CPU cores, JAX {jax.__version__}\n", flush=True)
    if "checks" in SECTIONS.value:
        outcomes = checks.run_checks(SIDE.value, LAWS_OF.value)
        rows = [[name, "passed" if has_passed else "FAILED"] for name, has_passed in outcomes.items()]
        print(format_table(["Check", "Outcome"], rows), end="\n\n", flush=True)
    if "execution" in SECTIONS.value:
        print(execution.time_execution_choices(SIDE.value), end="\n\n", flush=True)
    if "search" in SECTIONS.value:
        print(search.time_search(SIDE.value), end="\n\n", flush=True)
    print(f"{time.monotonic() - start_time:.0f} s in all")
    if not all(outcomes.values()):
        sys.exit(1)


if __name__ == "__main__":
    binary.run(main)
