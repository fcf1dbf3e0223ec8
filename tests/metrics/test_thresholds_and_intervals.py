import numpy as np
import pytest

from medsearch_jax import metrics


def choose_threshold(labels, scores, prevalence=0.123):
    return metrics.choose_thresholds(np.array(labels)[:, None], np.array(scores)[:, None], np.array([prevalence]))[0]


@pytest.mark.parametrize("seed", range(10))
def test_no_threshold_has_a_higher_j(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-1, 2, 150)
    scores = (rng.random(150) * 0.7 + 0.3 * (labels == 1)).round(2)

    def compute_youden_j(threshold):
        return (scores[labels == 1] >= threshold).mean() - (scores[labels == 0] >= threshold).mean()

    threshold = choose_threshold(labels, scores)
    assert compute_youden_j(threshold) == pytest.approx(max(map(compute_youden_j, scores)))
    labeled_scores = scores[labels >= 0]
    assert threshold == pytest.approx(
        (labeled_scores[labeled_scores < threshold].max() + labeled_scores[labeled_scores >= threshold].min()) / 2
    )


@pytest.mark.parametrize(("positives", "negatives", "expected"), [(9, 50, 0.123), (50, 9, 0.123), (10, 10, 0.5)])
def test_under_ten_examples_the_prevalence_is_the_threshold(positives, negatives, expected):
    labels = np.repeat([1, 0, -1], [positives, negatives, 20])
    assert choose_threshold(labels, np.where(labels == 0, 0.25, 0.75)) == expected


def test_scores_without_signal_fall_back_too():
    labels = np.repeat([0, 1], 10)
    assert choose_threshold(labels, np.full(20, 0.4)) == choose_threshold(labels, 1.0 - labels) == 0.123


def test_class_absent_from_training_is_not_always_predicted():
    assert choose_threshold([0] * 20, [0.01] * 20, prevalence=0) == 0.5


def test_adjacent_floats_are_separated():
    labels = np.repeat([0, 1], 10)
    scores = np.where(labels, np.nextafter(np.float32(0.5), np.float32(1)), np.float32(0.5))
    np.testing.assert_array_equal(scores >= choose_threshold(labels, scores), labels)


def test_the_interval_of_a_mean_matches_the_normal_approximation():
    values = np.random.default_rng(0).normal(size=400)
    actual = metrics.compute_bootstrap_intervals(lambda weights: {"mean": weights @ values / 400}, 400)["mean"]
    np.testing.assert_allclose(actual, values.mean() + np.array([-1.96, 1.96]) * values.std() / 20, atol=0.015)


def test_under_ten_groups_there_is_no_interval():
    assert metrics.compute_bootstrap_intervals(lambda weights: {"first": weights[:, 0]}, 9) is None


def test_undefined_resamples_are_omitted():
    def compute_ratio(weights):
        return {"x": metrics.safe_divide(weights[:, :2], weights[:, :2] * [1, 0])}

    np.testing.assert_array_equal(
        metrics.compute_bootstrap_intervals(compute_ratio, 10)["x"], [[1, 1], [np.nan, np.nan]]
    )
