"""Removes the least important channels."""

from collections.abc import Mapping

import jax
import numpy as np

from medsearch_jax.genome import Genome
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.channels import layout
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.moments import compensate_bias, estimate_moments
from medsearch_jax.morphisms.protocol import GenomeWithVariables


def can_prune_channels(genome: Genome, widths: Mapping[str, int]) -> bool:
    """Returns whether `genome` stays valid with each channel group in `widths` reduced to its width."""
    channels = layout(genome)
    removed_ids = np.concatenate([channels.groups[name][width:] for name, width in widths.items()])
    return channels.can_resize(channels.remove_channels(removed_ids))


def prune_channels(
    key: jax.Array, genome: Genome, variables: Variables, widths: Mapping[str, int]
) -> GenomeWithVariables:
    """Reduces channel groups to their most important channels.

    A channel's importance is the fraction of its consumers' variance that it supplies. The mean of a removed
    channel moves into the consumers' biases, or the batch norms after them.

    Args:
      key: the PRNG key.
      genome: the parent's genome.
      variables: the parent's weights.
      widths: by group name, the number of channels to keep.

    Returns:
      The child's genome and variables.
    """
    channels, draft = layout(genome), Draft(key, genome, variables)
    moments, responses = estimate_moments(genome, draft)
    consumers = [(node, node.inputs[0], responses[node.name]) for node in genome.nodes if node.name in responses]
    importance = np.zeros(len(channels.fixed))
    for _, source, response in consumers:
        variance, gain = moments[source].variance, response.variance_gain
        np.add.at(importance, channels.ids[source], variance * (gain @ (1 / (variance @ gain + 1e-12))) / gain.shape[1])
    is_removed = np.zeros(len(importance), bool)
    for name, width in widths.items():
        group = channels.groups[name]
        is_removed[group[np.argsort(-importance[group], kind="stable")[width:]]] = True
    for node, source, response in consumers:
        removed = is_removed[channels.ids[source]]
        if removed.any() and node.name in channels.producers:
            compensate_bias(genome, draft, node, moments[source].mean[removed] @ response.mean_gain[removed])
    channels.resize(draft, channels.remove_channels(np.flatnonzero(is_removed)))
    return draft.finish()
