"""Traces channels through a genome, by `Op.channel_map` and `Weight.axes`.

Every channel that a node produces gets an id, and channels that are summed share one. A change of width
rewrites the producers' arrays of ids, and propagates them through the graph.
"""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from medsearch_jax.genome import Conv, FeatureSpec, Genome, Node, Op, Weight
from medsearch_jax.morphisms.draft import Draft

ChannelIds = Mapping[str, np.ndarray]  # By node or group name, an integer array with one id per channel.

# The widths that morphisms choose from: 2, 4, 6, 8, 12, 16, 24, ...
LADDER = (2, *(base << shift for shift in range(20) for base in (4, 6)))


@dataclasses.dataclass(frozen=True, eq=False)
class ChannelGraph:
    """The channels of a genome.

    Attributes:
      genome: the genome.
      ids: for each node, the id of each output channel.
      producers: the nodes that produce their own channels.
      fixed: by id, whether the channel is tied to the image, the logits or a grouped convolution, and so must stay.
      groups: the ids of the other channels, grouped by the nodes that produce them. A group is resized as a
        whole, and is named after its narrowest producer.
    """

    genome: Genome
    ids: ChannelIds
    producers: tuple[str, ...]
    fixed: np.ndarray
    groups: ChannelIds

    def insert_channels(self, after: int, count: int) -> ChannelIds:
        """Returns the affected producers' ids, with `count` new channels after each occurrence of the id `after`."""
        new_ids = len(self.fixed) + np.arange(count)
        occurrences = {name: np.flatnonzero(self.ids[name] == after) for name in self.producers}
        return {
            name: np.insert(self.ids[name], np.repeat(indices + 1, count), np.tile(new_ids, len(indices)))
            for name, indices in occurrences.items()
            if len(indices)
        }

    def remove_channels(self, removed_ids: np.ndarray) -> ChannelIds:
        """Returns the affected producers' ids, without `removed_ids`."""
        keep = np.ones(len(self.fixed), bool)
        keep[removed_ids] = False
        return {name: self.ids[name][keep[self.ids[name]]] for name in self.producers if not keep[self.ids[name]].all()}

    def can_resize(self, producer_ids: ChannelIds) -> bool:
        """Returns whether every node accepts the new `producer_ids`, and every sum still adds matching channels."""
        try:
            ids, _, ties_hold = self._propagate(producer_ids)
        except ValueError:
            return False
        grows = any(len(new_ids) > len(self.ids[name]) for name, new_ids in producer_ids.items())
        displaces_channels = grows and any(
            np.count_nonzero(new_ids < len(self.fixed)) < len(self.ids[name]) for name, new_ids in ids.items()
        )
        return ties_hold and not displaces_channels and self.genome.nodes[-1].name not in ids

    def resize(self, draft: Draft, producer_ids: ChannelIds) -> None:
        """Applies `producer_ids` to `draft`, and slices or extends every array that indexes those channels.

        A new channel has random incoming weights and zero outgoing weights, which preserves the function.
        """
        ids, specs, _ = self._propagate(producer_ids)
        old_indices = {name: _find_old_indices(self.ids[name], new_ids) for name, new_ids in ids.items()}
        for node in self.genome.nodes:
            if node.name not in ids and ids.keys().isdisjoint(node.inputs):
                continue
            op, old_arrays = _resize_op(node, producer_ids), draft.weights[node.name]
            indices_by_axis = {"o": old_indices.get(node.name), "i": old_indices.get(node.inputs[0])}
            arrays = {
                name: _gather_channels(old_arrays[name], weight, indices_by_axis, draft.rng)
                for name, weight in op.weights([specs[source] for source in node.inputs]).items()
            }
            draft.change(node.name, op, **arrays)

    def _propagate(self, producer_ids: ChannelIds) -> tuple[ChannelIds, Mapping[str, FeatureSpec], bool]:
        """Returns the ids of the nodes that change, every node's new spec, and whether every tie still holds."""
        ids, specs, ties_hold = dict(producer_ids), dict(self.genome.specs), True
        for node in self.genome.nodes:
            if node.name not in ids and ids.keys().isdisjoint(node.inputs):
                continue
            specs[node.name] = _resize_op(node, producer_ids).spec([specs[name] for name in node.inputs])
            maps = node.op.channel_map([ids.get(name, self.ids[name]) for name in node.inputs])
            if len(maps):
                ids[node.name] = maps[0]
                ties_hold = ties_hold and all(np.array_equal(maps[0], other) for other in maps[1:])
        return ids, specs, ties_hold


