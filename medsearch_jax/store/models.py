"""Saved models: a self-contained directory, with no pickle and no patient information."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from medsearch_jax.data import DataSchema
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome, InvalidGenome, from_json, to_json
from medsearch_jax.model import Model, check_variables, make_variable_template
from medsearch_jax.store.arrays import load_arrays, save_arrays
from medsearch_jax.store.files import make_corruption_error, read_json, replace_directory, write_json

VERSION = 2
# A model directory's entries, by format version.
ENTRY_NAMES = {
    1: {"model.json", "genome.json", "weights", "trained_on.bin"},
    2: {"model.json", "genome.json", "weights", "trained_on.bin", "perceptual_hashes.bin"},
}
IGNORED_FILENAMES = {".DS_Store", "Thumbs.db"}  # File browsers create these.


def save_model(model: Model, path: str | os.PathLike[str]) -> Path:
    """Writes a model atomically, and returns `path`.

    Args:
      model: the model.
      path: a new or empty directory, or one that holds only an earlier model.

    Raises:
      UserError: `path` holds anything else, or the disk is full.
    """
    require_replaceable(Path(path))
    genome_record = to_json(model.genome)
    record = {
        "coding": model.schema.to_json(),
        "size": list(model.size),
        "thresholds": [float(threshold) for threshold in model.thresholds],
        "perceptual_hash_shape": list(model.perceptual_hashes.shape),
    }
    blobs = {
        "trained_on.bin": model.trained_on.astype("<u8").tobytes(),
        "perceptual_hashes.bin": model.perceptual_hashes.tobytes(),
    }
    with replace_directory(Path(path).resolve()) as temporary_path:
        save_arrays(temporary_path / "weights", {name: nodes for name, nodes in model.variables.items() if nodes})
        for name, blob in blobs.items():
            (temporary_path / name).write_bytes(blob)
        write_json(temporary_path / "genome.json", genome_record)
        checksums = _compute_checksums(record, genome_record, model.variables, blobs)
        write_json(temporary_path / "model.json", {"version": VERSION, **record, "checksums": checksums})
    return Path(path)


def require_replaceable(directory: Path) -> None:
    """Raises `UserError` if `directory` holds anything but one complete model, since saving would delete it."""
    if directory.is_file():
        raise UserError(f"{directory} is a file, and is kept. Move it, or save the model to a new directory.")
    names = {entry.name for entry in directory.glob("*")} - IGNORED_FILENAMES
    if names and names not in ENTRY_NAMES.values():
        path = directory / min(names - ENTRY_NAMES[VERSION] or names)
        raise UserError(f"{path} is not part of a complete model, and saving one there would delete it. Move it away.")


def load_model(path: str | os.PathLike[str]) -> Model:
    """Reads a saved model of any format version, such as a workdir's `best`.

    Raises:
      UserError: the model is incomplete, fails a checksum, or is from a newer release.
    """
    directory = Path(path)
    if not (directory / "model.json").exists():
        raise UserError(f"{directory} is no saved model: it has no model.json. Give a directory such as WORKDIR/best.")
    record = read_json(directory / "model.json", VERSION, ("checksums",))
    names, stored_checksums = ENTRY_NAMES[record.pop("version")], record.pop("checksums")
    if missing_names := sorted(name for name in names if not (directory / name).exists()):
        raise UserError(f"{directory} is incomplete: it lacks {' and '.join(missing_names)}. Copy the whole directory.")
    genome = load_genome(directory / "genome.json")
    template = make_variable_template(genome)
    variables = template | load_arrays(directory / "weights", {key: nodes for key, nodes in template.items() if nodes})
    blobs = {name: (directory / name).read_bytes() for name in sorted(names) if name.endswith(".bin")}
    for name, checksum in _compute_checksums(record, read_json(directory / "genome.json"), variables, blobs).items():
        if not isinstance(stored_checksums, dict) or stored_checksums.get(name) != checksum:
            raise make_corruption_error(directory / name, "it fails its checksum")
    check_variables(genome, variables)
    perceptual_hashes = np.frombuffer(blobs.get("perceptual_hashes.bin", b""), np.uint8)  # Version 1 has none.
    return Model(
        genome=genome,
        variables=variables,
        schema=DataSchema.from_json(record["coding"]),
        size=tuple(record["size"]),
        thresholds=tuple(record["thresholds"]),
        trained_on=np.frombuffer(blobs["trained_on.bin"], "<u8"),
        perceptual_hashes=perceptual_hashes.reshape(record.get("perceptual_hash_shape", (0, 0))),
    )


def load_genome(path: Path) -> Genome:
    """Reads a genome.json."""
    if not path.is_file():
        raise UserError(f"{path} is no file. Give a genome's .json file, such as WORKDIR/best/genome.json.")
    try:
        return from_json(read_json(path))
    except InvalidGenome as error:
        raise InvalidGenome(f"{path}: {error}") from None


def _compute_checksums(
    record: dict[str, Any], genome_record: dict[str, Any], variables: Any, blobs: dict[str, bytes]
) -> dict[str, str]:
    contents = {
        "model.json": json.dumps(record, sort_keys=True).encode(),
        "genome.json": json.dumps(genome_record, sort_keys=True).encode(),
        "weights": b"".join(np.asarray(leaf, "<f4").tobytes() for leaf in jax.tree.leaves(variables)),
    }
    return {name: hashlib.sha256(content).hexdigest() for name, content in (contents | blobs).items()}
