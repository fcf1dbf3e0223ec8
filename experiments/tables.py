"""Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns a Markdown table in which None is an empty cell, and a float has four decimals.

    >>> print(format_table(["Network", "Dice", "Parameters", "Paper"], [["a|b", 0.5, 76553, None]]))
    | Network | Dice | Parameters | Paper |
    | --- | --- | --- | --- |
    | a\\|b | 0.5000 | 76,553 |  |
    """
    return "\n".join(f"| {' | '.join(map(_format_cell, row))} |" for row in [header, ["---"] * len(header), *rows])


def _format_cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
    return "" if value is None else str(value).replace("|", "\\|")