@functools.lru_cache(maxsize=64)
def layout(genome: Genome) -> ChannelGraph:
    """Traces the channels of `genome`, and returns their graph.

    >>> from medsearch_jax.networks import named_genome
    >>> {name: len(ids) for name, ids in layout(named_genome("seed_small")).groups.items()}
    {'conv1': 16, 'conv2': 32, 'conv3': 64, 'conv4': 128}
    """
    ids: dict[str, np.ndarray] = {}
    producers, ties, id_count = [], [], 0
    for node in genome.nodes:
        maps = node.op.channel_map([ids[name] for name in node.inputs])
        if not len(maps):
            maps = [id_count + np.arange(genome.specs[node.name].channels)]
            producers.append(node.name)
            id_count += len(maps[0])
        ids[node.name] = maps[0]
        ties += [(maps[0], other) for other in maps[1:]]
    representatives = _merge_tied_ids(id_count, ties)
    ids = {name: representatives[node_ids] for name, node_ids in ids.items()}
    fixed = np.zeros(id_count, bool)
    for name in _list_fixed_width_nodes(genome):
        fixed[ids[name]] = True
    groups = _group_by_producers({name: ids[name] for name in producers}, fixed)
    return ChannelGraph(genome, ids, tuple(producers), fixed, groups)


def _list_fixed_width_nodes(genome: Genome) -> list[str]:
    names = [genome.nodes[0].name, genome.nodes[-1].name]
    for node in genome.nodes:
        if isinstance(node.op, Conv) and node.op.groups > 1:  # A resize would move channels between its groups.
            names += [node.name, *node.inputs]
    return names


def _merge_tied_ids(id_count: int, ties: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Returns, for each id, the lowest id that it is tied to."""
    lowest = np.arange(id_count)
    while any((lowest[left] != lowest[right]).any() for left, right in ties):
        for left, right in ties:
            np.minimum.at(lowest, left, lowest[right])
            np.minimum.at(lowest, right, lowest[left])
    return lowest


def _group_by_producers(producer_ids: ChannelIds, fixed: np.ndarray) -> ChannelIds:
    producers_by_id: dict[int, list[str]] = {}
    for name, ids in producer_ids.items():
        for channel_id in ids[~fixed[ids]].tolist():
            producers_by_id.setdefault(channel_id, []).append(name)
    ids_by_producers: dict[tuple[str, ...], list[int]] = {}
    for channel_id, names in producers_by_id.items():
        ids_by_producers.setdefault(tuple(names), []).append(channel_id)
    groups: dict[str, np.ndarray] = {}
    for producers, group_ids in ids_by_producers.items():
        name = min(producers, key=lambda name: len(producer_ids[name]))
        groups[f"{name}:{len(groups)}" if name in groups else name] = np.array(group_ids)
    return groups


def _resize_op(node: Node, producer_ids: ChannelIds) -> Op:
    return node.op.resized(len(producer_ids[node.name])) if node.name in producer_ids else node.op


def _find_old_indices(old_ids: np.ndarray, new_ids: np.ndarray) -> np.ndarray:
    """Returns each new channel's index in `old_ids`, or -1. A repeated id is matched in order."""
    indices: dict[int, list[int]] = {}
    for index, channel_id in reversed(list(enumerate(old_ids.tolist()))):
        indices.setdefault(channel_id, []).append(index)
    return np.array([indices[channel_id].pop() if indices.get(channel_id) else -1 for channel_id in new_ids.tolist()])


def _gather_channels(
    array: np.ndarray, weight: Weight, indices_by_axis: Mapping[str, np.ndarray | None], rng: np.random.Generator
) -> np.ndarray:
    for label in "oi":  # In this order, so that the weights between two new channels are zero.
        indices = indices_by_axis[label]
        for axis, axis_label in enumerate(weight.axes):
            if axis_label == label and indices is not None:
                array = np.take(np.asarray(array), indices, axis)
                new = (slice(None),) * axis + (indices < 0,)
                array[new] = dataclasses.replace(weight, shape=array[new].shape).sample(rng) if label == "o" else 0
    return array
