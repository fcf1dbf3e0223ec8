"""A CSV file as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from medsearch_jax.data.sources.names import is_missing_value
from medsearch_jax.errors import UserError

# In order of preference. Spaces between words are optional.
IMAGE_COLUMNS = (
    *("image", "images", "path", "image file", "image name", "file path", "image path", "file name", "file"),
    *("image index", "image file name", "image file path", "img", "img path", "img name"),
    *("image id", "img id", "isic id", "id code", "sop instance uid", "id"),
)
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_END_MARKER = "\0"


def get_column_key(name: str) -> str:
    """Returns a header without its case, spacing and underscores."""
    return " ".join(re.sub(r"[_-]", " ", name).casefold().split())


def _compact_key(key: str) -> str:
    return re.sub(r"\W", "", key)


@dataclass(frozen=True)
class Table:
    """The rows under a header.

    Attributes:
        headers: from each column's key to its header as written.
        columns: from each column's key to its cells, stripped.
        lines: each row's line number in the file.
    """

    path: Path
    headers: dict[str, str]
    columns: dict[str, list[str]]
    lines: list[int]

    def find_column(self, *names: str) -> str | None:
        """Returns the key of the first of `names` that is a column."""
        compact_keys = {_compact_key(key): key for key in self.columns}
        keys = (
            key if key in self.columns else compact_keys.get(_compact_key(key)) for key in map(get_column_key, names)
        )
        return next(filter(None, keys), None)

    def require_column(self, name: str, option: str) -> str:
        """Returns the key of the column that the flag `option` names."""
        if key := self.find_column(name):
            return key
        raise UserError(
            f"{self.path} has no column {name!r}, which --{option} or the model asks for. Its columns are: "
            f"{', '.join(self.headers.values())}."
        )

    def find_missing_cells(self, key: str) -> dict[int, str]:
        """Returns, by row, a message for each cell of a column that is empty or says NA."""
        return {
            row: f"no {key}{f' ({cell!r} is a missing value)' if cell else ''}; fill it in or remove the row"
            for row, cell in enumerate(self.columns[key])
            if is_missing_value(cell)
        }

    def select_rows(self, rows: Sequence[int]) -> Table:
        """Returns the table of only `rows`."""
        columns = {key: [cells[row] for row in rows] for key, cells in self.columns.items()}
        return Table(self.path, self.headers, columns, [self.lines[row] for row in rows])


class NoImageColumnError(UserError):
    """A table has no column that names images, so it is not a manifest."""


def read_table(path: Path, image_column: str | None = None) -> Table:
    """Reads the table whose header has an image column, past any title and blank rows."""
    field_size_limit = csv.field_size_limit(2**31 - 1)  # A run-length mask can exceed the default.
    try:
        return _parse_table(path.read_text(encoding="utf-8-sig"), path, image_column)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, csv.Error) as error:
        raise UserError(f"{path} cannot be read: {error}. Save it again as 'CSV UTF-8'.") from error
    finally:
        csv.field_size_limit(field_size_limit)


def _find_header(text: str, path: Path, image_column: str | None) -> tuple[int, str]:
    """Returns the header's line index and the delimiter: the widest reading of an early line with an image column."""
    expected = {
        _compact_key(get_column_key(name)) for name in (image_column.split(",") if image_column else IMAGE_COLUMNS)
    }
    best = 0, 0, ","
    lines = text.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            keys = {_compact_key(get_column_key(cell)) for cell in cells} - {""}
            if keys & expected and len(keys) > best[0]:
                best = len(keys), index, delimiter
    if not best[0]:
        raise NoImageColumnError(
            f"{path} has no {image_column or 'image'!r} column; its first line is {lines[0][:200]!r}. Name the column "
            "of images with --image_column, or start the file with a header such as: image,mask"
        )
    return best[1:]


def _iterate_records(text: str, start: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line number and its stripped cells, and raises for a quote that is not closed."""
    body = text.split("\n", start)[-1]
    reader = csv.reader(io.StringIO(f"{body}\n{_END_MARKER}"), delimiter=delimiter, skipinitialspace=True)
    line_number = start + 1
    for cells in reader:
        if cells == [_END_MARKER]:
            return
        if start + reader.line_num > line_number and _has_swallowed_rows(cells, delimiter):
            raise UserError(
                f'{path}, line {line_number}: a quote (") is not closed, so the following rows would be read as one '
                "cell. Close or remove it."
            )
        yield line_number, [cell.strip() for cell in cells]
        line_number = start + reader.line_num + 1


def _has_swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a multi-line cell reaches the end of the file, or has a line that starts like its own row."""

    def get_shape(texts: list[str]) -> list[str]:
        return [re.sub(r"\w+", "x", text.strip()) for text in texts]

    for index, cell in enumerate(cells):
        inner_rows = [line.split(delimiter) for line in cell.split("\n")[1:]]
        rows = [row for row in inner_rows if len(row) >= len(cells) or len(row) > index > 0]
        if cell.endswith(_END_MARKER) or any(not index or get_shape(row[:1]) == get_shape(cells[:1]) for row in rows):
            return True
    return False


def _parse_table(text: str, path: Path, image_column: str | None) -> Table:
    start, delimiter = _find_header(text, path, image_column)
    records = _iterate_records(text, start, delimiter, path)
    _, header = next(records)
    keys = [get_column_key(name) for name in header]
    if repeated := [name for name, key in zip(header, keys, strict=True) if key and keys.count(key) > 1]:
        raise UserError(f"{path} has two columns called {repeated[0]!r}. Rename or remove one.")
    rows, lines = [], []
    for line_number, row in records:
        if any(row[len(keys) :]):
            raise UserError(
                f"{path}, line {line_number}: more cells than the header has. Put quotes around "
                f"cells that hold {delimiter!r}."
            )
        if any(row) and row != header:
            rows.append(row + [""] * (len(keys) - len(row)))
            lines.append(line_number)
    if not rows:
        raise UserError(f"{path} has no rows under its header. List one image a row.")
    return Table(
        path,
        {key: " ".join(name.split()) for key, name in zip(keys, header, strict=True) if key},
        {key: [row[index] for row in rows] for index, key in enumerate(keys) if key},
        lines,
    )
