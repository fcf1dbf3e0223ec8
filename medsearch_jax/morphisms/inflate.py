"""Turns a 2D network into a 3D one that computes the same function on each slice."""

import dataclasses

import numpy as np

from medsearch_jax.genome import Conv, Depthwise, Genome, GlobalPool, Input, Node, Op, Pool, UpConv, Upsample
from medsearch_jax.genome.op import PerAxis, Size, expand_axes
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.protocol import GenomeWithVariables

DEPTH_TAPS = 3


def inflate(genome: Genome, variables: Variables) -> GenomeWithVariables:
    """Adds a depth axis. Each kernel's new taps are zero, so they see neighboring slices only after training.

    A segmentation network gives each slice its 2D logits. A classifier pools its features over all slices.

    Args:
      genome: a 2D genome.
      variables: its weights.

    Returns:
      The genome of `inflate_genome`, and its variables.
    """
    child = inflate_genome(genome)
    return child, {
        collection: {
            node: {name: _add_depth_axis(array, child.weights[node][name].shape) for name, array in arrays.items()}
            for node, arrays in weights.items()
        }
        for collection, weights in variables.items()
    }


def inflate_genome(genome: Genome) -> Genome:
    """Returns a 2D genome in 3D: all but pointwise kernels get `DEPTH_TAPS`, and no layer resamples along depth."""
    if genome.spatial_rank != 2:
        raise ValueError(f"Only a 2D genome can be inflated, not a {genome.spatial_rank}D one.")
    return Genome(tuple(Node(node.name, _inflate_op(node.op), node.inputs) for node in genome.nodes), genome.recipe)


def _inflate_op(op: Op) -> Op:
    match op:
        case Input():
            return dataclasses.replace(op, spatial_rank=3)
        case Conv() | Depthwise():
            taps = DEPTH_TAPS if np.max(op.kernel) > 1 else 1
            return dataclasses.replace(
                op,
                kernel=_prepend(taps, op.kernel),
                stride=_prepend(1, op.stride),
                padding=None if op.padding is None else _prepend(taps // 2, op.padding),
                dilation=_prepend(1, op.dilation),
            )
        case Pool():
            padding = None if op.padding is None else _prepend(0, op.padding)
            return Pool(op.mode, _prepend(1, op.window), _prepend(1, op.get_window(2).strides), padding)
        case UpConv() | Upsample():
            return dataclasses.replace(op, factor=_prepend(1, op.factor))
        case GlobalPool():
            return GlobalPool(_prepend(1, op.grid))
    return op


def _prepend(depth_value: int, plane_values: PerAxis) -> Size:
    return depth_value, *expand_axes(plane_values, 2)


def _add_depth_axis(array: np.ndarray, shape: Size) -> np.ndarray:
    if array.shape == shape:
        return array
    inflated = np.zeros(shape, np.float32)
    inflated[shape[0] // 2] = array
    return inflated
