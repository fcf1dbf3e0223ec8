"""CSV that a spreadsheet opens safely."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_csv(rows: Iterable[Iterable[Any]], allow_formulas: bool = False) -> str:
    """Returns the rows as CSV. Unless `plain`, text that a spreadsheet would run as a formula gets an apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([cell if allow_formulas else _escape_formula(cell) for cell in row] for row in rows)
    return buffer.getvalue()


def format_cases(cases: Sequence[Mapping[str, Any]]) -> str:
    """Returns the text of cases.csv, with floats to seven significant digits and None as an empty cell."""
    rows = ([float(f"{cell:.7g}") if isinstance(cell, float) else cell for cell in case.values()] for case in cases)
    return format_csv([*cases[:1], *rows])


def _escape_formula(cell: Any) -> Any:
    if not isinstance(cell, str) or cell.removeprefix("-").replace(".", "", 1).isdecimal():
        return cell
    return f"'{cell}" if cell.startswith(FORMULA_PREFIXES) or cell.lstrip().startswith(FORMULA_PREFIXES) else cell
