"""Ops that change the resolution and have no weights."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from medsearch_jax.genome import kernels
from medsearch_jax.genome.op import (
    Arrays,
    Context,
    FeatureSpec,
    OnnxGraph,
    Op,
    PerAxis,
    Size,
    SpatialOp,
    collapse_axes,
    expand_axes,
    expand_positive,
    require_spatial,
)
from medsearch_jax.genome.window import Window, make_window


@dataclasses.dataclass(frozen=True)
class Pool(SpatialOp):
    """Pooling, with ceil(size / stride) outputs along each axis. An average counts the padding as zeros.

    Attributes:
      mode: `max` or `average`.
      window: the number of pixels in a window.
      stride: the step between outputs. None: 2, or 1 along an axis whose window is 1.
      padding: the padding on both sides, as in PyTorch. None: as `lax`'s "SAME" on a multiple of the stride.
    """

    mode: str = "max"
    window: PerAxis = 2
    stride: PerAxis | None = None
    padding: PerAxis | None = None

    @property
    def outside(self) -> float:
        return -np.inf if self.mode == "max" else 0.0

    def get_window(self, spatial_rank: int) -> Window:
        """Returns the per-axis fields, expanded to `spatial_rank` axes."""
        shape = expand_positive("window", self.window, spatial_rank)
        stride = self._get_default_stride() if self.stride is None else self.stride
        return make_window(spatial_rank, shape, stride, self.padding)

    def canonicalize(self, spatial_rank: int) -> Op:
        if self.stride and collapse_axes(expand_axes(self.stride, spatial_rank)) == self._get_default_stride():
            return dataclasses.replace(self, stride=None).canonicalize(spatial_rank)
        return super().canonicalize(spatial_rank)

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        if self.mode not in ("max", "average"):
            raise ValueError(f"mode must be max or average, not {self.mode!r}")
        (x,) = inputs
        require_spatial(x)
        return self.get_window(x.spatial_rank).infer_spec(x, x.channels)

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return self.get_window(inputs[0].spatial_rank).tap_count

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        window = self.get_window(len(context.size))
        if self.mode == "max":
            return kernels.max_pool(inputs[0], window)
        return kernels.sum_pool(inputs[0], window) / window.tap_count

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        attributes = self.get_window(graph.spatial_rank).get_onnx_attributes()
        if self.mode == "max":
            return graph.add("MaxPool", inputs[0], **attributes)
        return graph.add("AveragePool", inputs[0], count_include_pad=1, **attributes)

    def _get_default_stride(self) -> PerAxis:
        return collapse_axes(tuple(min(size, 2) for size in expand_axes(self.window, 1)))


@dataclasses.dataclass(frozen=True)
class Upsample(SpatialOp):
    """Multiplies the resolution by `factor`, repeating pixels."""

    factor: PerAxis = 2

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        return infer_upsampled_spec(inputs[0], self.factor)

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 0

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        return crop_to_size(kernels.repeat_pixels(inputs[0], expand_axes(self.factor, len(context.size))), context.size)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        scales = np.array([1, 1, *expand_axes(self.factor, graph.spatial_rank)], np.float32)
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return graph.crop(graph.add("Resize", inputs[0], "", scales, mode="nearest", **rounding))


@dataclasses.dataclass(frozen=True)
class GlobalPool(SpatialOp):
    """Adaptive average pooling to `grid` cells per axis, flattened into one pixel in [channels, *cells] order."""

    grid: PerAxis = 1

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        (x,) = inputs
        cell_count, zeros = math.prod(expand_positive("grid", self.grid, x.spatial_rank)), (0,) * x.spatial_rank
        require_spatial(x)
        return FeatureSpec.from_strides(x.channels * cell_count, zeros, zeros)

    def canonicalize(self, spatial_rank: int) -> Op:
        # `channel_map` is not given the spatial rank, so outside 2D it needs the grid of every axis.
        grid = expand_axes(self.grid, spatial_rank)
        return dataclasses.replace(self, grid=collapse_axes(grid) if spatial_rank == 2 or max(grid) == 1 else grid)

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        (x,) = inputs
        if self.grid == 1:
            return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)
        for matrix in self._make_averaging_matrices(x.shape[1:-1]):
            x = jnp.tensordot(x, matrix.astype(x.dtype), (1, 0))  # Appends the axis of cells.
        return x.reshape(len(x), *context.size, -1)

    def channel_map(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.repeat(inputs[0], math.prod(expand_axes(self.grid, 2)))]

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        (value,), rank = inputs, graph.spatial_rank
        if self.grid == 1:
            return graph.add("GlobalAveragePool", value)
        for matrix in self._make_averaging_matrices(graph.input_size()):
            value = graph.add("MatMul", graph.add("Transpose", value, perm=[0, 1, *range(3, rank + 2), 2]), matrix)
        return graph.add("Reshape", value, np.array([0, -1, *[1] * rank], np.int64))

    def _make_averaging_matrices(self, input_size: Size) -> list[np.ndarray]:
        """Returns [size, cells] weights for each axis. Cells overlap where the size is no multiple of the grid."""
        matrices = []
        for size, count in zip(input_size, expand_axes(self.grid, len(input_size)), strict=True):
            pixel, cell = np.arange(size)[:, None], np.arange(count)
            inside = (pixel >= cell * size // count) & (pixel < -(-(cell + 1) * size // count))
            matrices.append((inside / inside.sum(0)).astype(np.float32))
        return matrices


def infer_upsampled_spec(spec: FeatureSpec, factor: PerAxis) -> FeatureSpec:
    """Returns the spec after upsampling by `factor`, or raises ValueError if `factor` does not divide the strides."""
    factors = expand_positive("factor", factor, spec.spatial_rank)
    require_spatial(spec)
    strides, remainders = zip(*map(divmod, spec.strides, factors, strict=True), strict=True)
    if any(remainders):
        raise ValueError(f"factor must divide the input's stride of {collapse_axes(spec.strides)}, not {factor!r}")
    radii = [
        radius + old - new for radius, old, new in zip(spec.receptive_field_radius, spec.strides, strides, strict=True)
    ]
    return FeatureSpec.from_strides(spec.channels, strides, radii)


def crop_to_size(x: jax.Array, size: Size) -> jax.Array:
    """Crops [batch, *spatial, channels] to [batch, *size, channels] at the end of each axis."""
    return x[:, *map(slice, size)]
