"""An analytic model of what training costs.

Strategies plan in its unit, and never read a clock. The driver measures how many units this machine computes in a
second, so only the ratios between the constants matter. A unit is about a second on two CPU cores.
"""

import math

from medsearch_jax.genome import Genome, Size

FLOPS_PER_UNIT = 150e9
CHANNEL_OVERHEAD = 6  # A convolution runs as if it had this many more output channels.
COST_PER_ACTIVATION = 1.4e-9
COST_PER_PIXEL = 6e-9  # To sample it; and as much again for a mask's pixel and its loss.
COST_PER_NODE = 20e-6


def estimate_image_cost(genome: Genome, image_shape: Size) -> float:
    """The cost of the forward and backward pass of one image."""
    specs = genome.specs
    return math.prod(image_shape) * COST_PER_PIXEL * (1 + genome.output.scale) + sum(
        3 * flops * (1 + CHANNEL_OVERHEAD / max(specs[node.name].channels, 2)) / FLOPS_PER_UNIT
        + activation_count * COST_PER_ACTIVATION
        for node, activation_count, flops in genome.node_costs(image_shape)
    )


def estimate_step_cost(genome: Genome, patch_shape: Size) -> float:
    """The cost of one training step on a batch of patches."""
    return genome.recipe.batch_size * estimate_image_cost(genome, patch_shape) + len(genome.nodes) * COST_PER_NODE
