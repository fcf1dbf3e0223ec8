"""Estimates each channel's mean and variance from the weights, without data.

Batch norm determines both. Between batch norms, channels and pixels are assumed independent and Gaussian.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from medsearch_jax.genome import Activation, BatchNorm, Conv, Depthwise, Gate, Genome, Node, Op, Pool, Weight
from medsearch_jax.genome.ops.pointwise import EPSILON, LEAKY_RELU_SLOPE
from medsearch_jax.morphisms.blocks import get_consumers
from medsearch_jax.morphisms.draft import Draft

NUMPY_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "leaky_relu": lambda x: np.maximum(x, LEAKY_RELU_SLOPE * x),
}
# A quadrature rule for expectations under the standard normal distribution.
QUADRATURE_POINTS = np.linspace(-4, 4, 33)
QUADRATURE_WEIGHTS = np.exp(-(QUADRATURE_POINTS**2) / 2) / np.exp(-(QUADRATURE_POINTS**2) / 2).sum()
MAX_POOL_MEAN_SHIFT = 0.5  # In standard deviations: about half of what four independent pixels would give.


class Moments(NamedTuple):
    """The mean and variance of a node's output, each [channels]."""

    mean: np.ndarray
    variance: np.ndarray


class ChannelResponse(NamedTuple):
    """How a node's output channels depend on its input channels, as [in_channels, out_channels] matrices."""

    mean_gain: np.ndarray  # The output's mean per unit of the input's mean.
    variance_gain: np.ndarray  # The output's variance per unit of the input's variance.


def estimate_moments(genome: Genome, draft: Draft) -> tuple[dict[str, Moments], dict[str, ChannelResponse]]:
    """Propagates moments through `genome`, with the weights in `draft`.

    Returns:
      By node name, the moments of every node, and the responses of the nodes that mix all their input channels.
    """
    moments: dict[str, Moments] = {}
    responses = {}
    for node in genome.nodes:
        arrays, inputs = draft.weights[node.name], [moments[name] for name in node.inputs]
        response = _compute_response(node.op, genome.weights.get(node.name, {}), arrays)
        if response is not None:
            responses[node.name] = response
        moments[node.name] = _propagate_moments(node.op, arrays, inputs, response, genome.specs[node.name].channels)
    return moments, responses


def compensate_bias(genome: Genome, draft: Draft, node: Node, lost_mean: np.ndarray) -> None:
    """Restores the [channels] constant `lost_mean` to a node's output, in its bias or in the batch norm after it."""
    arrays, consumers = draft.weights[node.name], get_consumers(genome)[node.name]
    if np.shape(arrays.get("bias", 0.0)) == lost_mean.shape:
        arrays["bias"] = (np.asarray(arrays["bias"]) + lost_mean).astype(np.float32)
    elif len(consumers) == 1 and isinstance(consumers[0].op, BatchNorm):
        norm_arrays = draft.weights[consumers[0].name]
        norm_arrays["mean"] = (np.asarray(norm_arrays["mean"]) - lost_mean).astype(np.float32)


def flatten_taps(kernel: np.ndarray, channel_axis_count: int) -> np.ndarray:
    """Maps [*spatial, *channel axes] to [taps, *channel axes]."""
    return np.reshape(kernel, (-1, *kernel.shape[-channel_axis_count:]))


def _compute_response(op: Op, weights: Mapping[str, Weight], arrays: Mapping[str, Any]) -> ChannelResponse | None:
    """Derives the response from the node's first array that has an input-channel axis, if any."""
    for name, weight in weights.items():
        if "i" in weight.axes:
            array = np.moveaxis(np.asarray(arrays[name]), weight.axes.index("i"), -1)
            other_axes = weight.axes.replace("i", "")
            array = np.moveaxis(array, other_axes.index("o"), -1) if "o" in other_axes else array[..., None]
            taps = flatten_taps(array, 2)
            fraction = 1 if isinstance(op, Conv) else 1 / len(taps)  # An up-convolution's output uses one tap.
            return ChannelResponse(taps.sum(0) * fraction, np.einsum("tio,tio->io", taps, taps) * fraction)
    return None


def _propagate_moments(
    op: Op, arrays: Mapping[str, Any], inputs: list[Moments], response: ChannelResponse | None, channel_count: int
) -> Moments:
    if isinstance(op, BatchNorm):
        scale, bias, variance = (np.asarray(arrays[name]) for name in ("scale", "bias", "var"))
        return Moments(bias, scale**2 * variance / (variance + EPSILON))
    if isinstance(op, Activation) and op.function in NUMPY_ACTIVATIONS:
        points = inputs[0].mean + np.sqrt(inputs[0].variance) * QUADRATURE_POINTS[:, None]
        outputs = NUMPY_ACTIVATIONS[op.function](points)
        mean = QUADRATURE_WEIGHTS @ outputs
        return Moments(mean, QUADRATURE_WEIGHTS @ (outputs - mean) ** 2)
    if isinstance(op, Gate):
        (main, branch), gate = inputs, np.asarray(arrays["gate"])
        main_gain = 1 - gate * op.blend
        mean = main_gain * main.mean + gate * branch.mean
        return Moments(mean, main_gain**2 * main.variance + gate**2 * branch.variance)
    if isinstance(op, Depthwise):
        taps = flatten_taps(np.asarray(arrays["kernel"]), 1)
        return Moments(taps.sum(0) * inputs[0].mean, (taps**2).sum(0) * inputs[0].variance)
    if isinstance(op, Conv) and op.groups > 1:
        taps = flatten_taps(np.asarray(arrays["kernel"]), 2)
        # [in_channels / groups, out_channels]: the moments of the inputs of each output channel's group.
        mean, variance = (np.repeat(x.reshape(op.groups, -1).T, channel_count // op.groups, 1) for x in inputs[0])
        return Moments((taps * mean).sum((0, 1)) + np.asarray(arrays.get("bias", 0)), (taps**2 * variance).sum((0, 1)))
    if isinstance(op, Pool) and op.mode == "max":
        return Moments(inputs[0].mean + MAX_POOL_MEAN_SHIFT * np.sqrt(inputs[0].variance), inputs[0].variance)
    offsets = np.cumsum([0, *(len(moments.mean) for moments in inputs)])
    maps = op.channel_map([np.arange(offsets[index], offsets[index + 1]) for index in range(len(inputs))])
    if len(maps):
        means, variances = (np.concatenate(arrays) for arrays in zip(*inputs, strict=True))
        return Moments(means[np.array(maps)].sum(0), variances[np.array(maps)].sum(0))
    if response is None or response.mean_gain.shape[1] != channel_count:
        return Moments(np.zeros(channel_count), np.ones(channel_count))
    mean = inputs[0].mean @ response.mean_gain + np.asarray(arrays.get("bias", 0))
    return Moments(mean, inputs[0].variance @ response.variance_gain)
