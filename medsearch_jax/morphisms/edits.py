"""Chains of morphisms: planned on a genome alone, and replayed later on its weights."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables, make_variable_template
from medsearch_jax.morphisms.protocol import GenomeWithVariables, Morphism, Site

MAX_REJECTIONS = 30  # Consecutive rejected edits after which `draw_edits` stops.


@dataclasses.dataclass(frozen=True)
class Edit:
    """One reproducible application of an operator: its site, and the seed of its PRNG key."""

    operator: Morphism
    site: Site
    seed: int

    def __str__(self) -> str:
        parts = self.site if isinstance(self.site, tuple) else (self.site,)
        return f"{self.operator.name}({', '.join(map(str, parts))})"


def apply_edits(genome: Genome, variables: Variables, edits: Iterable[Edit]) -> GenomeWithVariables:
    """Applies `edits` in order to a genome and its variables, and returns the resulting genome and variables.

    Raises:
      UserError: if an edit's site is not among its operator's sites.
    """
    for edit in edits:
        sites = edit.operator.sites(genome)
        if edit.site not in sites:
            choices = ", ".join(map(str, sites)) or "none"
            raise UserError(f"{edit} does not apply to this genome. The sites of {edit.operator.name} are: {choices}.")
        genome, variables = _apply_edit(edit, genome, variables)
    return genome, variables


def draw_edits(
    rng: np.random.Generator,
    genome: Genome,
    operators: Iterable[Morphism],
    count: int,
    accept: Callable[[Genome], bool] = lambda _: True,
) -> tuple[tuple[Edit, ...], Genome]:
    """Samples a chain of edits, each on the result of the previous one.

    The operator is uniform among those with sites, and the site is uniform among that operator's.

    Args:
      rng: the source of randomness.
      genome: the first parent.
      operators: the operators to sample from.
      count: the maximum number of edits. The chain is shorter after `MAX_REJECTIONS` consecutive rejections.
      accept: whether a child genome is acceptable. A rejected edit is not sampled again.

    Returns:
      The edits, possibly none, and the final genome.

    >>> from medsearch_jax.morphisms import PAPER_OPERATORS
    >>> from medsearch_jax.networks import named_genome
    >>> seed = named_genome("seed_small")
    >>> edits, child = draw_edits(np.random.default_rng(0), seed, PAPER_OPERATORS, 5)
    >>> len(edits), apply_edits(seed, make_variable_template(seed), edits)[0] == child
    (5, True)
    """
    operators = tuple(operators)
    edits: list[Edit] = []
    while len(edits) < count and (sampled := _sample_edit(rng, genome, operators, accept)):
        edit, genome = sampled
        edits.append(edit)
    return tuple(edits), genome


def _sample_edit(
    rng: np.random.Generator, genome: Genome, operators: Sequence[Morphism], accept: Callable[[Genome], bool]
) -> tuple[Edit, Genome] | None:
    remaining_indices, template, rejection_count = list(range(len(operators))), make_variable_template(genome), 0
    untried_sites: dict[int, list[Site]] = {}
    while remaining_indices and rejection_count < MAX_REJECTIONS:
        index = remaining_indices[rng.integers(len(remaining_indices))]
        if index not in untried_sites:
            untried_sites[index] = list(operators[index].sites(genome))
        sites = untried_sites[index]
        if not sites:
            remaining_indices.remove(index)
            continue
        edit = Edit(operators[index], sites.pop(rng.integers(len(sites))), int(rng.integers(2**31)))
        child, _ = _apply_edit(edit, genome, template)
        if accept(child):
            return edit, child
        rejection_count += 1
    return None


def _apply_edit(edit: Edit, genome: Genome, variables: Variables) -> GenomeWithVariables:
    return edit.operator.apply(jax.random.key(edit.seed), genome, variables, edit.site)
