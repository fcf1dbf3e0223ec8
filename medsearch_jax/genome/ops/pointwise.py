"""Ops whose output at a pixel depends only on their inputs at that pixel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from medsearch_jax.genome import kernels
from medsearch_jax.genome.op import Arrays, Context, FeatureSpec, OnnxGraph, Op, Weight, merge_specs, require_positive

EPSILON = 1e-5
LEAKY_RELU_SLOPE = 0.3

ACTIVATIONS: dict[str, tuple[Callable[[jax.Array], jax.Array], str, dict[str, float]]] = {
    "relu": (jax.nn.relu, "Relu", {}),
    "elu": (kernels.elu, "Elu", {}),
    "leaky_relu": (
        functools.partial(jax.nn.leaky_relu, negative_slope=LEAKY_RELU_SLOPE),
        "LeakyRelu",
        {"alpha": LEAKY_RELU_SLOPE},
    ),
}


@dataclasses.dataclass(frozen=True)
class Input(Op):
    """The normalized image, [batch, *spatial, channels] with `spatial_rank` spatial axes. A genome's first node."""

    channels: int
    spatial_rank: int = 2
    arity = 0

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        require_positive(channels=self.channels)
        if self.spatial_rank not in (1, 2, 3):
            raise ValueError(f"spatial_rank must be 1, 2 or 3, not {self.spatial_rank!r}")
        return FeatureSpec.from_strides(self.channels, (1,) * self.spatial_rank, (0,) * self.spatial_rank)

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 0


@dataclasses.dataclass(frozen=True)
class BatchNorm(Op):
    """scale * (x - mean) / sqrt(var + 1e-5) + bias: four values per channel."""

    def weights(self, inputs: Sequence[FeatureSpec]) -> dict[str, Weight]:
        shape = (inputs[0].channels,)
        return {
            "scale": Weight(shape, "o", mean=1.0),
            "bias": Weight(shape, "o"),
            "mean": Weight(shape, "o", collection="batch_stats"),
            "var": Weight(shape, "o", mean=1.0, collection="batch_stats"),
        }

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 2

    def statistics(self, inputs: Sequence[jax.Array]) -> dict[str, jax.Array]:
        mean, var = kernels.compute_moments(inputs[0])
        return {"mean": mean, "var": var}

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        normalize = (
            kernels.normalize_batch if context.training and not context.use_running_average else kernels.normalize
        )
        return normalize(inputs[0], weights["scale"], weights["bias"], weights["mean"], weights["var"], EPSILON)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        arrays = (weights[name] for name in ("scale", "bias", "mean", "var"))
        return graph.add("BatchNormalization", inputs[0], *arrays, epsilon=EPSILON)


@dataclasses.dataclass(frozen=True)
class Activation(Op):
    """`relu`, `elu`, or `leaky_relu` with a slope of 0.3."""

    function: str = "relu"

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        if self.function not in ACTIVATIONS:
            raise ValueError(f"function must be one of {', '.join(ACTIVATIONS)}, not {self.function!r}")
        return inputs[0]

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        return ACTIVATIONS[self.function][0](inputs[0])

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        _, op_type, attributes = ACTIVATIONS[self.function]
        return graph.add(op_type, inputs[0], **attributes)


@dataclasses.dataclass(frozen=True)
class Dropout(Op):
    """Drops values during training, at the recipe's `dropout` rate."""

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 0

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        (x,) = inputs
        if not context.training:
            return x
        keep_mask = kernels.sample_uniform(context.seed, x.shape) >= context.dropout
        return jnp.where(keep_mask, x / (1 - context.dropout), 0).astype(x.dtype)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class Add(Op):
    """The sum of its inputs."""

    arity = None

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        return functools.reduce(jnp.add, inputs)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        return graph.add("Sum", *inputs)


@dataclasses.dataclass(frozen=True)
class Concat(Op):
    """The concatenation of its inputs along channels."""

    arity = None

    def spec(self, inputs: Sequence[FeatureSpec]) -> FeatureSpec:
        if len({spec.strides for spec in inputs}) > 1:
            resolutions = " and ".join(spec.format_strides() for spec in inputs)
            raise ValueError(f"its inputs differ in resolution: {resolutions}")
        return merge_specs(inputs, sum(spec.channels for spec in inputs))

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 0

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        return jnp.concatenate(inputs, axis=-1)

    def channel_map(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.concatenate(inputs)]

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        return graph.add("Concat", *inputs, axis=1)


@dataclasses.dataclass(frozen=True)
class Gate(Op):
    """Merges a branch into a main path through a learned per-channel gate g.

    The output is main + g * branch, or with `blend`, main + g * (branch - main). A morphism sets g
    to zero, which preserves the function. From scratch it starts at one: a plain sum, or the branch alone.
    """

    blend: bool = False
    arity = 2

    def weights(self, inputs: Sequence[FeatureSpec]) -> dict[str, Weight]:
        return {"gate": Weight((inputs[0].channels,), "o", mean=1.0)}

    def flops(self, inputs: Sequence[FeatureSpec]) -> float:
        return 2 + self.blend

    def forward(self, weights: Arrays, inputs: Sequence[jax.Array], context: Context) -> jax.Array:
        main, branch = inputs
        return main + weights["gate"] * (branch - main if self.blend else branch)

    def onnx(self, graph: OnnxGraph, weights: Arrays, inputs: Sequence[str]) -> str:
        main, branch = inputs
        change = graph.add("Sub", branch, main) if self.blend else branch
        return graph.add("Add", main, graph.add("Mul", change, weights["gate"].reshape(-1, *[1] * graph.spatial_rank)))
