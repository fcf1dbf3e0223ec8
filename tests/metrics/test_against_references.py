import numpy as np
import pytest
from scipy import ndimage
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from medsearch_jax import metrics

for_each_seed = pytest.mark.parametrize("seed", range(5))


def make_scores(seed, n=300):
    rng = np.random.default_rng(seed)
    truth = rng.random(n) < 0.3
    return truth, (1 / (1 + np.exp(1 - truth - rng.normal(size=n)))).round(1 + seed)


@for_each_seed
def test_auc_and_curves(seed):
    truth, scores = make_scores(seed)
    assert metrics.auc(truth, scores) == pytest.approx(reference.roc_auc_score(truth, scores))
    false, true, thresholds = reference.roc_curve(truth, scores, drop_intermediate=False)
    np.testing.assert_allclose(metrics.compute_roc_curve(truth, scores), [thresholds, false, true])
    observed, predicted = calibration_curve(truth, scores, n_bins=10, strategy="uniform")
    np.testing.assert_allclose(metrics.compute_calibration_curve(truth, scores)[:2], [predicted, observed])


@for_each_seed
def test_weighted_auc(seed):
    truth, scores = make_scores(seed)
    weights = np.random.default_rng(seed).poisson(1, (3, len(truth)))
    expected = [reference.roc_auc_score(truth, scores, sample_weight=row) for row in weights]
    np.testing.assert_allclose(metrics.compute_weighted_auc(truth, scores, weights), expected)


@pytest.mark.parametrize(("center", "scale"), [(0, 0.3), (0, 8), (-12, 1), (9, 1)])
def test_histograms_give_the_auc_even_of_saturated_probabilities(center, scale):
    rng = np.random.default_rng(0)
    truth = rng.random(5000) < 0.1
    scores = (1 / (1 + np.exp(-center - scale * (truth + rng.normal(size=5000))))).astype(np.float32)
    scores[:2] = 0, 1
    counts = np.stack(
        [
            metrics.compute_logit_histogram(truth[:999], scores[:999]),
            metrics.compute_logit_histogram(truth[999:], scores[999:]),
        ]
    )
    expected = reference.roc_auc_score(truth, scores, sample_weight=np.repeat([3, 1], [999, 4001]))
    assert metrics.make_histogram_auc_fn(counts)(np.array([3, 1])) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("truth", [[], [True, True], [False, False]])
def test_one_sided_truth_has_no_auc(truth):
    truth = np.array(truth, bool)
    scores = np.linspace(0, 1, len(truth))
    assert metrics.auc(truth, scores) is None
    assert metrics.compute_roc_curve(truth, scores) is None
    assert np.isnan(metrics.make_histogram_auc_fn(metrics.compute_logit_histogram(truth, scores)[None])(np.ones(1)))


@for_each_seed
def test_rates(seed):
    truth, predicted = np.random.default_rng(seed).integers(20, size=(2, 2000), dtype=np.uint8)
    matrix = metrics.compute_confusion_matrix(truth, predicted, 20)
    np.testing.assert_array_equal(matrix, reference.confusion_matrix(truth, predicted))
    actual = metrics.compute_rates(metrics.count_outcomes(matrix))
    for name, score in {"dice": "f1", "iou": "jaccard", "precision": "precision", "recall": "recall"}.items():
        np.testing.assert_allclose(actual[name], getattr(reference, f"{score}_score")(truth, predicted, average=None))
    assert actual["specificity"][3] == pytest.approx(reference.recall_score(truth != 3, predicted != 3))
    assert actual["accuracy"][3] == pytest.approx(reference.accuracy_score(truth == 3, predicted == 3))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([0, 0, 0, 9], [np.nan] * 4), ([0, 2, 0, 7], [0, 0, 0, np.nan]), ([0, 0, 2, 7], [0, 0, 0, 0])],
    ids=["both empty", "only predicted", "only true"],
)
def test_empty_masks(counts, expected):
    actual = metrics.compute_rates(np.array(counts))
    np.testing.assert_array_equal([actual[name] for name in ("dice", "iou", "precision", "recall")], expected)


def collect_surface(mask, slice_indices=None):
    surfaces = metrics.SurfaceCollector(is_complete_volume=mask.ndim == 3)
    for slice_index, plane in enumerate(mask.reshape(-1, *mask.shape[-2:])):
        if slice_indices is None or slice_index in slice_indices:
            surfaces.add_slice(plane, slice_index)
    return surfaces


