"""Each command's absl flags. Those of settings and options come from their dataclasses' fields."""

import dataclasses
import os
import textwrap
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from absl import flags

from medsearch_jax.errors import UserError

_DEFINE_FUNCTIONS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}
# No shell expands the ~ in --out=~/x.
PATH_FLAGS = ("data", "workdir", "model", "out", "cache_dir", "genome", "sheet", "image_root")


@dataclasses.dataclass(frozen=True)
class Flag:
    """A flag's name, help text, type, documented default, and whether it must be given."""

    name: str
    help: str
    value_type: type = str
    default: Any = None
    required: bool = False

    @classmethod
    def from_field(cls, name: str, annotation: Any, field: dataclasses.Field[Any]) -> Flag:
        """The flag of a dataclass field, whose metadata may have its `help` and `choices`."""
        value_type = tuple if typing.get_origin(annotation) is tuple else (*typing.get_args(annotation), annotation)[0]
        if value_type not in _DEFINE_FUNCTIONS:
            raise UserError(f"The field of --{name} must be a bool, int, float, str or tuple, not {annotation}.")
        text, choices = field.metadata.get("help", ""), field.metadata.get("choices", ())
        if not all(choice in text for choice in choices):
            text += f" One of: {', '.join(choices)}."
        return cls(name, text, value_type, None if field.default is dataclasses.MISSING else field.default)


def from_fields(fields: Iterable[dataclasses.Field[Any]]) -> list[Flag]:
    """Returns a flag for each field."""
    return [Flag.from_field(field.name, field.type, field) for field in fields]


def parse_flags(
    command: str, definitions: Sequence[Flag], arguments: Sequence[str], known_only: bool = False
) -> dict[str, Any]:
    """Returns the values of the flags that were given, on the command line or in a `--flagfile`.

    With `known_only`, other arguments are skipped.
    """
    values = flags.FlagValues()
    hint = f"`medsearch {command} --help` lists the flags."
    try:
        for flag in definitions:
            _DEFINE_FUNCTIONS[flag.value_type](flag.name, None, flag.help, flag_values=values)
        _, *positional = values([command, *arguments], known_only)
    except (flags.Error, UnicodeDecodeError) as error:
        raise UserError(f"{str(error).rstrip('.')}. {hint}".replace(" ?.", "?")) from None
    if positional and not known_only:
        raise UserError(f"{positional[0]!r} is no flag. Write --name=value. {hint}")
    for flag in definitions:
        if flag.required and not values[flag.name].value:
            raise UserError(f"--{flag.name} is missing. {flag.help}")
    present: dict[str, Any] = {flag.name: values[flag.name].value for flag in definitions if values[flag.name].present}
    return {name: os.path.expanduser(value) if name in PATH_FLAGS else value for name, value in present.items()}


def format_usage(command: str, summary: str, definitions: Sequence[Flag]) -> str:
    """Returns the text of `--help`."""
    required = " ".join(f"--{flag.name}={flag.name.upper()}" for flag in definitions if flag.required)
    lines = [f"usage: medsearch {command} {required} [flags]", "", summary, ""]
    for flag in [*definitions, Flag("flagfile", "Reads more flags from a file, one a line.")]:
        default = "" if flag.default in (None, ()) else f" Default: {flag.default}."
        text, indent = (flag.help + default).strip(), f"  --{flag.name:<18} "
        lines.append(textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=" " * 23) or indent)
    return "\n".join(lines)
