"""Decides which of a manifest's columns hold the images, masks, patients and split."""

import re
from collections import Counter

from medsearch_jax.data.formats.readers import split_suffix
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources.index import raise_validation_errors, sample_evenly
from medsearch_jax.data.sources.labels import normalize_label
from medsearch_jax.data.sources.names import MASK_WORDS, is_missing_value, parse_split, split_words
from medsearch_jax.data.sources.table import IMAGE_COLUMNS, Table
from medsearch_jax.errors import UserError

BOOLEANS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
_PATIENT_NOUNS = (
    "patient",
    "subject",
    "participant",
    "person",
    "mrn",
    "medicalrecord",
    "pid",
    "subj",
    "pat",
    "pt",
    "case",
)
_ID_WORDS = r"id|uid|no|nr|num|number|code|key|identifier|name"
_MASK_COLUMNS = ("mask", "masks", "mask path", "mask file")
_MASK_HEADER = re.compile(rf"(?<![a-z])({MASK_WORDS}|target|class)(?![a-z])")
_RUN_LENGTH_HEADER = re.compile(r"(?<![a-z])(rle|encod[a-z]+|run length)(?![a-z])")
_RUN_LENGTHS = re.compile(r"\d+\s+\d+(\s+\d+\s+\d+)*")
_SPLIT_FLAG = re.compile(r"(?:is|in) (train|training|val|valid|validation|test)(?: set)?|(train|test)")
_SAMPLED_CELL_COUNT = 200


def find_image_columns(table: Table, options: DataOptions) -> list[str]:
    """Returns the key of the image column, or of one for each channel."""
    if options.image_column:
        return [table.require_column(name, "image_column") for name in options.image_column.split(",")]
    return [table.require_column(table.find_column(*IMAGE_COLUMNS) or "image", "image_column")]


def find_mask_columns(table: Table, options: DataOptions, image_keys: list[str]) -> list[str]:
    """Returns the key of the mask column, of one for each class, or nothing. Raises if several compete."""
    if options.mask_column:
        return [table.require_column(name, "mask_column") for name in options.mask_column.split(",")]
    if key := table.find_column(*_MASK_COLUMNS):
        return [key]
    keys = [key for key in table.columns if key not in image_keys and holds_masks(table, key)]
    if len(keys) > 1:
        headers = [table.headers[key] for key in keys]
        raise UserError(
            f"{table.path} has several columns of masks: {', '.join(headers)}. Pass --mask_column={headers[0]!r} "
            f"to learn one, or --mask_column={','.join(headers)!r} to make each a class."
        )
    return keys


def _sample_cells(cells: list[str]) -> list[str]:
    return sample_evenly([cell for cell in cells if not is_empty_mask(cell)], _SAMPLED_CELL_COUNT)


def holds_masks(table: Table, key: str) -> bool:
    """Whether a column is named like masks or labels, and holds image paths or run-length masks."""
    words, cells = split_words(table.headers[key]), _sample_cells(table.columns[key])
    if _RUN_LENGTH_HEADER.search(words):
        return holds_run_lengths(cells)
    if not _MASK_HEADER.search(words):
        return False
    # Four numbers may be a bounding box, and a label column's numbers may be class ids.
    is_long = any(len(cell.split()) > 4 for cell in cells) and not re.search("label|target|class", words)
    return sum(bool(split_suffix(cell)[1]) for cell in cells) > len(cells) / 2 or (is_long and holds_run_lengths(cells))


def is_empty_mask(cell: str) -> bool:
    """Whether a cell of run-length masks says that there is no object."""
    return is_missing_value(cell) or cell in ("-1", "-1.0")


def is_run_length(cell: str) -> bool:
    """Whether a cell consists of pairs of integers."""
    return bool(_RUN_LENGTHS.fullmatch(cell))


def holds_run_lengths(cells: list[str]) -> bool:
    """Whether most of a column's non-empty cells are run-length masks."""
    sampled = _sample_cells(cells)
    return sum(map(is_run_length, sampled)) > len(sampled) / 2


def find_patient_column(table: Table, options: DataOptions) -> str | None:
    """Returns the key of the column that `--patient_column` names, or that has a usual name for patient ids."""
    if options.patient_pattern or options.patient_column == "none":
        return None
    if options.patient_column:
        return table.require_column(options.patient_column, "patient_column")
    for noun in _PATIENT_NOUNS:
        pattern = re.compile(rf"(anon(ymi[sz]ed|ymous)?|id)?{noun}({_ID_WORDS})?")
        keys = [key for key in table.columns if pattern.fullmatch(re.sub(r"\W", "", key))]
        for key in sorted(keys, key=lambda key: key.endswith("name")):
            values = {
                normalize_label(cell).casefold() for cell in set(table.columns[key]) if not is_missing_value(cell)
            }
            is_diagnosis = key in ("case", "patient") and len(values) == 2 and values <= {*BOOLEANS, "case", "control"}
            if values and not is_diagnosis and key != "pt":  # pT is a tumour's stage.
                return key
    return None


def read_patients(table: Table, key: str) -> list[str]:
    """Returns each row's normalized patient id, or "" where it is missing."""
    cells = table.columns[key]
    ids = {cell: "" if is_missing_value(cell) else normalize_label(cell).casefold() for cell in set(cells)}
    ids = {cell: re.sub(r"^0+(?=\d+$)", "", text) for cell, text in ids.items()}  # Spreadsheets drop leading zeros.
    return [ids[cell] for cell in cells]


def find_split_column(table: Table, options: DataOptions) -> str | None:
    """Returns the key of the column "split", of one that mostly names splits, or of a flag such as is_test."""
    if options.split_column and options.split_column != "none":
        return table.require_column(options.split_column, "split_column")
    if key := table.find_column("split"):
        return key
    keys = [key for key in table.columns if _holds_splits(table, key)]
    if len({tuple(table.columns[key]) for key in keys}) > 1 and not options.split_column:
        raise UserError(
            f"{table.path} has several columns of splits: {', '.join(table.headers[key] for key in keys)}. Pass "
            "--split_column=NAME, or --split_column=none for an automatic split."
        )
    return keys[0] if keys else None


def _holds_splits(table: Table, key: str) -> bool:
    counts = Counter(table.columns[key])
    if len(counts) > 20:
        return False
    is_flag = key != "test" and _SPLIT_FLAG.fullmatch(split_words(table.headers[key]))  # "test" may be a result.
    if is_flag and all(normalize_label(cell).casefold() in BOOLEANS for cell in counts):
        return True
    filled_count = sum(count for cell, count in counts.items() if cell)
    return sum(count for cell, count in counts.items() if parse_split(cell)) > filled_count / 2


def read_splits(table: Table, key: str) -> list[str]:
    """Returns each row's split. Raises for every cell that names none."""
    cells = table.columns[key]
    splits = {cell: parse_split(cell) for cell in set(cells)}
    if flag := _SPLIT_FLAG.fullmatch(split_words(table.headers[key])):
        marked = parse_split(flag[1] or flag[2])
        names: dict[int | None, str] = {1: marked, 0: "test" if marked == "train" else "train"}
        splits = {
            cell: split or names.get(BOOLEANS.get(normalize_label(cell).casefold()), "")
            for cell, split in splits.items()
        }
    raise_validation_errors(
        str(table.path),
        [
            f"line {line}: the split is {cell!r}; write train, val or test, or pass --split_column=none"
            for line, cell in zip(table.lines, cells, strict=True)
            if not splits[cell]
        ],
    )
    return [splits[cell] for cell in cells]
