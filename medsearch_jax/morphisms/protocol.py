"""The protocol of a morphism."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables

Site = Hashable
GenomeWithVariables = tuple[Genome, Variables]


class Morphism(Protocol):
    """An edit of a network whose child inherits the parent's weights."""

    @property
    def name(self) -> str:
        """The operator's name in logs."""

    @property
    def preserving(self) -> bool:
        """Whether the child computes the same logits as its parent."""

    def sites(self, genome: Genome) -> Sequence[Site]:
        """Returns where the operator applies, as short hashable values for logs. `apply` must succeed at each."""

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: Any) -> GenomeWithVariables:
        """Edits a network without modifying the arguments.

        Args:
          key: the PRNG key for new weights and node names.
          genome: the parent's genome.
          variables: the parent's weights. The child shares the arrays that the edit does not change.
          site: one of `sites(genome)`.

        Returns:
          The child's genome, which must not depend on `variables`, and its variables.
        """
