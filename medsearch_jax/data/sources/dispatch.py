"""Decides what kind of source `--data` names, lists it, and applies the options that all sources share."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medsearch_jax.data.options import DEFAULTS, DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources import chexpert, columns
from medsearch_jax.data.sources.class_directories import NoLabelsError
from medsearch_jax.data.sources.demo import list_demo
from medsearch_jax.data.sources.directories import list_directory
from medsearch_jax.data.sources.discovery import scan_directory
from medsearch_jax.data.sources.index import SampleIndex
from medsearch_jax.data.sources.labels import select_classes
from medsearch_jax.data.sources.manifest import annotate_from_table, list_manifest
from medsearch_jax.data.sources.manifest_labels import NoTargetsError
from medsearch_jax.data.sources.npz import list_npz
from medsearch_jax.data.sources.patients import find_identifier_column, identify_patients
from medsearch_jax.data.sources.table import NoImageColumnError, Table, read_table
from medsearch_jax.data.sources.tfds import list_tfds
from medsearch_jax.errors import UserError

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_PREFERRED_MANIFESTS = ("manifest.csv", "train.csv")
_LAYOUT_OPTIONS = frozenset(("layout", "image_pattern", "mask_pattern"))
_TARGET_COLUMN_OPTIONS = frozenset(("labels", "mask_column", "run_length_format"))
_TABLE_OPTIONS = frozenset(("image_column", "image_root", "patient_column", "split_column"))
_PATH_OPTIONS = frozenset(("patient_pattern", "label_pattern"))
_MASK_OPTIONS = frozenset(("mask_values", "background", "ignore_value", "run_length_format"))


def get_existing_path(source: str) -> Path:
    """Returns the file or directory that `source` names."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise UserError(
            f"--data={source} does not exist. Name a manifest, a directory, an .npz file, tfds:NAME or demo."
        )
    return path


def reject_options(options: DataOptions, names: Collection[str], reason: str) -> None:
    """Raises if any of the options `names` is set. `reason` says why it has no effect."""
    if unused := sorted(_get_set_options(options).intersection(names)):
        raise UserError(f"--{unused[0]} has no effect: {reason}. Omit it.")


def _get_set_options(options: DataOptions) -> set[str]:
    """The value "none" names no column, and applies to any source."""
    names = options.get_changed_names()
    return names - {name for name in ("patient_column", "split_column") if getattr(options, name) == "none"}


def list_source(source: str, options: DataOptions, reference_schema: DataSchema | None) -> SampleIndex:
    """Lists labelled data, for training or for scoring the model whose schema is `reference_schema`."""
    if source == "demo" or source.startswith("tfds:") or source.lower().endswith(".npz"):
        return apply_array_options(_list_container(source, options, reference_schema), options, source)
    path = get_existing_path(source)
    if path.is_dir():
        index = _list_directory(path, options, reference_schema)
    elif path.suffix.lower() in MANIFEST_SUFFIXES:
        reject_options(options, _LAYOUT_OPTIONS, f"{source} is a manifest, not a directory")
        index = list_manifest(read_table(path, options.image_column), options, reference_schema)
    else:
        raise UserError(f"--data={source} is not a .csv manifest or an .npz file. Name one, or a directory of images.")
    return _apply_shared_options(index, options, source, is_training=reference_schema is None)


def apply_array_options(index: SampleIndex, options: DataOptions, source: str) -> SampleIndex:
    """Checks and applies the options for a source that has neither paths nor columns."""
    unused = (_LAYOUT_OPTIONS | _TARGET_COLUMN_OPTIONS | _TABLE_OPTIONS | _PATH_OPTIONS) - {"labels"}
    reject_options(options, unused, f"{source} has no file paths or columns")
    if not index.multilabel:
        reject_options(options, ["labels"], f"{source} has no multi-label targets to choose from")
    return _apply_shared_options(index, options, source, is_training=True)


def _list_container(source: str, options: DataOptions, reference_schema: DataSchema | None) -> SampleIndex:
    if source == "demo":
        return list_demo()
    if reference_schema and reference_schema.multilabel and not options.labels and not options.classes:
        options = replace(options, labels=reference_schema.classes)
    if source.startswith("tfds:"):
        return list_tfds(source, options)
    return list_npz(get_existing_path(source), options, reference_schema.classes if reference_schema else ())


