"""Merges trained networks into one ensemble network."""

from collections.abc import Sequence

import numpy as np

from medsearch_jax.genome import Concat, Conv, Genome, Node
from medsearch_jax.model import Variables
from medsearch_jax.morphisms.protocol import GenomeWithVariables


def join(networks: Sequence[GenomeWithVariables]) -> GenomeWithVariables:
    """Builds a network that runs `networks` in parallel under one head, whose logits are the mean of theirs.

    Args:
      networks: the genome and variables of two or more members.

    Returns:
      The ensemble's genome, which has the first member's recipe, and its variables.

    Raises:
      ValueError: if the members differ in their input or head, or the head is a grouped convolution.
    """
    first_genome = networks[0][0]
    image, head = first_genome.nodes[0], first_genome.nodes[-1]
    if any((genome.nodes[0].op, genome.nodes[-1].op) != (image.op, head.op) for genome, _ in networks):
        raise ValueError("Only networks with the same input and the same head can be joined.")
    if isinstance(head.op, Conv) and head.op.groups > 1:
        raise ValueError(f"The head of joined networks must have groups=1, not {head.op.groups}.")
    nodes, head_inputs, member_heads = [Node("image", image.op)], [], []
    variables: Variables = {"params": {}, "batch_stats": {}}
    for number, (genome, member_variables) in enumerate(networks, start=1):
        first, *body, last = genome.nodes
        names = {first.name: "image"} | {node.name: f"m{number}_{node.name}" for node in body}
        for node in body:
            nodes.append(Node(names[node.name], node.op, tuple(names[name] for name in node.inputs)))
        for collection, weights in member_variables.items():
            variables[collection] |= {names[name]: arrays for name, arrays in weights.items() if name != last.name}
        head_inputs.append(names[last.inputs[0]])
        member_heads.append(member_variables["params"][last.name])
    variables["params"]["head"] = {}
    for name, weight in first_genome.weights[head.name].items():
        arrays = [member_head[name] for member_head in member_heads]
        total = np.concatenate(arrays, weight.axes.index("i")) if "i" in weight.axes else sum(arrays)
        variables["params"]["head"][name] = total / len(member_heads)
    nodes += [Node("members", Concat(), tuple(head_inputs)), Node("head", head.op, ("members",))]
    return Genome(tuple(nodes), first_genome.recipe), variables
