import numpy as np
import pytest

from medsearch_jax.networks.compact import Design, compact_classifier
from medsearch_jax.search import Result, Trial, choice, time_budget
from tests.search.samples import make_result


def make_point(trial_id, width, score, stage="search", noise=0.0, fold=None):
    trial = Trial(compact_classifier(Design(1, (width,)), 1, 1), 1, stage=stage, fold=fold)
    return make_result(trial_id, trial, score, noise)


@pytest.mark.parametrize(("score", "noise", "expected"), [(0.8999, 0.001, 1), (0.89, 0.001, 0), (0.9, 0.5, 0)])
def test_the_smaller_model_wins_only_a_tie_that_the_data_can_show(score, noise, expected):
    assert (
        choice.select_best([make_point(0, 8, 0.9, "final", noise), make_point(1, 4, score, "front", noise)]).id
        == expected
    )


def test_an_extension_replaces_the_earlier_model_unless_it_is_worse():
    for score, expected in ((0.899, 1), (0.85, 0)):
        assert (
            choice.select_best([make_point(0, 8, 0.9, "final", 0.05), make_point(1, 8, score, "final", 0.05)]).id
            == expected
        )


def test_a_short_trial_displaces_the_final_training_only_beyond_selection_bias():
    for score, expected in ((0.91, 1), (0.99, 0)):
        assert (
            choice.select_best([make_point(0, 8, score, noise=0.05), make_point(1, 8, 0.9, "final", 0.05)]).id
            == expected
        )


def test_failures_and_folds_never_win():
    failed = Result(1, make_point(1, 2, 1.0, "final").trial, error="NaN")
    assert choice.select_best([make_point(0, 8, 0.1), failed, make_point(2, 8, 1.0, "fold", fold=0)]).id == 0
    assert choice.select_best([failed]) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_front_rises_with_size_and_holds_the_chosen_model(seed):
    rng = np.random.default_rng(seed)
    results = [
        make_point(i, int(rng.integers(2, 9)), rng.random(), "final" if i < 2 else "search", 3) for i in range(20)
    ]
    best = choice.select_best(results)
    front = choice.get_pareto_front_through(best, results)
    assert best in front
    assert (np.diff([[r.genome.params, r.score] for r in front], axis=0) > 0).all()


def test_a_point_that_wins_within_noise_removes_no_pruned_model_from_the_front():
    biased, final, pruned = make_point(0, 2, 0.91), make_point(1, 8, 0.9, "final"), make_point(2, 4, 0.89, "front")
    assert choice.get_pareto_front_through(final, [biased, final, pruned]) == [pruned, final]


@pytest.mark.parametrize("step_seconds", [0.002, 0.05, 1.5])
def test_a_timed_training_ends_on_time_though_the_machine_changes_speed(step_seconds):
    progress, elapsed, measured = 0.0, 0.0, None
    while progress < 1:
        steps, end = time_budget.plan_segment(progress, measured, 100 - elapsed, planned_steps=500)
        measured = step_seconds * (1 if elapsed < 40 else 1.6)
        assert end > progress
        progress, elapsed = end, elapsed + steps * measured
    assert elapsed == pytest.approx(100, abs=2)


def test_throughput_starts_at_the_measurement_and_counts_slowed_steps_as_overhead():
    measured = time_budget.Throughput(speed=40.0, overhead_seconds=3.0)
    assert measured.update([]) == measured
    records = [{"stage": "search", "work": 80, "busy_seconds": busy, "seconds": busy + 1} for busy in (2, 2, 2, 6)]
    assert measured.update(records) == pytest.approx((40, (3 + 1 + 1 + 1 + 5) / 5))
