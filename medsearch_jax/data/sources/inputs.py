"""The images that `predict` reads."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from medsearch_jax.data.formats.readers import list_source_files, split_suffix
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.options import DEFAULTS, DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources.demo import list_demo
from medsearch_jax.data.sources.directories import get_unmasked_files
from medsearch_jax.data.sources.discovery import scan_directory
from medsearch_jax.data.sources.dispatch import MANIFEST_SUFFIXES, get_existing_path, reject_options
from medsearch_jax.data.sources.index import SampleRef, raise_validation_errors
from medsearch_jax.data.sources.manifest import list_manifest_images
from medsearch_jax.data.sources.names import count_shared_levels
from medsearch_jax.data.sources.npz import list_npz_images
from medsearch_jax.data.sources.pairing import pair_files
from medsearch_jax.data.sources.table import read_table
from medsearch_jax.data.sources.tfds import list_tfds
from medsearch_jax.errors import UserError

_DIRECTORY_OPTIONS = {"image_pattern", "mask_pattern"}
_MANIFEST_OPTIONS = {"image_column", "image_root"}


@dataclass(frozen=True, eq=False)
class Input:
    """One image or volume to predict.

    Attributes:
        name: as the source calls it.
        stem: where its output goes: a relative path without suffix, unique among the source's inputs.
        protected: the real paths of all the source's files, which no output may replace.
        ignored_files: the number of the source's files that are no input, by reason.
    """

    name: str
    stem: str
    entry: SampleRef = field(repr=False)
    schema: DataSchema = field(repr=False)
    protected: frozenset[str] = field(repr=False)
    ignored_files: Mapping[str, int] = field(repr=False)

    def read(self) -> Sample:
        """Decodes the image, and refuses it by name if it is corrupt or cannot suit the model."""
        try:
            scan = self.entry.read()
            self.schema.check(scan)
        except UserError as error:
            raise UserError(f"{self.name}: {error}.") from error
        return scan


def find_inputs(source: str | os.PathLike[str], schema: DataSchema, options: DataOptions = DEFAULTS) -> list[Input]:
    """Lists the images to predict. No labels are needed, and a DICOM series is one input.

    Args:
        source: a file, a directory, a manifest, an .npz file, "tfds:NAME" or "demo".
        schema: the model's.
        options: `image_pattern` and `mask_pattern` apply to a directory, `image_column` and `image_root` to a
            manifest.
    """
    source = os.fspath(source)
    reject_options(
        options,
        options.get_changed_names() - _DIRECTORY_OPTIONS - _MANIFEST_OPTIONS,
        "it does not select the images to predict",
    )
    path = Path(source) if source == "demo" or source.startswith("tfds:") else get_existing_path(source)
    is_directory, is_manifest = path.is_dir() and source != "demo", path.suffix.lower() in MANIFEST_SUFFIXES
    reject_options(options, () if is_directory else _DIRECTORY_OPTIONS, f"{source} is not a directory")
    reject_options(options, () if is_manifest else _MANIFEST_OPTIONS, f"{source} is not a manifest")
    ignored: Mapping[str, int] = {}
    other_paths: list[str] = []
    if is_directory:
        inventory = scan_directory(path)
        pairing = pair_files(inventory, options, schema.channels)
        raise_validation_errors(source, [f"{name}: {reason}" for name, reason in pairing.problems])
        files, ignored = get_unmasked_files(pairing, keep_orphans=not options.mask_pattern)
        entries: Sequence[SampleRef] = [SampleRef(file.name, file.paths) for file in files]
        stems = [file.stem if len(file.paths) > 1 else _get_stem(file.name) for file in files]
        other_paths = [data_path for file in inventory.files for data_path in list_source_files(file.paths[0])]
    else:
        if is_manifest:
            entries, other_paths = list_manifest_images(read_table(path, options.image_column), options)
        else:
            entries = _list_container(source, path)
        stems = [_get_stem(entry.name) for entry in entries]
    protected = frozenset(map(os.path.realpath, {*other_paths, *(file for entry in entries for file in entry.files)}))
    stems = _make_stems_unique([entry.name for entry in entries], stems)
    return [Input(x.name, stem, x, schema, protected, ignored) for x, stem in zip(entries, stems, strict=True)]


def _list_container(source: str, path: Path) -> Sequence[SampleRef]:
    if source == "demo":
        return list_demo().entries
    if source.startswith("tfds:"):
        return list_tfds(source, DEFAULTS).entries
    return list_npz_images(path) if path.suffix.lower() == ".npz" else [SampleRef(path.name, (str(path),))]


def _get_stem(name: str) -> str:
    return split_suffix(name.rstrip("/").rpartition("/")[2])[0]


def _make_stems_unique(names: list[str], stems: list[str]) -> list[str]:
    """Returns `stems` if they differ; else prefixes the inputs' subdirectories; else appends their suffixes too."""
    if len({stem.casefold() for stem in stems}) == len(stems):
        return stems
    directories = [[p for p in PurePosixPath(name).parent.parts if p.strip("/") not in ("", "..")] for name in names]
    shared = count_shared_levels(directories)
    paths = ["/".join([*directory[shared:], stem]) for directory, stem in zip(directories, stems, strict=True)]
    counts = Counter(path.casefold() for path in paths)
    used, unique = set(counts), []
    for name, path in zip(names, paths, strict=True):
        if counts[path.casefold()] > 1:
            base = path = path + split_suffix(name)[1].replace(".", "_")
            number = 1
            while path.casefold() in used:
                number += 1
                path = f"{base}_{number}"
            used.add(path.casefold())
        unique.append(path)
    return unique
