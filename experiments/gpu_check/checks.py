"""The properties that only the real device can confirm."""

import sys
from collections.abc import Sequence

import jax
import numpy as np

from experiments.benchmarks import workloads
from medsearch_jax.genome import Builder, Conv, Genome, Recipe
from medsearch_jax.model import init_variables
from medsearch_jax.morphisms import OPERATORS, laws
from medsearch_jax.networks.compact import Design, compact_unet
from medsearch_jax.search import Trial
from medsearch_jax.search.trial_io import TrialInput, TrialOutput
from medsearch_jax.search.trial_runner import TrialRunner
from medsearch_jax.training import compilation
from medsearch_jax.training.trainer import ExecutionOptions, Member, Trainer

STEP_COUNT = 8
MEMBER_COUNT = 2
OVERSIZED_BATCH_BYTES = 2**38


def run_checks(side: int, operator_names: Sequence[str]) -> dict[str, bool]:
    """Returns whether each check passes, on images of `side` pixels."""
    runner = TrialRunner(workloads.make_discs(side), "smooth", ExecutionOptions(steps_per_dispatch=50))
    genome = compact_unet(Design(2, (4, 8)), 1, 1).with_recipe(parts=1)
    population = [genome.with_recipe(learning_rate=0.01 / (1 + index)) for index in range(MEMBER_COUNT)]
    for genomes in ([genome], population):
        runner.compile([Trial(each, STEP_COUNT) for each in genomes])
    return {
        "morphism invariants": _check_invariants(operator_names),
        "a member ends as it would alone": _check_population(runner, population),
        "a segment needs no transfer": _check_transfers(runner, genome),
        "training goes on after running out of memory": _check_memory_recovery(runner, genome, side),
        "bitwise reproducible after recompiling": _check_reproducibility(runner, genome),
    }


def _train(runner: TrialRunner, genomes: Sequence[Genome], first_id: int = 0) -> list[TrialOutput]:
    inputs = [
        TrialInput(trial_id, Trial(genome, STEP_COUNT), np.asarray(jax.random.key_data(jax.random.key(trial_id))))
        for trial_id, genome in enumerate(genomes, first_id)
    ]
    return runner.run(inputs)


def _check_invariants(operator_names: Sequence[str]) -> bool:
    try:
        for name in operator_names:
            laws.check_laws(OPERATORS[name], max_edits=1)
    except laws.BrokenLaw as error:
        print(error, file=sys.stderr)
        return False
    return True


def _check_population(runner: TrialRunner, population: Sequence[Genome]) -> bool:
    together = _train(runner, population)
    alone = [_train(runner, [genome], trial_id)[0] for trial_id, genome in enumerate(population)]
    losses = [[point["loss"] for output in outputs for point in output.curve] for outputs in (together, alone)]
    return bool(losses[0]) and np.allclose(losses[0], losses[1], rtol=0.01)


def _check_transfers(runner: TrialRunner, genome: Genome) -> bool:
    key = jax.random.key(0)
    trainer = Trainer([Member(genome, runner.loader, key)], runner.options)
    trainer.initialize([init_variables(key, genome)])
    trainer.begin_segment(50)
    with jax.transfer_guard("disallow_explicit"):
        return len(trainer.run_segment()) == 1


def _check_memory_recovery(runner: TrialRunner, genome: Genome, side: int) -> bool:
    build, batch_size = Builder(1), 256
    width = OVERSIZED_BATCH_BYTES // (4 * batch_size * side**2)
    build.add(Conv(1, kernel=1), build.unit(build.image, width, kernel=1))
    (output,) = _train(runner, [build.genome(Recipe(batch_size=batch_size))])
    return "out of memory" in str(output.error) and _train(runner, [genome])[0].error is None


def _check_reproducibility(runner: TrialRunner, genome: Genome) -> bool:
    (first,) = _train(runner, [genome])
    compilation.clear_executables()
    (second,) = _train(runner, [genome])
    return first.error is None and jax.tree.all(jax.tree.map(np.array_equal, first.variables, second.variables))
