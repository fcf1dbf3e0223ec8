"""Builds, checks and writes an ONNX file."""

import os
from pathlib import Path

import onnx

from medsearch_jax.atomic import CHECKSUM_LENGTH, append_checksum, is_user_file, replace_file
from medsearch_jax.errors import UserError, make_overwrite_error
from medsearch_jax.export.check import check_onnx
from medsearch_jax.export.graph import build_onnx
from medsearch_jax.model import Model

# A Protobuf message holds at most 2 GiB.
MAX_PARAMETER_COUNT = 500_000_000


def export_onnx(model: Model, path: str | os.PathLike[str]) -> Path:
    """Writes the model as one ONNX file, after checking that ONNX Runtime gives the same outputs as JAX.

    The graph takes `pixels`, raw float32 [batch, *spatial, channels], and gives `probabilities`
    as `Model.probabilities` does. The batch size is dynamic; for segmentation, so are the spatial sizes.

    Args:
      model: the model to export.
      path: a new file, or an unmodified earlier export.

    Returns:
      `path`.

    Raises:
      UserError: the graph fails its check, or `path` cannot be written. An existing file is then unchanged.
    """
    path = Path(path)
    if model.params > MAX_PARAMETER_COUNT:
        raise UserError(
            f"An ONNX file holds {MAX_PARAMETER_COUNT:,} parameters, not {model.params:,}. Export a smaller model."
        )
    try:
        if is_user_file(path):
            raise make_overwrite_error(path, "Delete it, or give another --out.")
        proto = build_onnx(model)
        check_onnx(model, proto)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, _serialize_with_checksum(proto))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Give another path.") from error
    return path


def _serialize_with_checksum(proto: onnx.ModelProto) -> bytes:
    """Serializes the model with the checksum as its `doc_string`, last: Protobuf takes fields in any order."""
    field_header = onnx.ModelProto(doc_string=" " * CHECKSUM_LENGTH).SerializeToString()[:-CHECKSUM_LENGTH]
    return append_checksum(proto.SerializeToString() + field_header)
