"""The stored names of ops, recipes and their fields, and the digest of the stored form.

The quoted names are the file format: renaming a class or an attribute must not change them.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from medsearch_jax.genome.op import OP_REGISTRY, Op
from medsearch_jax.genome.ops.convolutions import Conv, Depthwise, UpConv
from medsearch_jax.genome.ops.pointwise import Activation, Add, BatchNorm, Concat, Dropout, Gate, Input
from medsearch_jax.genome.ops.resampling import GlobalPool, Pool, Upsample
from medsearch_jax.genome.recipe import Recipe


class Field(NamedTuple):
    """One stored field.

    Attributes:
      key: its JSON key.
      attribute: the dataclass field that holds it.
      omit_default: whether it is written only if it differs from the default. Set this on every new field, so that
        existing genomes keep their files and digests.
    """

    key: str
    attribute: str
    omit_default: bool = False


class Schema(NamedTuple):
    """A class's stored name and fields, in stored order."""

    name: str
    fields: tuple[Field, ...] = ()


_FEATURES, _KERNEL = Field("features", "features"), Field("kernel", "kernel")
_OPTIONAL_STRIDE = Field("stride", "stride", omit_default=True)
_PADDING = Field("padding", "padding", omit_default=True)
_DILATION = Field("dilation", "dilation", omit_default=True)

SCHEMAS: dict[type, Schema] = {
    Input: Schema("Input", (Field("channels", "channels"), Field("spatial_rank", "spatial_rank", omit_default=True))),
    Conv: Schema(
        "Conv",
        (
            _FEATURES,
            _KERNEL,
            Field("stride", "stride"),
            Field("bias", "bias"),
            _PADDING,
            _DILATION,
            Field("groups", "groups", omit_default=True),
        ),
    ),
    Depthwise: Schema("Depthwise", (_KERNEL, _OPTIONAL_STRIDE, _PADDING, _DILATION)),
    UpConv: Schema("UpConv", (_FEATURES, Field("factor", "factor"))),
    Pool: Schema("Pool", (Field("mode", "mode"), Field("window", "window"), _OPTIONAL_STRIDE, _PADDING)),
    Upsample: Schema("Upsample", (Field("factor", "factor", omit_default=True),)),
    GlobalPool: Schema("GlobalPool", (Field("grid", "grid"),)),
    BatchNorm: Schema("BatchNorm"),
    Activation: Schema("Activation", (Field("function", "function"),)),
    Dropout: Schema("Dropout"),
    Add: Schema("Add"),
    Concat: Schema("Concat"),
    Gate: Schema("Gate", (Field("blend", "blend"),)),
    Recipe: Schema(
        "Recipe",
        (
            Field("learning_rate", "learning_rate"),
            Field("weight_decay", "weight_decay"),
            Field("dropout", "dropout"),
            Field("rotation", "rotation"),
            Field("shift", "shift"),
            Field("zoom", "zoom"),
            Field("jitter", "jitter"),
            Field("mixup", "mixup"),
            Field("settle", "settle"),
            Field("optimizer", "optimizer"),
            Field("schedule", "schedule"),
            Field("loss", "loss"),
            Field("flips", "flips"),
            Field("batch_size", "batch_size"),
            Field("parts", "parts"),
            Field("crop", "crop"),
            Field("crop_depth", "crop_depth", omit_default=True),
            Field("balance", "balance"),
        ),
    ),
}
_BUILT_IN_OPS = {schema.name: cls for cls, schema in SCHEMAS.items() if issubclass(cls, Op)}


def get_schema(cls: type) -> Schema:
    """Returns the schema of an op class or of `Recipe`. A fork's op is stored under its class and field names."""
    return SCHEMAS.get(cls) or Schema(cls.__name__, tuple(Field(f.name, f.name) for f in dataclasses.fields(cls)))


def find_op_class(stored_name: str) -> type[Op] | None:
    """Returns the op class that is stored as `stored_name`, or None if no imported module defines it."""
    return OP_REGISTRY.get(stored_name) or _BUILT_IN_OPS.get(stored_name)


def encode_fields(instance: Op | Recipe) -> dict[str, Any]:
    """Returns the stored fields of an op or a recipe as a JSON object."""
    record = {}
    for field in get_schema(type(instance)).fields:
        value = getattr(instance, field.attribute)
        if not field.omit_default or value != getattr(type(instance), field.attribute):
            record[field.key] = list(value) if isinstance(value, tuple) else value
    return record


def compute_digest(structure: Sequence[tuple[Op, Sequence[int]]], recipe: Recipe) -> str:
    """Hashes the stored form of a graph and its recipe.

    Workdirs store digests, so the hashed text is part of the file format:
    `(((Input(channels=1), ()), (Conv(features=2, ...), (0,))), Recipe(learning_rate=0.001, ...))`.

    Args:
      structure: each node's op and the indices of its inputs.
      recipe: the recipe.

    Returns:
      16 hexadecimal digits.
    """
    nodes = ", ".join(f"({format_record(op)}, {tuple(inputs)})" for op, inputs in structure)
    return hashlib.sha256(f"(({nodes}), {format_record(recipe)})".encode()).hexdigest()[:16]


def format_record(instance: Op | Recipe) -> str:
    """Returns the stored form as text, such as `Pool(mode='max', window=2)`. Digests depend on this format."""
    fields = ", ".join(f"{key}={value!r}" for key, value in encode_fields(instance).items())
    return f"{get_schema(type(instance)).name}({fields})"
