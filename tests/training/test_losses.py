import jax
import numpy as np
import pytest

from medsearch_jax.genome import Task
from medsearch_jax.training.losses import compute_loss

compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss, argnums=2), static_argnums=(0, 1))


@pytest.mark.parametrize(
    ("task", "probabilities"), [(Task(False, 3), [0.7, 0.25, 0.05]), (Task(False, 3, True), [0.1, 0.5, 0.9])]
)
def test_a_weighted_loss_is_minimal_at_the_true_probabilities(task, probabilities):
    p = np.array([probabilities])
    logits = np.log(p / (1 - p) if task.sigmoid else p)
    _, gradient = compute_loss_and_gradient(task, "mixed", logits, p, np.array([3.0, 1.0, 0.5]))
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


def test_unknown_labels_have_no_gradient():
    arguments = (np.zeros((1, 3)), np.array([[-1.0, 0, 1]]), np.ones(3))
    _, gradient = compute_loss_and_gradient(Task(False, 3, True), "mixed", *arguments)
    np.testing.assert_allclose(gradient, [[0, 0.5 / 3, -0.5 / 3]], atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_segmentation_losses_follow_their_formulas_on_the_annotated_pixels(class_count):
    task, rng = Task(True, class_count), np.random.default_rng(0)
    logits = rng.normal(size=(2, 5, 4, task.outputs))
    one_hot, is_annotated = np.eye(class_count)[rng.integers(class_count, size=(2, 5, 4))], rng.random((2, 5, 4)) < 0.7
    targets = np.where(is_annotated[..., None], one_hot[..., -task.outputs :], -1e9)
    p, truth = np.asarray(task.probabilities(logits))[is_annotated], one_hot[is_annotated]
    dice = 1 - ((2 * (p * truth).sum(0) + 1) / ((p + truth).sum(0) + 1))[1:].mean()
    cross_entropy = -(truth * np.log(p)).sum() / is_annotated.size
    for name, expected in {"dice": dice, "cross_entropy": cross_entropy, "mixed": dice + cross_entropy}.items():
        loss, gradient = compute_loss_and_gradient(task, name, logits, targets, np.ones(task.outputs))
        assert loss == pytest.approx(expected, rel=1e-5)
        assert not np.asarray(gradient)[~is_annotated].any()