def _apply_shared_options(index: SampleIndex, options: DataOptions, source: str, is_training: bool) -> SampleIndex:
    if index.labels is not None:
        reject_options(options, _MASK_OPTIONS, f"{source} is read for classification, without masks")
    if not index.multilabel:
        reject_options(options, ["uncertain"], f"{source} has no multi-label targets")
    if options.split_column == "none":
        index = index.assign_splits([""] * len(index.entries))
    index = identify_patients(index, options, source, is_training)
    if options.classes and index.labels is not None:
        index = select_classes(index, options.parse_classes(), source)
    return index


def _list_directory(root: Path, options: DataOptions, reference_schema: DataSchema | None) -> SampleIndex:
    """Reads a manifest in `root` if flags name its columns, it names patients, or the layout gives no labels."""
    set_options = _get_set_options(options)
    tables = _read_tables(root, options)
    has_layout = bool(set_options & (_LAYOUT_OPTIONS | {"label_pattern"}))
    if has_layout:
        reject_options(options, _TARGET_COLUMN_OPTIONS, f"the other flags have {root} read by its layout")
    if not tables:
        reject_options(options, _TARGET_COLUMN_OPTIONS | _TABLE_OPTIONS, f"{root} has no CSV file that lists images")
    names_columns = bool(set_options & (_TARGET_COLUMN_OPTIONS | _TABLE_OPTIONS))
    patient_tables = [table for table in tables if _may_name_patients(table, options)]
    is_preferred = any(table.path.name in _PREFERRED_MANIFESTS for table in patient_tables)
    if not has_layout and (names_columns or is_preferred):
        with suppress(NoTargetsError):  # The layout may give them.
            return _list_through_table(root, tables, options, reference_schema)
    try:
        index = list_directory(scan_directory(root), options, reference_schema)
    except NoLabelsError:
        if tables and not has_layout:
            return _list_through_table(root, tables, options, reference_schema)
        raise
    if names_columns or patient_tables:
        table = _choose_table(root, tables if names_columns else patient_tables, options)
        return annotate_from_table(index, table, options).add_ignored_files({f"not an image ({table.path.suffix})": -1})
    names = " or ".join(table.path.name for table in tables)
    return (
        replace(index, notes=(f"Read by its layout; to use {names}, pass that file.", *index.notes))
        if tables
        else index
    )


def _read_tables(root: Path, options: DataOptions) -> list[Table]:
    """Returns the CSV files directly in `root` that list images: manifest.csv or train.csv alone, if there is one."""
    paths = [path for name in _PREFERRED_MANIFESTS if (path := root / name).is_file()][:1]
    if paths:
        with suppress(NoImageColumnError):
            return [read_table(paths[0], options.image_column)]
    tables = []
    for path in sorted(root.glob("[!.]*.[ct]sv", case_sensitive=False)):
        if path.name != "predictions.csv":
            with suppress(UserError):  # Some other table.
                tables.append(read_table(path, options.image_column))
    return tables


def _may_name_patients(table: Table, options: DataOptions) -> bool:
    if options.patient_pattern or options.patient_column == "none":
        return table.path.name in _PREFERRED_MANIFESTS and _may_name_patients(table, DEFAULTS)
    if chexpert.is_chexpert(table.columns) or columns.find_patient_column(table, DEFAULTS):
        return True
    keys = [key for key in table.columns if key not in columns.find_image_columns(table, options)]
    return find_identifier_column(table, keys, range(len(table.lines))) is not None


def _choose_table(root: Path, tables: list[Table], options: DataOptions) -> Table:
    names = [*options.labels, *(options.mask_column or "").split(","), options.patient_column, options.split_column]
    expected = [name for name in names if name and name != "none"]
    matching = [table for table in tables if all(map(table.find_column, expected))] or tables
    if len(matching) > 1:
        raise UserError(
            f"{root} has several tables that list images: {', '.join(table.path.name for table in matching)}. "
            "Pass one of them as --data."
        )
    return matching[0]


def _list_through_table(
    root: Path, tables: list[Table], options: DataOptions, reference_schema: DataSchema | None
) -> SampleIndex:
    table = _choose_table(root, tables, options)
    index = list_manifest(table, options, reference_schema)
    return replace(index, notes=(f"Read through its {table.path.name}.", *index.notes))
