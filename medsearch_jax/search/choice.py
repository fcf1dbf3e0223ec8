"""Model selection that allows for the validation set's sampling noise."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from medsearch_jax.search.protocol import Result

# In standard errors of the paired difference.
TIE_Z_SCORE = 0.5
SELECTION_BIAS_Z_SCORE = 2.0

NON_INFERIORITY_MARGIN = 0.0005  # The loss of score that a smaller model is worth.


def rank_results(results: Iterable[Result]) -> list[Result]:
    """The results that did not fail, best first; on equal scores, the smaller network first."""
    return sorted((r for r in results if r.error is None), key=lambda r: (-r.score, r.genome.params, r.id))


def rank_validation_results(results: Iterable[Result]) -> list[Result]:
    """The ranked results that were scored on the validation split, as folds are not."""
    return rank_results(result for result in results if result.trial.fold is None)


def beats(first: Result, second: Result, z_score: float = TIE_Z_SCORE) -> bool:
    """Whether `first` scores above `second` by more than `z_score` standard errors of their paired difference."""
    if first.error or second.error:
        return first.error is None
    return first.score - second.score > z_score * compute_standard_error(first, second)


def compute_standard_error(first: Result, second: Result) -> float:
    """The standard error of the difference of two scores, paired by validation image."""
    differences = np.subtract(first.per_image_scores, second.per_image_scores)
    return float(differences.std()) / math.sqrt(len(differences))


def select_best(results: Iterable[Result]) -> Result | None:
    """The run's output: the final training, or the smallest model derived from it that is shown to be non-inferior.

    Non-inferior means a loss under the margin with a standard error to spare, so a validation split too small to tell
    keeps the larger model. The best of many other trials is biased upwards, and must win by `SELECTION_BIAS_Z_SCORE`.
    Of several final trainings the latest counts, unless an earlier one beats it.
    """
    ranking = rank_validation_results(results)
    finals = [result for result in ranking if result.trial.stage == "final"]
    if not finals:
        return ranking[0] if ranking else None
    final = max((result for result in finals if not beats(finals[0], result)), key=lambda result: result.id)
    if beats(ranking[0], final, SELECTION_BIAS_Z_SCORE):
        return ranking[0]
    non_inferior = [
        result
        for result in ranking
        if result.trial.stage == "front"
        and final.score - result.score + compute_standard_error(final, result) <= NON_INFERIORITY_MARGIN
    ]
    return min([final, *non_inferior], key=lambda result: result.genome.params)


def get_pareto_front(results: Iterable[Result]) -> list[Result]:
    """The results that no other matches in both score and size, smallest first."""
    points: list[Result] = []
    for result in rank_validation_results(results):
        if not points or result.genome.params < points[-1].genome.params:
            points.append(result)
    return points[::-1]


def get_retained_results(results: Sequence[Result]) -> list[Result]:
    """The results whose weights the outputs can need: the Pareto front, and all that was trained after a search."""
    return get_pareto_front(results) + [result for result in results if result.trial.stage != "search"]


def get_pareto_front_through(best: Result, results: Sequence[Result]) -> list[Result]:
    """The Pareto front with the selected model on it, in place of points that dominate it only within the noise."""
    others = (r for r in get_retained_results(results) if r.score < best.score or r.genome.params > best.genome.params)
    return get_pareto_front([best, *others])
