"""Genomes: ops, the graph and the training recipe."""

from medsearch_jax.genome.builder import Builder
from medsearch_jax.genome.graph import Genome, InvalidGenome, Node, prune
from medsearch_jax.genome.op import Context, FeatureSpec, OnnxGraph, Op, Size, Weight
from medsearch_jax.genome.ops.convolutions import Conv, Depthwise, UpConv
from medsearch_jax.genome.ops.pointwise import Activation, Add, BatchNorm, Concat, Dropout, Gate, Input
from medsearch_jax.genome.ops.resampling import GlobalPool, Pool, Upsample
from medsearch_jax.genome.recipe import Recipe
from medsearch_jax.genome.serialization import from_json, to_json
from medsearch_jax.genome.task import Task

__all__ = [
    "Activation",
    "Add",
    "BatchNorm",
    "Builder",
    "Concat",
    "Context",
    "Conv",
    "Depthwise",
    "Dropout",
    "FeatureSpec",
    "Gate",
    "Genome",
    "GlobalPool",
    "Input",
    "InvalidGenome",
    "Node",
    "OnnxGraph",
    "Op",
    "Pool",
    "Recipe",
    "Size",
    "Task",
    "UpConv",
    "Upsample",
    "Weight",
    "from_json",
    "prune",
    "to_json",
]
