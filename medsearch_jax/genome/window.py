"""The geometry of a sliding window: the per-axis sizes that convolutions and pooling share."""

import math
from typing import NamedTuple

from medsearch_jax.genome.op import FeatureSpec, PerAxis, Size, expand_positive, require_spatial

Padding = tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """A sliding window. Every field has one entry per spatial axis.

    Attributes:
      shape: the number of taps.
      strides: the step between outputs.
      padding: the padding before and after the input. An axis of size n gives ceil(n / stride) outputs.
      dilation: the step between taps.
    """

    shape: Size
    strides: Size
    padding: Padding
    dilation: Size

    @property
    def tap_count(self) -> int:
        """The number of input positions that one output reads."""
        return math.prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        """Whether every input position gives one output, which reads no other position."""
        return self.tap_count == 1 and max(self.strides) == 1

    def infer_spec(self, input_spec: FeatureSpec, channels: int) -> FeatureSpec:
        """Returns the spec of the window's output, which has `channels` channels."""
        if self.is_pointwise:
            return input_spec.with_channels(channels)
        require_spatial(input_spec)
        strides, radii = [], []
        for axis, (before, after) in enumerate(self.padding):
            input_stride, stride = input_spec.strides[axis], self.strides[axis]
            overhang = max(before, after + 1 - stride)
            strides.append(input_stride * stride)
            radii.append(input_spec.receptive_field_radius[axis] + overhang * input_stride)
        return FeatureSpec.from_strides(channels, strides, radii)

    def get_onnx_attributes(self) -> dict[str, list[int]]:
        """Returns the attributes that ONNX's `Conv`, `MaxPool` and `AveragePool` share."""
        before, after = zip(*self.padding, strict=True)
        return {"kernel_shape": list(self.shape), "strides": list(self.strides), "pads": [*before, *after]}


def make_window(
    spatial_rank: int, kernel: PerAxis, stride: PerAxis = 1, padding: PerAxis | None = None, dilation: PerAxis = 1
) -> Window:
    """Validates an op's per-axis fields and expands them to `spatial_rank` axes.

    Args:
      spatial_rank: the number of spatial axes.
      kernel: the number of taps.
      stride: the step between outputs.
      padding: the padding on both sides, as in PyTorch. None: as `lax`'s "SAME" on a multiple of the stride.
      dilation: the step between taps.

    Raises:
      ValueError: if a field is out of range, or the output size would not be ceil(size / stride).

    >>> make_window(1, kernel=7, stride=2).padding, make_window(1, kernel=7, stride=2, padding=3).padding
    (((2, 4),), ((3, 3),))
    """
    shape = expand_positive("kernel", kernel, spatial_rank)
    strides = expand_positive("stride", stride, spatial_rank)
    dilations = expand_positive("dilation", dilation, spatial_rank)
    totals = [(size - 1) * step for size, step in zip(shape, dilations, strict=True)]
    if padding is None:
        leading = tuple(max(total + 1 - step, 0) // 2 for total, step in zip(totals, strides, strict=True))
    else:
        leading = expand_positive("padding", padding, spatial_rank, minimum=0)
        if [2 * before for before in leading] != totals:
            raise ValueError(
                "padding must be None or dilation * (kernel - 1) / 2, which gives ceil(size / stride) outputs, "
                f"not {padding!r} with kernel={kernel!r} and dilation={dilation!r}"
            )
    pairs = tuple((before, total - before) for before, total in zip(leading, totals, strict=True))
    return Window(shape, strides, pairs, dilations)
