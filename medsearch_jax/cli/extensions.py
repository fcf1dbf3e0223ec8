"""The flags that depend on other flags: those of the strategy, and of a user's own operators."""

import collections
import dataclasses
import os
import sys
from collections.abc import Sequence

from medsearch_jax.cli.flags import Flag, parse_flags
from medsearch_jax.settings import STRATEGY_OPTIONS, NoOptions
from medsearch_jax.settings.extensions import import_reference, is_reference, list_operator_options, list_options

IMPORT_FLAG = Flag("import", "Python modules to import first, such as those that define a model's own ops.", tuple)


def load_extensions(command: str, arguments: Sequence[str]) -> list[Flag]:
    """Imports what the arguments name as `module:Class` or with `--import`, and returns the flags that this adds."""
    selectors = [IMPORT_FLAG, Flag("strategy", ""), Flag("operators", "", tuple), Flag("genome", "")]
    values = parse_flags(command, selectors, arguments, known_only=True)
    strategy, operators = values.get("strategy"), list(filter(is_reference, values.get("operators", ())))
    if "import" in values or operators or is_reference(strategy) or is_reference(values.get("genome")):
        sys.path.append(os.getcwd())  # Last, so that a file there cannot shadow an installed package.
    for reference in values.get("import", ()):
        import_reference("import", reference)
    if command != "search":
        return [IMPORT_FLAG]
    options = [option for name in operators for option in list_operator_options(import_reference("operators", name))]
    if not is_reference(strategy):
        return [*_list_builtin_strategy_flags(), *(Flag.from_field(*option) for option in options), IMPORT_FLAG]
    options += list_options(getattr(import_reference("strategy", values["strategy"]), "Options", NoOptions))
    return [*(Flag.from_field(*option) for option in options), IMPORT_FLAG]


def _list_builtin_strategy_flags() -> list[Flag]:
    names_by_class = collections.defaultdict(list)
    for name, options_class in STRATEGY_OPTIONS.items():
        names_by_class[options_class].append(name)
    return [
        dataclasses.replace(flag, help=f"{', '.join(names)}: {flag.help}")
        for options_class, names in names_by_class.items()
        for flag in (Flag.from_field(*option) for option in list_options(options_class))
    ]
