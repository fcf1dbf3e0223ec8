"""Ops that mix pixels or channels through a kernel."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from medsearch_jax.genome import kernels
from medsearch_jax.genome.op import (
    Arrays,
    Context,
    FeatureSpec,
    OnnxGraph,
    Op,
    PerAxis,
    SpatialOp,
    Weight,
    expand_axes,
    require_positive,
    require_spatial,
)
from medsearch_jax.genome.ops.resampling import crop_to_size, infer_upsampled_spec
from medsearch_jax.genome.window import Window, make_window


@dataclasses.dataclass(frozen=True)
class Conv(SpatialOp):
    """A convolution, with ceil(size / stride) outputs along each axis. After global pooling, a dense layer.

    Attributes:
      features: the number of output channels.
      kernel: the number of taps.
      stride: the step between outputs.
      bias: whether a learned bias is added.
      padding: the zeros on both sides, as in PyTorch. None: as `lax`'s "SAME" on a multiple of the stride.
      dilation: the step between taps.
      groups: the number of equal blocks of channels that are convolved separately.
    """

    features: int
    kernel: PerAxis = 3
    stride: PerAxis = 1
    bias: bool = True
    padding: PerAxis | None = None
    dilation: PerAxis = 1
    groups: int = 1

    @property
    def outside(self) -> float | None:
        return 0.0 if np.max(self.kernel) > 1 else None

    def get_window(self, spatial_rank: int) -> Window:
        """Returns the per-axis fields, expanded to `spatial_rank` axes."""
        return make_window(spatial_rank, self.kernel, self.stride, self.padding, self.dilation)

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        require_positive(features=self.features, groups=self.groups)
        (x,) = inputs
        if x.channels % self.groups or self.features % self.groups:
            raise ValueError(
                f"groups must divide the {x.channels} input channels and features={self.features}, not {self.groups}"
            )
        return self.get_window(x.spatial_rank).infer_spec(x, self.features)

    def weights(self, inputs: Sequence[FeatureSpec]) -> dict[str, Weight]:
        window, in_channels = self.get_window(inputs[0].spatial_rank), inputs[0].channels // self.groups
        # A grouped kernel's input axis indexes the channels of one group, not those of the input.
        axes = "." * len(window.shape) + ("io" if self.groups == 1 else ".o")
        kernel = Weight((*window.shape, in_channels, self.features), axes, std=(window.tap_count * in_channels) ** -0.5)
        return {"kernel": kernel} | ({"bias": Weight((self.features,), "o")} if self.bias else {})

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 2 * self.get_window(inputs[0].spatial_rank).tap_count * inputs[0].channels // self.groups

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        y = kernels.convolve(inputs[0], weights["kernel"], self.get_window(len(context.size)))
        return y + weights["bias"] if self.bias else y

    def channel_map(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return ()

    def resized(self, channels: int) -> Op:
        return dataclasses.replace(self, features=channels)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        arrays = [np.moveaxis(weights["kernel"], (-1, -2), (0, 1)), *([weights["bias"]] if self.bias else [])]
        return _add_onnx_conv(graph, inputs[0], arrays, self.get_window(graph.spatial_rank), self.groups)


@dataclasses.dataclass(frozen=True)
class Depthwise(SpatialOp):
    """A convolution of each channel alone, with `Conv`'s fields. With a pointwise `Conv` after it, a separable one."""

    kernel: PerAxis = 3
    stride: PerAxis = 1
    padding: PerAxis | None = None
    dilation: PerAxis = 1

    @property
    def outside(self) -> float | None:
        return 0.0

    def get_window(self, spatial_rank: int) -> Window:
        """Returns the per-axis fields, expanded to `spatial_rank` axes."""
        return make_window(spatial_rank, self.kernel, self.stride, self.padding, self.dilation)

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        (x,) = inputs
        require_spatial(x)
        return self.get_window(x.spatial_rank).infer_spec(x, x.channels)

    def weights(self, inputs: Sequence[FeatureSpec]) -> dict[str, Weight]:
        window = self.get_window(inputs[0].spatial_rank)
        axes = "." * len(window.shape) + "o"
        return {"kernel": Weight((*window.shape, inputs[0].channels), axes, std=window.tap_count**-0.5)}

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 2 * self.get_window(inputs[0].spatial_rank).tap_count

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        return kernels.convolve_depthwise(inputs[0], weights["kernel"], self.get_window(len(context.size)))

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        kernel = np.moveaxis(weights["kernel"], -1, 0)[:, None]
        return _add_onnx_conv(graph, inputs[0], [kernel], self.get_window(graph.spatial_rank), len(kernel))


@dataclasses.dataclass(frozen=True)
class UpConv(SpatialOp):
    """A transposed convolution with bias, whose kernel size and stride are both `factor`."""

    features: int
    factor: PerAxis = 2

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        require_positive(features=self.features)
        return infer_upsampled_spec(inputs[0], self.factor).with_channels(self.features)

    def weights(self, inputs: Sequence[FeatureSpec]) -> dict[str, Weight]:
        (x,) = inputs
        shape = (*expand_axes(self.factor, x.spatial_rank), x.channels, self.features)
        kernel = Weight(shape, "." * x.spatial_rank + "io", std=x.channels**-0.5)
        return {"kernel": kernel, "bias": Weight((self.features,), "o")}

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 2 * inputs[0].channels

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        return crop_to_size(kernels.convolve_transposed(inputs[0], weights["kernel"], weights["bias"]), context.size)

    def channel_map(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return ()

    def resized(self, channels: int) -> Op:
        return dataclasses.replace(self, features=channels)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        kernel = np.moveaxis(weights["kernel"], (-2, -1), (0, 1))
        return graph.crop(
            graph.add("ConvTranspose", inputs[0], kernel, weights["bias"], strides=list(kernel.shape[2:]))
        )


def _add_onnx_conv(graph: OnnxGraph, source: str, arrays: Sequence[np.ndarray], window: Window, groups: int) -> str:
    attributes = window.get_onnx_attributes()
    return graph.add("Conv", source, *arrays, dilations=list(window.dilation), group=groups, **attributes)
