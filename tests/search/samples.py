"""Drives a strategy with synthetic scores, so that nothing trains."""

import jax
import numpy as np

from medsearch_jax.genome import Task
from medsearch_jax.search import ComputeBudget, Result, SearchContext
from medsearch_jax.settings import Settings

SEGMENTATION, CLASSIFICATION = Task(True), Task(False, 3)


def make_context(task=SEGMENTATION, shape=(128, 128), thickness=10.0, options=None, **settings):
    return SearchContext(task, 1, shape, 200, thickness, Settings(**settings), strategy_options=options)


def make_result(index, trial, score, noise=0.0):
    spread = np.random.default_rng(index).normal(size=50)
    return Result(index, trial, score, tuple(score + noise * (spread - spread.mean())))


def score_by_size(trial):
    return trial.genome.params / (trial.genome.params + 1e4)


def drive_strategy(strategy, rounds, score=score_by_size, work=None, seed=0):
    """The results of each round, and the last state. A score of None is a failure."""
    key, history, count = jax.random.key(seed), [], 0
    state = strategy.init(key)
    for index in range(rounds):
        retained_ids = set(strategy.needs(state))
        trials, state = strategy.ask(jax.random.fold_in(key, index), state, ComputeBudget(work, 2.0, work, count))
        if not trials:
            break
        assert all(trial.parent in retained_ids for trial in trials if trial.inherit)
        history.append(
            [
                Result(i, trial, error="failed") if score(trial) is None else make_result(i, trial, score(trial))
                for i, trial in enumerate(trials, count)
            ]
        )
        state, count = strategy.tell(state, history[-1]), count + len(trials)
    return history, state
