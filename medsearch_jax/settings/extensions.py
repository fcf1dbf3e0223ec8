"""A user's own strategies, operators, ops and genomes, named as `module:Class`, and the flags that they bring."""

import dataclasses
import pkgutil
import typing
from typing import Any, NamedTuple

from medsearch_jax.errors import UserError


class Option(NamedTuple):
    """A dataclass field as a flag: its name, its resolved annotation and the field."""

    flag_name: str
    annotation: Any
    field: dataclasses.Field[Any]


def is_reference(value: Any) -> bool:
    """Whether a flag's value has the form `module:name`."""
    return isinstance(value, str) and ":" in value


def import_reference(flag_name: str, reference: str) -> Any:
    """Imports and returns `module` or `module:name`. An error in the module's own code keeps its traceback."""
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), *attribute.split(".") * bool(attribute))):
        raise UserError(f"--{flag_name} must name a Python module or module:name, not {reference!r}.")
    try:
        module = pkgutil.resolve_name(f"{module_name}:")
    except ModuleNotFoundError as error:
        raise UserError(
            f"--{flag_name}={reference}: {error}. Install it, or add its directory to PYTHONPATH."
        ) from None
    try:
        return pkgutil.resolve_name(reference) if attribute else module
    except AttributeError as error:
        raise UserError(f"--{flag_name}={reference}: {error}.") from None


def list_options(options_class: type, prefix: str = "") -> list[Option]:
    """Returns a flag for each field of a dataclass, and none for any other class."""
    if not dataclasses.is_dataclass(options_class):
        return []
    annotations = typing.get_type_hints(options_class)
    return [Option(prefix + f.name, annotations[f.name], f) for f in dataclasses.fields(options_class) if f.init]


def list_operator_options(operator: Any) -> list[Option]:
    """Returns the flags `--NAME_FIELD` of an operator class whose `name` is NAME. An instance has none."""
    if not isinstance(operator, type):
        return []
    options = list_options(operator, f"{getattr(operator, 'name', '')}_")
    return [option for option in options if option.field.name not in ("name", "preserving")]
