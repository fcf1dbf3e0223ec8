"""Dataclass fields that carry a flag's help text and valid range."""

import dataclasses
import math
from typing import Any

from medsearch_jax.errors import UserError


def define_option(
    default: Any,
    help_text: str,
    *,
    minimum: float = 1,
    maximum: float = math.inf,
    choices: tuple[str, ...] = (),
    **tags: bool,
) -> Any:
    """Returns a field. A number must lie from `minimum` to `maximum`, and a string among any `choices`."""
    metadata = {"help": help_text, "minimum": minimum, "maximum": maximum, "choices": choices, **tags}
    return dataclasses.field(default=default, metadata=metadata)


def check_options(options: Any) -> None:
    """Raises `UserError` for a field of `define_option` whose value is invalid."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        minimum, maximum, choices = (field.metadata[name] for name in ("minimum", "maximum", "choices"))
        if choices and value is not None and value not in choices:
            raise UserError(f"--{field.name} must be one of {', '.join(choices)}, not {value!r}.")
        if isinstance(value, int | float) and not minimum <= value <= maximum:
            valid_range = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise UserError(f"--{field.name} must be {valid_range}, not {value}.")
