"""Partitions scored rows by the values of manifest columns, such as site or sex."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medsearch_jax.data import Dataset
from medsearch_jax.data.sources.dispatch import MANIFEST_SUFFIXES
from medsearch_jax.data.sources.table import Table, read_table
from medsearch_jax.errors import UserError

MAX_SUBGROUP_COUNT = 50


def find_subgroups(dataset: Dataset, rows: np.ndarray, columns: Sequence[str]) -> dict[str, dict[str, np.ndarray]]:
    """Returns the `rows` of `dataset` by header and cell value, for each of its manifest's `columns`."""
    if not columns:
        return {}
    path = Path(dataset.source).expanduser()
    if path.suffix.lower() not in MANIFEST_SUFFIXES:
        raise UserError(f"--group_by names columns of a manifest, and --data={dataset.source} is not one.")
    table = read_table(path, dataset.options.image_column)
    is_slice = np.bincount(dataset.scans)[dataset.scans] > 1
    names = [dataset.names[row].rpartition("#")[0] if is_slice[row] else dataset.names[row] for row in rows]
    subgroups = {}
    for key in (table.require_column(column, "group_by") for column in columns):
        values = np.array(_look_up_cells(table, key, names))
        if len(unique_values := np.unique(values).tolist()) > MAX_SUBGROUP_COUNT:
            raise UserError(
                f"--group_by={table.headers[key]} has {len(unique_values):,} values, and at most "
                f"{MAX_SUBGROUP_COUNT} are allowed. Add a column that bins them."
            )
        subgroups[table.headers[key]] = {value: rows[values == value] for value in unique_values}
    return subgroups


def _look_up_cells(table: Table, key: str, names: Sequence[str]) -> list[str]:
    """Returns the cell in column `key` for each sample name, which is a cell of the image column."""
    image_cells = next(cells for cells in table.columns.values() if set(names) <= set(cells))
    cells_by_name: dict[str, str] = {}
    for name, cell in zip(image_cells, table.columns[key], strict=True):
        if cells_by_name.setdefault(name, cell) != cell:
            raise UserError(
                f"--group_by={table.headers[key]} needs one value for each image, and {name} has "
                f"{cells_by_name[name]!r} and {cell!r}."
            )
    return [cells_by_name[name] for name in names]
