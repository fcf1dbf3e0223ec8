"""What a worker receives for a trial, and what it returns. Both can be pickled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from medsearch_jax.evaluation.validation import Score
from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.search.protocol import Trial

GenomeWithVariables = tuple[Genome, Variables]


class TrialInput(NamedTuple):
    """A trial with the key and the weights that it reads.

    Attributes:
      id: its index in the run.
      trial: what the strategy requested.
      key_data: `jax.random.key_data` of the key for its initial weights, batches and dropout.
      parent: the network that it inherits from, or None for random weights.
      teacher: the network that it distills.
      ensemble_members: the networks to join with the parent.
    """

    id: int
    trial: Trial
    key_data: Any
    parent: GenomeWithVariables | None = None
    teacher: GenomeWithVariables | None = None
    ensemble_members: tuple[GenomeWithVariables, ...] = ()


class TrialOutput(NamedTuple):
    """A trial's weights and scores, or why it has none.

    Attributes:
      variables: the trained weights, on the host.
      score: on the validation split.
      start_score: the score before training, if a morphism made the network.
      curve: the `step`, mean `loss` and optional `score` at the end of each segment.
      steps: the steps taken.
      train_seconds: the time of those steps, divided among a population's members.
      error: why it failed, or None.
    """

    variables: Variables | None = None
    score: Score | None = None
    start_score: float | None = None
    curve: Sequence[dict[str, Any]] = ()
    steps: int = 0
    train_seconds: float = 0.0
    error: str | None = None
