"""The error type for problems that the user can correct."""

from pathlib import Path


class UserError(ValueError):
    """An invalid file, flag or argument. The message names it, the cause and the remedy."""


def make_overwrite_error(path: Path, remedy: str) -> UserError:
    """Returns the error for an output path that holds a user's file, ending in the sentence `remedy`."""
    return UserError(f"{path} exists and is not an unmodified output of medsearch, so it is kept. {remedy}")
