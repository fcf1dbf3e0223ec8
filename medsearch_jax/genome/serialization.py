"""Genomes as versioned JSON. `schema.py` lists the stored names."""

import functools
from collections.abc import Callable
from typing import Any, get_type_hints

from medsearch_jax.genome.graph import Genome, InvalidGenome, Node
from medsearch_jax.genome.op import PerAxis
from medsearch_jax.genome.recipe import Recipe
from medsearch_jax.genome.schema import encode_fields, find_op_class, get_schema

VERSION = 1

# For a field's annotation, the Python types of the JSON values that it accepts, and their name in a message.
_JSON_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    str: ((str,), "a string"),
    PerAxis: ((int, list), "an integer or a list of integers"),
    PerAxis | None: ((int, list, type(None)), "an integer, a list of integers or null"),
}
_get_annotations: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


def to_json(genome: Genome) -> dict[str, Any]:
    """Returns `genome` as a JSON object with the keys `version`, `nodes` and `recipe`."""
    nodes = [
        {"name": node.name, "kind": get_schema(type(node.op)).name, "inputs": list(node.inputs)}
        | encode_fields(node.op)
        for node in genome.nodes
    ]
    return {"version": VERSION, "nodes": nodes, "recipe": encode_fields(genome.recipe)}


def from_json(value: Any) -> Genome:
    """Returns the genome that `to_json` encoded as `value`. Missing fields take their defaults.

    Raises:
      InvalidGenome: naming the node or field, if `value` is malformed or names an op that is not imported.
    """
    if not isinstance(value, dict) or not isinstance(value.get("nodes"), list):
        raise InvalidGenome("A genome is a JSON object with a version, a list of nodes and a recipe.")
    if value.get("version") != VERSION:
        raise InvalidGenome(
            f"The genome has format version {value.get('version')}, and this release reads {VERSION}. "
            "Upgrade medsearch_jax."
        )
    try:
        recipe = _decode_fields(Recipe, value.get("recipe", {}))
    except TypeError as error:
        raise InvalidGenome(f"The genome's recipe is malformed: {error}.") from None
    return Genome(tuple(_decode_node(record) for record in value["nodes"]), recipe)


def _decode_node(record: Any) -> Node:
    if not isinstance(record, dict) or not {"name", "kind"} <= record.keys():
        raise InvalidGenome(f"Node {record!r} needs a name and a kind.")
    fields = dict(record)
    name, op_name, inputs = fields.pop("name"), str(fields.pop("kind")), fields.pop("inputs", ())
    op_class = find_op_class(op_name)
    if op_class is None:
        raise InvalidGenome(
            f"Node {name!r} is of the unknown kind {op_name!r}. "
            "Import the module that defines it, with --import=MODULE."
        )
    try:
        node = Node(name, _decode_fields(op_class, fields), tuple(inputs))
        hash(node)
    except TypeError as error:
        raise InvalidGenome(f"Node {name!r} ({op_name}) is malformed: {error}.") from None
    return node


def _decode_fields[T](cls: type[T], record: Any) -> T:
    """The inverse of `encode_fields`. Raises TypeError for a wrong type, such as the truthy string "false"."""
    if not isinstance(record, dict):
        raise TypeError("it must be a JSON object")
    attributes = {field.key: field.attribute for field in get_schema(cls).fields}
    arguments = {}
    for key, value in record.items():
        if key not in attributes:
            raise TypeError(f"it has no field {key!r}; its fields are: {', '.join(attributes) or 'none'}")
        types, description = _JSON_TYPES.get(_get_annotations(cls)[attributes[key]], (None, ""))
        if types and type(value) not in types:
            raise TypeError(f"{key} must be {description}, not {value!r}")
        arguments[attributes[key]] = tuple(value) if isinstance(value, list) else value
    return cls(**arguments)
