"""The entry point: selects the command, and turns a user error into one message."""

import importlib.metadata
import sys
from collections.abc import Sequence

from medsearch_jax.cli.commands import COMMANDS
from medsearch_jax.cli.extensions import load_extensions
from medsearch_jax.cli.flags import format_usage, parse_flags
from medsearch_jax.errors import UserError

HELP_FLAGS = {"--help", "-h", "--helpfull", "--helpshort"}
INTERRUPTED_EXIT_STATUS = 130


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `medsearch` with the given arguments, or the process's own."""
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        sys.exit(f"medsearch: {error}")
    except OSError as error:
        if error.errno is None:
            raise
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"medsearch: {prefix}{error.strerror}. Fix that and run the same command again.")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_STATUS)


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in (*HELP_FLAGS, "help"):
        command_list = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
        print(
            f"usage: medsearch COMMAND [flags]\n\n{command_list}\n\n`medsearch COMMAND --help` lists a command's flags."
        )
        return
    name, *flag_arguments = arguments
    if name == "--version":
        print(f"medsearch {importlib.metadata.version('medsearch_jax')}")
        return
    if name not in COMMANDS:
        raise UserError(f"{name!r} is no command. Start with one of: {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    definitions = [*command.flags, *load_extensions(name, flag_arguments)]
    if HELP_FLAGS.intersection(flag_arguments):
        print(format_usage(name, command.summary, definitions))
        return
    values = parse_flags(name, definitions, flag_arguments)
    if name not in ("search", "train"):  # Those two record it in replay.flags.
        values.pop("import", None)
    command.run(**values)
