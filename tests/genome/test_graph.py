import dataclasses
import re

import jax
import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.genome import (
    Activation,
    Add,
    Concat,
    Conv,
    Depthwise,
    Gate,
    Genome,
    GlobalPool,
    Input,
    InvalidGenome,
    Node,
    Pool,
    Recipe,
    UpConv,
    Upsample,
    prune,
)
from tests.genome.helpers import build_per_axis_genome
from tests.model.samples import build_genome_with_every_op

GENOME = build_genome_with_every_op(1, 2)
IMAGE = Node("image", Input(1))
LEFT, RIGHT = Node("left", Conv(2), ("image",)), Node("right", Conv(2, kernel=5), ("image",))
HALF, POOLED = Node("half", Pool(), ("image",)), Node("pooled", GlobalPool(), ("image",))


def test_a_genome_is_immutable():
    for value, field in ((GENOME, "nodes"), (GENOME.recipe, "dropout"), (LEFT, "name"), (LEFT.op, "kernel")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, field, 1)
    for shared in (GENOME.specs, GENOME.weights, GENOME.weights["conv1"]):
        with pytest.raises(TypeError):
            shared["new"] = None


def test_equal_genomes_have_equal_hashes():
    assert len({GENOME, build_genome_with_every_op(1, 2), Genome(list(GENOME.nodes), GENOME.recipe)}) == 1
    assert len({GENOME, build_genome_with_every_op(1, 3), GENOME.with_recipe(learning_rate=0.5)}) == 3


def test_the_leaves_are_the_recipes_floats():
    float_values = [value for value in dataclasses.astuple(GENOME.recipe) if isinstance(value, float)]
    assert jax.tree.leaves(GENOME) == float_values
    assert jax.tree.map(lambda leaf: 2 * leaf, GENOME) == GENOME.with_recipe(learning_rate=2e-3, dropout=0.5)


def test_a_new_learning_rate_compiles_nothing():
    traces = []

    @jax.jit
    def get_learning_rate(genome):
        traces.append(genome.recipe.optimizer)
        return genome.recipe.learning_rate

    assert [float(get_learning_rate(GENOME.with_recipe(learning_rate=value))) for value in (0.5, 0.25, 1)] == [
        0.5,
        0.25,
        1,
    ]
    get_learning_rate(GENOME.with_recipe(optimizer="sgd"))
    assert traces == ["adam", "sgd"]


def test_the_digest_ignores_names_and_order():
    rng = np.random.default_rng(0)
    names = {node.name: f"n{i}" for node, i in zip(GENOME.nodes, rng.permutation(len(GENOME.nodes)), strict=True)}
    renamed = [Node(names[node.name], node.op, tuple(names[name] for name in node.inputs)) for node in GENOME.nodes]
    shuffled = prune([renamed[i] for i in rng.permutation(len(renamed))], renamed[-1].name)
    assert Genome(shuffled, GENOME.recipe).digest == GENOME.digest
    join = Node("join", Concat(), ("left", "right"))
    assert Genome((IMAGE, LEFT, RIGHT, join)).digest == Genome((IMAGE, RIGHT, LEFT, join)).digest


def test_the_digest_depends_on_ops_edges_and_recipe():
    def compute_digest(op, *inputs, **recipe):
        return Genome((IMAGE, LEFT, RIGHT, Node("join", op, inputs)), Recipe(**recipe)).digest

    digests = [
        compute_digest(Gate(), "left", "right"),
        compute_digest(Gate(), "right", "left"),
        compute_digest(Gate(blend=True), "left", "right"),
        compute_digest(Add(), "left", "right"),
        compute_digest(Add(), "left", "right", "left"),
        compute_digest(Gate(), "left", "right", learning_rate=0.0011),
        compute_digest(Gate(), "left", "right", batch_size=9),
    ]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("rate", [1, np.float64(1), np.float32(1), np.int64(1)])
