"""Times every morphism, at each of its sites, on networks of about a million parameters.

OPENBLAS_NUM_THREADS=1 python experiments/benchmarks/morphism_time.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from absl import app, flags

from medsearch_jax.genome import Genome
from medsearch_jax.model import init_variables
from medsearch_jax.morphisms import OPERATORS, Edit, Rescale, apply_edits
from medsearch_jax.morphisms.channels import layout
from medsearch_jax.networks import compact, ga_unet

REPEATS = flags.DEFINE_integer("repeats", 3, "Timings at each site, of which the minimum is reported.", lower_bound=1)


def build_networks() -> dict[str, Genome]:
    """Returns a U-Net with concatenations and large kernels, one with sums, and a classifier."""
    genes = ga_unet.PUBLISHED["ga_unet_dsb"]._replace(blocks=7, filters=10, kernel=7)
    return {
        "ga_unet": ga_unet.ga_unet(genes, 1, 1),
        "compact_unet": compact.compact_unet(compact.Design(2, (32, 64, 128, 192)), 1, 1),
        "compact_classifier": compact.compact_classifier(compact.Design(2, (32, 64, 128, 224)), 1, 1),
    }


def measure_milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the CPU time of one call, with the channel graph cache cleared."""
    layout.cache_clear()
    start_time = time.process_time()
    function(*arguments)
    return 1000 * (time.process_time() - start_time)


def main(_: list[str]) -> None:
    """Prints the median and the slowest site of each operator. A time includes listing the sites."""
    key = jax.random.key(0)
    init_variables(key, compact.compact_classifier(compact.Design(1, (2,)), 1, 1))  # Starts JAX.
    for name, genome in build_networks().items():
        first_call_ms = measure_milliseconds(init_variables, key, genome)
        print(f"{name}: {genome.params:,} parameters; init_variables, first call: {first_call_ms:.1f} ms")
        variables = init_variables(key, genome)
        for operator in (*OPERATORS.values(), Rescale(0.5)):
            edits = [Edit(operator, site, seed) for seed, site in enumerate(operator.sites(genome))]
            times = [
                min(measure_milliseconds(apply_edits, genome, variables, [edit]) for _ in range(REPEATS.value))
                for edit in edits
            ]
            if times:
                print(f"  {operator.name:14} median {statistics.median(times):5.1f} ms, slowest {max(times):5.1f} ms")


if __name__ == "__main__":
    app.run(main)
