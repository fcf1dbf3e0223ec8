"""The op protocol: everything that the project knows about one type of layer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np

Size = tuple[int, ...]  # One entry per spatial axis.
PerAxis = int | tuple[int, ...]  # An integer applies to every spatial axis.
Arrays = Mapping[str, Any]

OP_REGISTRY: dict[str, type[Op]] = {}


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The shape of a node's output, for any image size.

    Attributes:
      channels: the number of channels.
      scale: the in-plane stride: image pixels per output pixel along the last spatial axis. 0 after global pooling.
      receptive_field_radius: per axis, an upper bound on how many image pixels an output reads beyond its own.
      relative_strides: per axis, the stride divided by `scale`. Replacing `scale` therefore resamples every axis.

    >>> spec = FeatureSpec.from_strides(8, strides=(1, 4, 4), receptive_field_radius=(0, 5, 5))
    >>> spec.scale, spec.strides, spec.size((3, 10, 16))
    (4, (1, 4, 4), (3, 3, 4))
    """

    channels: int
    scale: int = 1
    receptive_field_radius: Size = (0, 0)
    relative_strides: tuple[float, ...] = (1.0, 1.0)

    @classmethod
    def from_strides(cls, channels: int, strides: Sequence[int], receptive_field_radius: Sequence[int]) -> Self:
        """Returns the spec with these per-axis strides, which are all 0 after global pooling."""
        scale = strides[-1]
        relative_strides = tuple(stride / scale if scale else 1.0 for stride in strides)
        return cls(channels, scale, tuple(receptive_field_radius), relative_strides)

    @functools.cached_property
    def strides(self) -> Size:
        """Image pixels per output pixel along each spatial axis. All 0 after global pooling."""
        return tuple(round(self.scale * ratio) for ratio in self.relative_strides)

    @property
    def spatial_rank(self) -> int:
        """The number of spatial axes."""
        return len(self.relative_strides)

    @property
    def is_global(self) -> bool:
        """Whether global pooling has reduced the image to one pixel."""
        return self.scale == 0

    def size(self, image_size: Size) -> Size:
        """Returns the spatial shape of the output for an image of `image_size`. Every op rounds up."""
        if len(image_size) != self.spatial_rank:
            raise ValueError(f"image_size must have {self.spatial_rank} spatial axes, not {tuple(image_size)}.")
        return tuple(-(-size // stride) if stride else 1 for size, stride in zip(image_size, self.strides, strict=True))

    def with_channels(self, channels: int) -> Self:
        """Returns a copy with another number of channels."""
        return dataclasses.replace(self, channels=channels)

    def format_strides(self) -> str:
        """Returns the resolution for a message, such as `1/4`, or `1/(1, 4, 4)` if the axes differ."""
        return f"1/{collapse_axes(self.strides)}"


@dataclasses.dataclass(frozen=True)
class Weight:
    """One stored array of a node.

    Attributes:
      shape: its shape.
      axes: one letter per axis: `i` indexes input channels, `o` output channels, `.` neither.
      mean: the mean of its initial values.
      std: their standard deviation. Weight decay applies to the weights whose `std` is positive.
      collection: `params` if it is trained, `batch_stats` if it is measured.
    """

    shape: tuple[int, ...]
    axes: str
    mean: float = 0.0
    std: float = 0.0
    collection: str = "params"

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Returns float32 initial values of `shape`, sampled on the host so that nothing is compiled."""
        if not self.std:
            return np.full(self.shape, self.mean, np.float32)
        return rng.standard_normal(self.shape, np.float32) * np.float32(self.std) + np.float32(self.mean)


class Context(NamedTuple):
    """The arguments of a forward pass other than weights and inputs."""

    size: Size  # The spatial shape of this node's output.
    training: bool = False
    dropout: Any = 0.0  # The dropout rate, which may be traced.
    seed: Any = 0  # A uint32 that differs by node and step.
    use_running_average: bool = False  # Whether training uses the running batch-norm statistics, as inference does.


class OnnxGraph(Protocol):
    """The exporter's interface to ops. Values are named by strings, with shape [batch, channels, *spatial]."""

    @property
    def spatial_rank(self) -> int:
        """The number of spatial axes."""

    def add(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Appends an ONNX operator and returns its output's name. Arrays become constants."""

    def crop(self, value: str) -> str:
        """Crops `value` to the current node's output size and returns the result's name."""

    def input_size(self) -> Size:
        """Returns the spatial shape of the current node's first input. Known for classifiers only."""


@dataclasses.dataclass(frozen=True)
class Op:
    """A type of node. Subclass it as a frozen dataclass whose fields are JSON scalars or tuples of them.

    The defaults describe an elementwise layer without weights, so such a layer needs only `forward`
    and `onnx`. Defining the class registers it under its name, by which stored genomes refer to it.
    """

    arity: ClassVar[int | None] = 1  # The number of inputs. None: two or more.

    def __init_subclass__(cls) -> None:
        OP_REGISTRY[cls.__name__] = cls

    @property
    def outside(self) -> float | None:
        """The padding value that the layer reads past the image's edge. None if it never reads there."""
        return None

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        """Returns the output's spec, given those of the inputs.

        Raises:
          ValueError: with the reason, if a field or an input is invalid.
        """
        if len({(spec.channels, spec.strides) for spec in inputs}) > 1:
            shapes = " and ".join(f"{spec.channels} channels at {spec.format_strides()}" for spec in inputs)
            raise ValueError(f"its inputs differ in shape: {shapes}")
        return merge_specs(inputs, inputs[0].channels)

    def canonicalize(self, spatial_rank: int) -> Op:
        """Returns the one spelling of this layer that a genome holds, such as `kernel=3` for `kernel=(3, 3)`."""
        return self

    def weights(self, inputs: Sequence[FeatureSpec]) -> dict[str, Weight]:
        """Returns the arrays that the node stores, by name."""
        return {}

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        """Returns the number of operations for one output value. A multiply-add counts as two."""
        return 1

    def statistics(self, inputs: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """Returns the batch's `batch_stats`, which replace the stored ones during training.

        No gradient flows through them: where it should, `forward` needs a custom derivative.
        """
        return {}

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        """Maps [batch, *spatial, channels] inputs to the [batch, *context.size, channels] output."""
        raise NotImplementedError

    def channel_map(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Returns the source of each output channel, given a [channels] array of ids for every input.

        Each returned array has one id per output channel. Several arrays tie their channels together,
        as a sum does. No array means that the node produces its own channels, and implements `resized`.
        """
        return inputs

    def resized(self, channels: int) -> Op:
        """Returns the same layer with `channels` output channels."""
        raise NotImplementedError

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        """Appends the inference pass to `graph` and returns the name of its output."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class SpatialOp(Op):
    """A base class for ops whose sequence-valued fields are `PerAxis`."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):  # Unhashable.
                object.__setattr__(self, name, tuple(value))

    def canonicalize(self, spatial_rank: int) -> Op:
        changes = {name: collapse_axes(value) for name, value in vars(self).items() if isinstance(value, tuple)}
        return dataclasses.replace(self, **changes) if changes else self


del OP_REGISTRY[SpatialOp.__name__]  # Abstract: no stored genome may name it.


def merge_specs(inputs: Sequence[FeatureSpec], channels: int) -> FeatureSpec:
    """Returns the spec of an output that reads all of `inputs`, which have equal strides, at its own position."""
    radii = zip(*(spec.receptive_field_radius for spec in inputs), strict=True)
    return dataclasses.replace(inputs[0], channels=channels, receptive_field_radius=tuple(map(max, radii)))


def expand_axes(value: PerAxis, spatial_rank: int) -> Size:
    """Returns a per-axis value as a tuple, repeating an integer `spatial_rank` times."""
    return value if isinstance(value, tuple) else (value,) * spatial_rank


def collapse_axes(values: Size) -> PerAxis:
    """Returns the one integer that all of `values` equal, or else `values`."""
    return values[0] if len(set(values)) == 1 else values


def expand_positive(name: str, value: PerAxis, spatial_rank: int, minimum: int = 1) -> Size:
    """Returns `expand_axes(value, spatial_rank)`, or raises ValueError if the field `name` is out of range."""
    values = expand_axes(value, spatial_rank)
    if len(values) != spatial_rank or not all(type(entry) is int and entry >= minimum for entry in values):
        raise ValueError(
            f"{name} must be an integer of at least {minimum}, or {spatial_rank} of them (one per spatial axis), "
            f"not {value!r}"
        )
    return values


def require_positive(**values: int) -> None:
    """Raises ValueError, naming the field, if a value is not a positive integer."""
    for name, value in values.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")


def require_spatial(spec: FeatureSpec) -> None:
    """Raises ValueError if global pooling has already reduced the input to one pixel."""
    if spec.is_global:
        raise ValueError("its input has no spatial axes after global pooling")
