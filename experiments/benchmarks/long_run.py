"""Whether memory and memory mappings stay bounded over many architectures in one process, on Linux.

    python -m experiments.benchmarks.long_run --count=1000

A random walk of morphisms generates tiny, distinct networks. Each is compiled ahead as in a search round, from an empty
compilation cache, trained for two steps and scored. A row gives the range over one tenth of the walk. Queued
compilations occupy entries of the executable cache but no memory, so the last row, where the queue drains, is higher.
"""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from absl import flags

from experiments import binary
from experiments.benchmarks import timing, workloads
from experiments.tables import format_table
from medsearch_jax.genome import Genome
from medsearch_jax.morphisms import OPERATORS, draw_edits
from medsearch_jax.networks import compact
from medsearch_jax.search import Trial
from medsearch_jax.search.trial_runner import TrialRunner

COUNT = flags.DEFINE_integer("count", 1000, "The number of distinct architectures.", lower_bound=10)
OPTIMIZER = flags.DEFINE_string("optimizer", "adam", "The optimizer. Muon, the default of a search, compiles longer.")

# The walk reaches these limits within a few steps, so later growth in memory is not due to larger networks.
MAX_PARAMETER_COUNT, MAX_NODE_COUNT = 1000, 12
IMAGE_SIDE, STEP_COUNT, ROW_COUNT = 8, 2, 10


def iterate_genomes(rng: np.random.Generator, optimizer: str) -> Iterator[Genome]:
    """Yields the distinct genomes of a random walk of morphisms."""

    def is_within_limits(genome: Genome) -> bool:
        return genome.params <= MAX_PARAMETER_COUNT and len(genome.nodes) <= MAX_NODE_COUNT

    genome, digests = compact.compact_unet(compact.Design(1, (4,)), 1, 1).with_recipe(optimizer=optimizer), set()
    while True:
        _, genome = draw_edits(rng, genome, OPERATORS.values(), 1, is_within_limits)
        if genome.digest not in digests:
            digests.add(genome.digest)
            yield genome


def measure_rows(count: int, optimizer: str) -> Iterator[list[str]]:
    """Trains `count` architectures, and yields the table's row after each tenth of them."""
    runner, process = TrialRunner(workloads.make_discs(IMAGE_SIDE)), psutil.Process()
    genomes = itertools.islice(iterate_genomes(np.random.default_rng(0), optimizer), count)
    outputs = timing.run_round(runner, (Trial(genome, STEP_COUNT) for genome in genomes))
    for indices in np.array_split(np.arange(1, count + 1), ROW_COUNT):
        start_time, gigabytes, mapping_counts = time.perf_counter(), [], []
        for output in itertools.islice(outputs, len(indices)):
            if output.error:
                raise RuntimeError(f"A trial failed: {output.error}.")
            gigabytes.append(process.memory_info().rss / 1e9)
            mapping_counts.append(Path("/proc/self/maps").read_bytes().count(b"\n"))
        yield [
            f"{indices[0]:,} to {indices[-1]:,}",
            f"{min(gigabytes):.2f} to {max(gigabytes):.2f}",
            f"{min(mapping_counts):,} to {max(mapping_counts):,}",
            f"{(time.perf_counter() - start_time) / len(indices):.2f}",
        ]


def main() -> None:
    header = ["Architectures", "RSS, GB", "Memory mappings", "Seconds each"]
    print(format_table(header, []), flush=True)
    with tempfile.TemporaryDirectory() as cache_directory:
        timing.configure_cold_cache(cache_directory)
        for row in measure_rows(COUNT.value, OPTIMIZER.value):
            print(format_table(header, [row]).splitlines()[-1], flush=True)


if __name__ == "__main__":
    binary.run(main)
