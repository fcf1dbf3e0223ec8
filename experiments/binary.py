"""The entry points that the binaries share."""

import functools
import sys
from collections.abc import Callable, Collection, Sequence

from absl import app, flags, logging

from medsearch_jax.errors import UserError


def run(main: Callable[[], None]) -> None:
    """Parses the flags, rejects positional arguments, and calls `main`."""

    def call_without_arguments(arguments: Sequence[str]) -> None:
        if arguments:
            raise UserError(f"{arguments[0]!r} is not a flag. Write --name=value.")
        main()

    app.run(functools.partial(_exit_on_user_error, call_without_arguments))


def run_with_unknown_flags(main: Callable[[Sequence[str]], None]) -> None:
    """Parses the binary's own flags, and calls `main` with the remaining arguments."""

    def parse_known_flags(arguments: list[str]) -> list[str]:
        try:
            return flags.FLAGS(arguments, known_only=True)
        except flags.Error as error:
            sys.exit(str(error))

    app.run(functools.partial(_exit_on_user_error, main), flags_parser=parse_known_flags)


def check_choices(flag: flags.FlagHolder, choices: Collection[str], allow_empty: bool = False) -> None:
    """Raises `UserError` unless every value of a list flag is among `choices`."""
    if not set(flag.value) <= set(choices) or not (flag.value or allow_empty):
        raise UserError(f"--{flag.name} must list some of {', '.join(choices)}, not {','.join(flag.value)!r}.")


def _exit_on_user_error(main: Callable[[Sequence[str]], None], arguments: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # Orbax and JAX log many INFO messages.
    try:
        main(arguments[1:])
    except UserError as error:
        sys.exit(str(error))
