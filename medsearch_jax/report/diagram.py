"""Lays out a network: blocks in execution order from left to right, and a row for each resolution."""

import collections
from collections.abc import Mapping
from math import prod
from typing import Any

from medsearch_jax.genome import Genome, Node, Op, from_json
from medsearch_jax.genome.op import OP_REGISTRY, expand_axes
from medsearch_jax.genome.schema import encode_fields, format_record

BLOCK_SIZE, COLUMN_WIDTH, ROW_HEIGHT, LEFT_MARGIN, TOP_MARGIN = 38, 47, 70, 52, 28
_LANE_COUNT = 5
_MERGED_OP_TYPES = ("BatchNorm", "Activation", "Dropout")
# Each op type's category, which sets its color, and its label, formatted with its fields.
_OP_STYLES = {
    "Input": ("input", "image"),
    "Conv": ("conv", "{kernel}"),
    "Depthwise": ("depthwise", "d {kernel}"),
    "UpConv": ("up", "up {factor}"),
    "Upsample": ("up", "up"),
    "Pool": ("pool", "pool"),
    "GlobalPool": ("pool", "global"),
    "Add": ("join", "add"),
    "Concat": ("join", "concat"),
    "Gate": ("join", "gate"),
    "BatchNorm": ("other", "norm"),
    "Activation": ("other", "act"),
    "Dropout": ("other", "drop"),
}
_CATEGORY_NAMES = {
    "conv": "convolution",
    "depthwise": "depthwise convolution",
    "pool": "pooling",
    "up": "upsampling",
    "join": "sum, concatenation or gate",
    "other": "other",
}


def layout_diagram(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the layout of a genome's JSON, or None if it has an op type that this process has not imported."""
    if any(node["kind"] not in OP_REGISTRY for node in record["nodes"]):
        return None
    genome = from_json(dict(record))
    chains, chain_indices = _group_nodes(genome)
    scales = sorted({spec.scale for spec in genome.specs.values()}, key=lambda scale: (not scale, scale))
    row_offsets = {scale: TOP_MARGIN + ROW_HEIGHT * row for row, scale in enumerate(scales)}
    blocks = [
        _describe_block(genome, chain)
        | {"x": LEFT_MARGIN + COLUMN_WIDTH * column, "y": row_offsets[genome.specs[chain[0].name].scale]}
        for column, chain in enumerate(chains)
    ]
    connections = [(chain_indices[name], column) for column, chain in enumerate(chains) for name in chain[0].inputs]
    categories = {block["category"] for block in blocks}
    return {
        "width": LEFT_MARGIN + COLUMN_WIDTH * len(blocks),
        "height": max(row_offsets.values()) + BLOCK_SIZE + 8,
        "side": BLOCK_SIZE,
        "rows": [(top, {0: "pooled", 1: "full"}.get(scale, f"1/{scale}")) for scale, top in row_offsets.items()],
        "blocks": blocks,
        "edges": _route_edges(connections, blocks),
        "legend": {category: name for category, name in _CATEGORY_NAMES.items() if category in categories},
    }


def _group_nodes(genome: Genome) -> tuple[list[list[Node]], dict[str, int]]:
    """Groups each layer with the norm, activation and dropout that alone use its output."""
    consumer_counts = collections.Counter(name for node in genome.nodes for name in node.inputs)
    chains: list[list[Node]] = []
    chain_indices: dict[str, int] = {}
    for node in genome.nodes:
        if type(node.op).__name__ in _MERGED_OP_TYPES and consumer_counts[node.inputs[0]] == 1:
            chain_indices[node.name] = chain_indices[node.inputs[0]]
        else:
            chain_indices[node.name] = len(chains)
            chains.append([])
        chains[chain_indices[node.name]].append(node)
    return chains, chain_indices


def _describe_block(genome: Genome, chain: list[Node]) -> dict[str, Any]:
    first = chain[0]
    op_type = type(first.op).__name__
    category, label = _OP_STYLES.get(op_type, ("other", op_type[:6]))
    return {
        "name": first.name,
        "category": category,
        "label": label.format(**_format_fields(first.op, genome.spatial_rank)),
        "channels": genome.specs[first.name].channels,
        "layers": ", ".join(format_record(node.op).removesuffix("()") for node in chain),
        "inputs": ", ".join(first.inputs),
        "params": sum(prod(w.shape) for node in chain for w in genome.weights.get(node.name, {}).values()),
    }


def _route_edges(connections: list[tuple[int, int]], blocks: list[dict[str, Any]]) -> list[tuple[str, bool]]:
    """Returns SVG paths, and whether each skips blocks. Those run above the blocks, in the lowest free lane."""
    half = BLOCK_SIZE // 2
    lanes: dict[tuple[int, int], list[tuple[int, int]]] = collections.defaultdict(list)
    edges = []
    for start, end in sorted(connections, key=lambda connection: connection[1] - connection[0]):
        (x0, y0), (x1, y1) = ((blocks[column]["x"], blocks[column]["y"]) for column in (start, end))
        if end - start == 1:
            segment = f"H{x1}" if y0 == y1 else f"H{x1 + half - 8}V{y1 + BLOCK_SIZE * (y1 < y0)}"
            edges.append((f"M{x0 + BLOCK_SIZE} {y0 + half}{segment}", False))
            continue
        top = min(y0, y1)
        free_lanes = (lane for lane in range(_LANE_COUNT) if all(b <= start or end <= a for a, b in lanes[top, lane]))
        lane = next(free_lanes, _LANE_COUNT - 1)
        lanes[top, lane].append((start, end))
        edges.append((f"M{x0 + half + 8} {y0}V{top - 8 - 4 * lane}H{x1 + half}V{y1}", True))
    return edges


def _format_fields(op: Op, spatial_rank: int) -> dict[str, Any]:
    """Returns an op's stored fields, with per-axis sizes joined by multiplication signs."""
    fields = encode_fields(op)
    if isinstance(fields.get("kernel"), int):
        fields["kernel"] = list(expand_axes(fields["kernel"], spatial_rank))
    separator = "\N{MULTIPLICATION SIGN}"
    return {key: separator.join(map(str, value)) if isinstance(value, list) else value for key, value in fields.items()}
