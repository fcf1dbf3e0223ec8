import dataclasses
import hashlib

import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.model import make_variable_template
from medsearch_jax.morphisms import apply_edits
from medsearch_jax.networks.ga_unet import PUBLISHED, RANGES, Genes
from medsearch_jax.search import ComputeBudget, choice
from medsearch_jax.search.initial_genomes import build_initial_genomes
from medsearch_jax.search.strategies import STRATEGIES
from medsearch_jax.search.strategies.genetic import Genetic, crossover
from medsearch_jax.search.strategies.hill_climb import HillClimb
from medsearch_jax.search.strategies.pareto import Pareto
from medsearch_jax.settings import GeneticOptions, HillClimbOptions
from tests.search.samples import CLASSIFICATION, SEGMENTATION, drive_strategy, make_context, score_by_size


def get_options(name):
    return HillClimbOptions(children=3) if name == "hill_climb" else None


def flatten(history):
    return [result for results in history for result in results]


@pytest.mark.parametrize("work", [None, 150.0])
@pytest.mark.parametrize("task", [SEGMENTATION, CLASSIFICATION])
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_satisfies_the_limits_and_skips_failures(name, task, work):
    context = make_context(task, max_params=9000, max_flops=4 * 10**8, flips="horizontal", options=get_options(name))
    strategy = STRATEGIES[name](context)
    history, state = drive_strategy(
        strategy, 4, lambda t: None if t.edits or "kernel=4" in t.note else score_by_size(t), work
    )
    results = flatten(history)
    finals = strategy.finish(state, choice.rank_results(results)[0], ComputeBudget(work, 2.0, work, len(results)))
    for trial in [result.trial for result in results] + list(finals):
        assert context.fits(trial.genome)
        assert trial.steps >= 1
        assert trial.genome.recipe.flips == "horizontal"
        assert trial.genome.output.channels == task.outputs
    assert len(history) == 4
    assert results[finals[0].parent].error is None


@pytest.mark.parametrize("name", STRATEGIES)
def test_an_impossible_limit_is_rejected_before_any_trial(name):
    with pytest.raises(UserError, match="max_params=10"):
        STRATEGIES[name](make_context(max_params=10))


@pytest.mark.parametrize(
    ("name", "pinned"),
    [
        ("genetic", "2d1b9df374b3"),
        ("random", "2e3550f44bec"),
        ("hill_climb", "5771c918c0dd"),
        ("pareto", "d324b0ff6d66"),
    ],
)
def test_a_key_fixes_the_sequence_of_genomes(name, pinned):
    def hash_sequence(seed):
        history, _ = drive_strategy(STRATEGIES[name](make_context(options=get_options(name))), 4, seed=seed)
        return hashlib.sha256(" ".join(r.genome.digest for r in flatten(history)).encode()).hexdigest()[:12]

    assert hash_sequence(0) == pinned != hash_sequence(1)


def test_crossover_swaps_at_the_middle_gene():
    a, b = PUBLISHED["ga_unet_lung"], PUBLISHED["ga_unet_liver"]
    assert crossover(a, b, 0.5) == (a[:5] + b[5:], b[:5] + a[5:])


