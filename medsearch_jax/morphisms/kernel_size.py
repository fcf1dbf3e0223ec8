"""Changes a convolution's kernel size while keeping its taps aligned with the same input pixels."""

import dataclasses
from typing import NamedTuple

from medsearch_jax.genome import Conv, Depthwise, Genome, Size
from medsearch_jax.morphisms.blocks import get_convolved_axes, units


class KernelChange(NamedTuple):
    """A convolution with another kernel size.

    Attributes:
      op: the new op.
      shape: its kernel size along each spatial axis.
      offsets: per axis, the index in the new kernel of the old kernel's first tap. Negative if that tap is removed.
    """

    op: Conv | Depthwise
    shape: Size
    offsets: Size


def list_kernel_changes(genome: Genome, size_change: int) -> dict[str, KernelChange]:
    """Plans a change of every spatial convolution's kernel size, along the axes that it convolves.

    The head, dense layers and the pointwise half of a separable convolution are excluded. So is a convolution
    whose new taps would fall between the old ones, which can happen with both a stride and a dilation.

    Args:
      genome: the genome.
      size_change: the even number of taps to add to each axis. Negative to remove taps.

    Returns:
      The possible changes, by node name, in topological order.
    """
    blocks, changes = units(genome), {}
    for node in genome.nodes:
        is_spatial = node.name in blocks and not blocks[node.name].separable and not genome.specs[node.name].is_global
        if isinstance(node.op, Depthwise) or (isinstance(node.op, Conv) and is_spatial):
            size_changes = [size_change * is_convolved for is_convolved in get_convolved_axes(genome, node.name)]
            if change := _change_kernel_size(node.op, size_changes):
                changes[node.name] = change
    return changes


def _change_kernel_size(op: Conv | Depthwise, size_changes: list[int]) -> KernelChange | None:
    window = op.get_window(len(size_changes))
    shape = tuple(size + change for size, change in zip(window.shape, size_changes, strict=True))
    if min(shape) < 1:
        return None
    symmetric_padding = tuple((size - 1) * step // 2 for size, step in zip(shape, window.dilation, strict=True))
    new_op = dataclasses.replace(op, kernel=shape, padding=None if op.padding is None else symmetric_padding)
    new_padding = new_op.get_window(len(shape)).padding
    shifts = [new[0] - old[0] for new, old in zip(new_padding, window.padding, strict=True)]
    offsets, remainders = zip(*map(divmod, shifts, window.dilation, strict=True), strict=True)
    return None if any(remainders) else KernelChange(new_op, shape, offsets)