@for_each_seed
@pytest.mark.parametrize("shape", [(31, 24), (7, 16, 19)])
def test_surface_metrics_equal_those_from_distance_transforms(seed, shape):
    noise = np.random.default_rng(seed).normal(size=(2, *shape))
    masks = [np.digitize(ndimage.gaussian_filter(field, 1.5), [-0.03, 0.03]).astype(np.uint8) for field in noise]
    spacing = (2.5, 0.7, 1.1)
    for index in (1, 2):
        edges = [(mask == index) & ~ndimage.binary_erosion(mask == index) for mask in masks]
        distances = [ndimage.distance_transform_edt(~edge, spacing[-len(shape) :]) for edge in edges]
        directed = distances[0][edges[1]], distances[1][edges[0]]
        hd95, pooled = max(np.percentile(values, 95) for values in directed), np.concatenate(directed)
        expected = np.mean(pooled <= 1.5), hd95, pooled.mean()
        first, second = (collect_surface(mask).get_points(index) for mask in masks)
        assert metrics.compute_surface_metrics(first, second, spacing, 1.5) == pytest.approx(expected)


def test_omitted_slices_count_as_outside():
    complete = np.ones((9, 5, 5), np.uint8)
    with_gap = complete.copy()
    with_gap[4] = 0
    np.testing.assert_array_equal(
        collect_surface(complete, set(range(9)) - {4}).get_points(1), collect_surface(with_gap).get_points(1)
    )


def test_end_faces_of_a_partial_volume_are_not_surface():
    surfaces = metrics.SurfaceCollector(is_complete_volume=False)
    for slice_index in (0, 1, 5):
        surfaces.add_slice(np.ones((5, 5), np.uint8), slice_index)
    assert len(surfaces.get_points(1)) == 3 * 16


def test_an_empty_mask_has_no_distance():
    empty, full = (collect_surface(np.full((4, 4), value, np.uint8)).get_points(1) for value in (0, 1))
    actual = [
        metrics.compute_surface_metrics(*pair, (1, 1, 1), 1) for pair in ((empty, empty), (empty, full), (full, full))
    ]
    np.testing.assert_array_equal(actual, [[np.nan] * 3, [0, np.nan, np.nan], [1, 0, 0]])


@for_each_seed
@pytest.mark.parametrize("shape", [(1, 31, 24), (7, 16, 19)])
def test_component_counts_equal_those_from_labeling_the_whole_volume(seed, shape):
    mask, other_mask = np.random.default_rng(seed).choice(4, (2, *shape), p=[0.5, 0.3, 0, 0.2]).astype(np.uint8)
    counter, expected = metrics.ComponentCounter(), [[0, 0]]
    for slice_index, masks in enumerate(zip(mask, other_mask, strict=True)):
        counter.add_slice(*masks, slice_index)
    for class_index in range(1, 5):
        labels, count = ndimage.label(mask == class_index)
        matched_count = len(set(labels[other_mask == class_index]) - {0})
        expected.append([matched_count, count - matched_count])
    assert counter.count_components(5).tolist() == expected


@for_each_seed
def test_average_precision(seed):
    truth, scores = make_scores(seed)
    weights = np.random.default_rng(seed).poisson(1, (3, len(truth)))
    expected = [reference.average_precision_score(truth, scores, sample_weight=row) for row in weights]
    np.testing.assert_allclose(metrics.compute_average_precision(truth, scores, weights), expected)


def test_calibration_error_weights_bins_by_size():
    truth, probabilities = np.array([True, False, False, False, True]), np.array([0.15] * 4 + [0.95])
    assert metrics.compute_calibration_error(truth, probabilities) == pytest.approx(0.8 * 0.1 + 0.2 * 0.05)


def test_macro_precision_and_recall_average_the_same_classes():
    truth, predicted = [0] * 4 + [1] * 7, [0, 2, 3, 1] + [1] * 7
    matrix = metrics.compute_confusion_matrix(np.array(truth), np.array(predicted), 4)
    averages = metrics.compute_macro_averages(metrics.count_outcomes(matrix))
    assert (averages["precision"], averages["recall"]) == pytest.approx(((1 + 0.875) / 2, (0.25 + 1) / 2))