def test_the_digest_ignores_the_type_of_a_number(rate):
    assert GENOME.with_recipe(learning_rate=rate).digest == GENOME.with_recipe(learning_rate=1.0).digest


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([Node("bad", Conv(1), ("nowhere",))], "'nowhere' is not an earlier node"),
        ([Node("bad", Conv(1), ("bad",))], "not an earlier node"),
        ([Node("bad", Conv(1), ("last",)), Node("last", Conv(1), ("bad",))], "not an earlier node"),
        ([Node("bad", Conv(1), ("image",)), Node("bad", Conv(1), ("bad",))], "same name"),
        ([Node("bad", Conv(1), ("image",)), LEFT], "nothing uses"),
        ([Node("bad", Input(1))], "must be the Input"),
        ([Node("bad", Conv(1), ("image", "image"))], "takes 1 inputs, not 2"),
        ([Node("bad", Add(), ("image",))], "2 or more"),
        ([LEFT, Node("bad", Add(), ("image", "left"))], "1 channels at 1/1 and 2 channels at 1/1"),
        ([HALF, Node("bad", Gate(), ("image", "half"))], "differ in shape"),
        ([HALF, Node("bad", Concat(), ("image", "half"))], "differ in resolution"),
        ([HALF, Node("bad", UpConv(1, factor=4), ("half",))], "factor must divide"),
        ([Node("bad", Upsample(), ("image",))], "factor must divide"),
        ([Node("bad", Pool(), ("image",))], "image's resolution"),
        ([POOLED, Node("bad", Conv(1), ("pooled",))], "global pooling"),
        ([POOLED, Node("bad", Upsample(), ("pooled",))], "global pooling"),
        ([Node("bad", Conv(0), ("image",))], "features must be"),
        ([Node("bad", Depthwise(2.5), ("image",))], "kernel must be"),
        ([Node("bad", Activation("swish"), ("image",))], "function must be"),
        ([Node("bad", Pool("median"), ("image",))], "mode must be"),
        ([Node("bad", Pool(window=0), ("image",))], "window must be"),
        ([Node("bad", Conv(1, (3, 3, 3)), ("image",))], "or 2 of them (one per spatial axis), not (3, 3, 3)"),
        ([Node("bad", Conv(1, dilation=(1, 0)), ("image",))], "dilation must be"),
        ([Node("bad", Conv(1, padding=0), ("image",))], "padding must be None or dilation * (kernel - 1) / 2"),
        ([LEFT, Node("bad", Conv(3, groups=2), ("left",))], "groups must divide the 2 input channels and features=3"),
        ([Node("bad", Pool(window=(2, 1)), ("image",))], "image's resolution"),
        ([Node("rows", Pool(window=(2, 1)), ("image",)), Node("bad", Add(), ("image", "rows"))], "at 1/(2, 1)"),
        ([Node("bad/name", Conv(1), ("image",))], "letters, digits"),
    ],
)
def test_an_invalid_graph_is_rejected_by_node_name(nodes, cause):
    with pytest.raises(InvalidGenome, match=f"Node 'bad.*{re.escape(cause)}"):
        Genome((IMAGE, *nodes))


def test_the_spatial_rank_is_one_to_three():
    assert [Genome((Node("image", Input(1, rank)), LEFT)).params for rank in (1, 2, 3)] == [8, 20, 56]
    with pytest.raises(InvalidGenome, match="spatial_rank must be 1, 2 or 3, not 4"):
        Genome((Node("image", Input(1, 4)), LEFT))
    with pytest.raises(ValueError, match=r"2 spatial axes, not \(4, 8, 8\)"):
        GENOME.flops((4, 8, 8))


def test_a_genome_needs_an_input_and_a_layer():
    with pytest.raises(InvalidGenome, match="at least one layer"):
        Genome((IMAGE,))
    with pytest.raises(InvalidGenome, match=r"'left'.*must be the Input"):
        Genome((LEFT, Node("last", Conv(1), ("left",))))


@pytest.mark.parametrize(
    "change",
    [{"dropout": 1}, {"learning_rate": -1.0}, {"zoom": np.nan}, {"optimizer": "lion"}, {"batch_size": 0}, {"crop": 0}],
)
def test_a_recipe_out_of_range_is_rejected_by_field(change):
    with pytest.raises(UserError, match=next(iter(change))):
        GENOME.with_recipe(**change)


def test_a_genome_adapts_to_other_channels_and_classes():
    assert GENOME.adapted(3, 5) == build_genome_with_every_op(3, 5)
    assert build_per_axis_genome(3).adapted(1, 1).spatial_rank == 3
    assert build_genome_with_every_op(1, 1, grid=2).adapted(4, 3) == build_genome_with_every_op(4, 3, grid=2)


def test_a_last_node_without_channels_of_its_own_cannot_adapt():
    genome = Genome((IMAGE, LEFT, Node("last", Activation(), ("left",))))
    assert genome.adapted(3, 2).channels == 3
    with pytest.raises(InvalidGenome, match=r"'last'.*2 logits.*needs 5"):
        genome.adapted(1, 5)
