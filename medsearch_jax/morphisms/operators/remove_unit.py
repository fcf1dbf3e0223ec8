"""One block fewer."""

import dataclasses
import math

import jax
import numpy as np

from medsearch_jax.genome import Activation, BatchNorm, Conv, Depthwise, Gate, Genome, Node, UpConv
from medsearch_jax.genome.ops.pointwise import EPSILON
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.blocks import Consumers, ConvBlock, get_consumers, units
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.moments import compensate_bias, estimate_moments, flatten_taps
from medsearch_jax.morphisms.protocol import GenomeWithVariables


@dataclasses.dataclass(frozen=True)
class RemoveUnit:
    """Removes a convolution block, in the first of three ways that applies.

    A gate's branch is removed with its gate. A block with one consuming convolution is merged into that one's
    kernel, as a linear map of channels. A block that preserves its input's shape is bypassed.
    """

    name = "remove_unit"
    preserving = False

    def sites(self, genome: Genome) -> list[str]:
        consumers = get_consumers(genome)
        return [name for name, block in units(genome).items() if _is_removable(genome, block, consumers)]

    def apply(self, key: jax.Array, genome: Genome, variables: Variables, site: str) -> GenomeWithVariables:
        block, consumers, draft = units(genome)[site], get_consumers(genome), Draft(key, genome, variables)
        if gate := _find_gate(block, consumers):
            draft.redirect(gate.name, gate.inputs[0])
        else:
            if consumer_conv := _find_consumer_conv(genome, block, consumers):
                _merge_into_consumer(genome, draft, block, consumer_conv)
            draft.redirect(block.output, block.source)
        return draft.finish()


def _is_removable(genome: Genome, block: ConvBlock, consumers: Consumers) -> bool:
    start, end = genome.specs[block.source], genome.specs[block.output]
    duplicates_input = any(block.source in node.inputs for node in consumers[block.output])
    can_bypass = (start.channels, start.strides) == (end.channels, end.strides) and not duplicates_input
    return bool(can_bypass or _find_gate(block, consumers) or _find_consumer_conv(genome, block, consumers))


def _find_gate(block: ConvBlock, consumers: Consumers) -> Node | None:
    """Returns the gate whose branch is `block`, if any."""
    gate, *others = consumers[block.output]
    is_branch = isinstance(gate.op, Gate) and gate.inputs[1] == block.output
    return gate if is_branch and not others and consumers[gate.name] else None


def _find_consumer_conv(genome: Genome, block: ConvBlock, consumers: Consumers) -> Node | None:
    """Returns the block's only consuming convolution, past ops such as pooling, if merging them saves parameters."""
    name, width = block.output, block.conv.features
    if block.conv.groups > 1 or genome.specs[block.source].strides != genome.specs[name].strides:
        return None
    while len(consumers[name]) == 1:
        (node,) = consumers[name]
        if isinstance(node.op, UpConv) or (isinstance(node.op, Conv) and node.op.groups == 1):
            count_per_channel = math.prod(genome.weights[node.name]["kernel"].shape) // width
            added_count = count_per_channel * (genome.specs[block.source].channels - width)
            return node if added_count < math.prod(genome.weights[block.name]["kernel"].shape) else None
        if node.op.arity != 1 or node.name in genome.weights or genome.specs[node.name].channels != width:
            break
        name = node.name
    return None


def _merge_into_consumer(genome: Genome, draft: Draft, block: ConvBlock, consumer: Node) -> None:
    """Multiplies the consumer's kernel by the block's response to constant inputs, and preserves its output's mean."""
    moments, responses = estimate_moments(genome, draft)
    matrix, slope = responses[block.name].mean_gain, np.ones(block.conv.features)
    bias = np.asarray(draft.weights[block.name].get("bias", 0))
    conv_mean = moments[block.name].mean
    for node in block.nodes:
        arrays = {name: np.asarray(array) for name, array in draft.weights[node.name].items()}
        if isinstance(node.op, Depthwise):
            matrix = matrix * flatten_taps(arrays["kernel"], 1).sum(0)[:, None]
        elif isinstance(node.op, BatchNorm):
            conv_mean, slope = arrays["mean"], arrays["scale"] / np.sqrt(arrays["var"] + EPSILON)
        elif isinstance(node.op, Activation):
            slope = slope * np.sqrt(moments[node.name].variance / (moments[node.inputs[0]].variance + 1e-12))
    lost_mean = moments[block.output].mean - (conv_mean - bias) * slope
    compensate_bias(genome, draft, consumer, lost_mean @ responses[consumer.name].mean_gain)
    kernel = (matrix * slope).astype(np.float32) @ np.asarray(draft.weights[consumer.name]["kernel"])
    draft.change(consumer.name, consumer.op, kernel=kernel)
