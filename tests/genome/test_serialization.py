import dataclasses
import functools
import json
from pathlib import Path

import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Builder, Conv, InvalidGenome, Op, Pool, Recipe, Upsample, from_json, schema, to_json
from medsearch_jax.genome.op import OP_REGISTRY
from medsearch_jax.networks import NAMED, named_genome
from tests.genome.helpers import build_per_axis_genome
from tests.model.samples import build_genome_with_every_op

GENOMES = {name: named_genome(name, 3, 4) for name in NAMED} | {
    "every_kind": build_genome_with_every_op(2, 3, grid=2).with_recipe(crop=32, flips="all"),
    "per_axis_1d": build_per_axis_genome(1),
    "per_axis_2d": build_per_axis_genome(2, grid=(1, 2)),
    "per_axis_3d": build_per_axis_genome(3, grid=2),
}
VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "stored" / "v1"


@pytest.mark.parametrize("name", GENOMES)
def test_json_round_trip(name):
    genome = GENOMES[name]
    decoded = from_json(json.loads(json.dumps(to_json(genome))))
    assert (decoded, decoded.digest) == (genome, genome.digest)


def test_every_field_has_a_stored_key():
    built_in = {cls for cls in OP_REGISTRY.values() if cls.__module__.startswith("medsearch_jax.")}
    assert schema.SCHEMAS.keys() == {Recipe, *built_in}
    for cls, (_, fields) in schema.SCHEMAS.items():
        assert {field.attribute for field in fields} == {field.name for field in dataclasses.fields(cls)}, cls


def test_version_1_files_are_rewritten_unchanged():
    records = [json.loads(path.read_text()) for path in VERSION_1_DIRECTORY.rglob("genome.json")]
    assert records
    for record in records:
        assert json.dumps(to_json(from_json(record))) == json.dumps(record)


def test_version_1_digests_still_match():
    lines = [line for path in VERSION_1_DIRECTORY.rglob("trials.jsonl") for line in path.read_text().splitlines()]
    assert lines
    for trial in map(json.loads, lines):
        assert from_json(trial["genome"]).digest == trial["digest"]


def test_the_stored_form_does_not_depend_on_class_names_or_repr(monkeypatch):
    genome = GENOMES["every_kind"]
    expected = to_json(genome), genome.digest
    monkeypatch.setattr(Conv, "__repr__", lambda _: "renamed")
    monkeypatch.delitem(OP_REGISTRY, "Conv")
    assert (to_json(genome), genome.digest) == expected
    assert from_json(expected[0]) == genome


def test_isotropic_tuples_are_stored_as_version_1_stored_integers():
    def build_genome(*ops):
        build = Builder(1)
        functools.reduce(lambda x, op: build.add(op, x), ops, build.image)
        return build.genome()

    with_tuples = build_genome(Conv(2, [3, 3], (1, 1), dilation=(1, 1)), Pool("max", (3, 3), (2, 2)), Upsample((2, 2)))
    assert to_json(with_tuples) == to_json(build_genome(Conv(2), Pool("max", 3), Upsample()))


def test_a_genome_file_may_omit_defaults():
    nodes = [
        {"name": "image", "kind": "Input", "channels": 1},
        {"name": "head", "kind": "Conv", "inputs": ["image"], "features": 2},
    ]
    genome = from_json({"version": 1, "nodes": nodes, "recipe": {"learning_rate": 1}})
    assert (genome.params, genome.recipe.learning_rate) == (20, 1.0)


def test_a_custom_op_is_stored_by_its_class_and_field_names(monkeypatch):
    monkeypatch.setitem(OP_REGISTRY, "Times", None)

    @dataclasses.dataclass(frozen=True)
    class Times(Op):
        factor: float = 1.0
        axes: tuple[int, ...] = (1, 2)
        costly = True

    build = Builder(1)
    build.add(Times(2), build.image)
    record = to_json(build.genome())
    assert record["nodes"][1] == {"name": "times1", "kind": "Times", "inputs": ["image"], "factor": 2, "axes": [1, 2]}
    assert from_json(record) == build.genome()


@pytest.mark.parametrize("value", [None, [], "unet", {}, {"version": 1, "nodes": {}}])
def test_other_json_is_rejected(value):
    with pytest.raises(InvalidGenome, match="JSON object"):
        from_json(value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"nodes": [{"name": "image"}]}, "'image'.*needs a name and a kind"),
        ({"nodes": [3]}, "needs a name and a kind"),
        ({"recipe": []}, "recipe"),
        ({"recipe": {"momentum": 0.9}}, "recipe.*momentum"),
        ({"recipe": {"loss": "focal"}}, "loss must be"),
        ({"recipe": {"learning_rate": "1e-3"}}, "recipe.*learning_rate"),
        ({"recipe": {"dropout": None}}, "recipe.*dropout"),
        ({"recipe": {"balance": "false"}}, "recipe.*balance"),
    ],
)
def test_a_malformed_genome_is_rejected(change, message):
    with pytest.raises(UserError, match=message):
        from_json(to_json(build_genome_with_every_op(1, 1)) | change)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("conv1", {"kind": "Attention"}, "unknown kind"),
        ("conv1", {"dilations": 2}, "no field 'dilations'"),
        ("conv1", {"kernel": [3, 2.5]}, "kernel"),
        ("conv1", {"padding": "SAME"}, "padding"),
        ("conv1", {"features": "8"}, "features"),
        ("conv1", {"features": [8]}, "malformed"),
        ("conv1", {"kernel": 4.0}, "kernel"),
        ("conv1", {"stride": True}, "stride"),
        ("conv1", {"bias": "false"}, "bias"),
        ("conv1", {"inputs": None}, "malformed"),
        ("conv1", {"inputs": ["conv2"]}, "not an earlier node"),
        ("pool1", {"window": 3.0}, "window"),
    ],
)
def test_a_malformed_node_is_rejected_by_name(name, change, cause):
    record = to_json(build_genome_with_every_op(1, 1))
    next(node for node in record["nodes"] if node["name"] == name).update(change)
    with pytest.raises(InvalidGenome, match=f"Node '{name}'.*{cause}"):
        from_json(record)