def test_the_papers_generations_train_thirty_different_genomes_for_twenty_epochs():
    history, state = drive_strategy(Genetic(make_context(options=GeneticOptions(generations=5))), 9)
    assert [len(results) for results in history] == [10, 5, 5, 5, 5]
    assert len({result.genome.digest for result in flatten(history)}) == 30
    assert [member.result for member in state.survivors] == choice.rank_results(flatten(history))[:5]
    assert all(r.trial.steps == 20 * -(-200 // r.genome.recipe.batch_size) for r in flatten(history))


def test_without_mutation_children_are_crosses_of_neighbours_in_the_ranking():
    strategy = Genetic(make_context(options=GeneticOptions(mutation_rate=0.0)))
    _, state = drive_strategy(strategy, 1)
    genes = [member.genes for member in state.survivors]
    expected = [child for i in range(3) for child in crossover(genes[i], genes[i + 1], 0.5)][:5]
    assert [child for child, _ in strategy.propose(np.random.default_rng(0), state)] == expected


def test_samples_cover_every_range_and_mutation_resamples_a_tenth():
    options = GeneticOptions(min_learning_rate=1e-4, max_learning_rate=1e-3)
    strategy, rng = Genetic(make_context(options=options)), np.random.default_rng(0)
    samples = [strategy.sample(rng) for _ in range(600)]
    columns = dict(zip(Genes._fields, zip(*samples, strict=True), strict=True))
    assert all(set(columns[name]) == set(values) for name, values in RANGES.items())
    assert np.median(np.log10(columns["learning_rate"])) == pytest.approx(-3.5, abs=0.07)
    changed = [strategy.mutate(rng, genes, 0.1).learning_rate != genes.learning_rate for genes in samples]
    assert np.mean(changed) == pytest.approx(0.1, abs=0.04)


def test_a_tight_budget_takes_crops_before_steps():
    first = [drive_strategy(Genetic(make_context(shape=(256, 256))), 1, work=work)[0][0] for work in (1e6, 3e3, 200)]
    crops = [results[0].genome.recipe.crop for results in first]
    steps = [np.median([r.trial.steps for r in results]) for results in first]
    assert crops[0] is None
    assert crops[1] > crops[2]
    assert steps[0] * 0.8 <= steps[1]
    assert steps[2] < steps[1] / 1.5


def test_an_iteration_has_the_parent_and_ten_children_five_mutations_away_all_trained_equally():
    (initial,), first, second = drive_strategy(
        HillClimb(make_context(CLASSIFICATION, options=HillClimbOptions(climbs=2))), 9
    )[0]
    assert first[0].genome == initial.genome
    assert [len(result.trial.edits) for result in first] == [0] + [5] * 10
    assert {result.trial.steps for result in first} == {initial.trial.steps // 2}
    assert {result.trial.parent for result in second} == {choice.rank_results(first)[0].id}
    for result in first:
        assert (
            apply_edits(initial.genome, make_variable_template(initial.genome), result.trial.edits)[0] == result.genome
        )


def test_climbing_at_the_limit_goes_on_and_a_tie_keeps_the_smaller():
    history, _ = drive_strategy(
        HillClimb(make_context(CLASSIFICATION, max_params=400, options=HillClimbOptions(children=2))), 12
    )
    assert len(history) == 12
    history, state = drive_strategy(
        HillClimb(make_context(CLASSIFICATION, options=HillClimbOptions(children=2))), 3, lambda _: 0.5
    )
    assert state.parent.genome == history[0][0].genome


def test_pareto_inherits_after_the_first_round_and_prunes_its_winner():
    strategy = Pareto(make_context())
    history, state = drive_strategy(strategy, 5, work=300.0)
    assert len(history[0]) > len(history[1])
    assert all(result.trial.inherit for result in flatten(history[1:]))
    final, *smaller = strategy.finish(state, None, ComputeBudget(200.0, 2.0, 200.0, 40))
    assert final.genome.params > smaller[0].genome.params > smaller[1].genome.params
    assert [(trial.parent, trial.teacher) for trial in smaller] == [(40, 40), (41, 40)]


@pytest.mark.parametrize(("limit", "members"), [(None, 5), (50_000, 2), (15_000, 1)])
def test_pareto_builds_an_ensemble_where_the_limit_allows(limit, members):
    context = make_context(CLASSIFICATION, (28, 28), max_params=limit)
    _, state = drive_strategy(Pareto(context), 4, work=200.0)
    trials = Pareto(context).finish(state, None, ComputeBudget(200.0, 2.0, 200.0, 40))
    (final,) = (trial for trial in trials if trial.stage == "final")
    assert len(final.ensemble_member_ids) == members - 1
    assert context.fits(final.genome)


@pytest.mark.parametrize("few", [False, True])
def test_a_few_patients_get_strong_augmentation_and_keep_it(few):
    history, _ = drive_strategy(Pareto(dataclasses.replace(make_context(), has_few_patients=few)), 8, work=300.0)
    zooms = [result.genome.recipe.zoom for result in flatten(history)]
    assert (zooms[0] > 0.3, min(zooms) == zooms[0]) == (few, few)


@pytest.mark.parametrize(
    ("flags", "decay"),
    [({"optimizer": "adamw"}, 0.3), ({"optimizer": "sgd"}, 0), ({"optimizer": "sgd", "weight_decay": 1e-4}, 1e-4)],
)
def test_a_decoupled_decay_is_not_passed_to_another_kind_of_optimizer(flags, decay):
    assert build_initial_genomes(make_context(CLASSIFICATION, **flags), None)[0].recipe.weight_decay == decay


def test_only_many_labels_are_offered_milder_augmentation():
    for images, milder in ((200, False), (50_000, True)):
        history, _ = drive_strategy(
            Pareto(dataclasses.replace(make_context(CLASSIFICATION), train_image_count=images)), 8, work=300.0
        )
        zooms = [result.genome.recipe.zoom for result in flatten(history)]
        assert (min(zooms) < zooms[0]) == milder


def test_initial_genomes_follow_the_data_the_limit_and_the_time():
    def get_stride(genome):
        return genome.nodes[1].op.stride

    assert [
        get_stride(build_initial_genomes(make_context(shape=(256, 256), thickness=t), 200)[0]) for t in (2, 20)
    ] == [1, 4]
    assert 0.7 * 5000 < build_initial_genomes(make_context(max_params=5000), 200)[0].params <= 5000
    assert build_initial_genomes(make_context(), 60)[0].params < build_initial_genomes(make_context(), 6000)[0].params


@pytest.mark.parametrize("size", [(5, 7), (28, 28), (101, 77), (3000, 2000)])
@pytest.mark.parametrize("task", [SEGMENTATION, CLASSIFICATION])
def test_there_is_an_initial_genome_for_any_size_and_a_tiny_limit(task, size):
    assert all(genome.params <= 300 for genome in build_initial_genomes(make_context(task, size, max_params=300), None))
