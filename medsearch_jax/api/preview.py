"""Writes the preview grid of `inspect --sheet`."""

import io
from pathlib import Path

from PIL import Image

from medsearch_jax.atomic import append_checksum, is_user_file, replace_file
from medsearch_jax.data import Dataset, render_preview_grid
from medsearch_jax.errors import UserError, make_overwrite_error

# The formats whose decoders ignore a checksum after the image data.
IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PDF")


def check_preview_path(path: Path, source: str) -> None:
    """Raises `UserError` unless a preview at `path` would neither replace a user's file nor join the data `source`."""
    if Image.registered_extensions().get(path.suffix.lower()) not in IMAGE_FORMATS:
        raise UserError(f"--sheet={path} has no supported suffix. Use that of one of: {', '.join(IMAGE_FORMATS)}.")
    if Path(source).is_dir() and path.resolve().is_relative_to(Path(source).resolve()):
        raise UserError(f"--sheet={path} is inside --data={source}, and would be read as data. Give a path outside.")
    if is_user_file(path):
        raise make_overwrite_error(path, "Give another --sheet.")


def write_preview(dataset: Dataset, path: Path) -> None:
    """Writes sample images of `dataset`, with their masks or labels, to the image file `path`."""
    check_preview_path(path, dataset.source)
    buffer = io.BytesIO()
    render_preview_grid(dataset).save(buffer, Image.registered_extensions()[path.suffix.lower()])
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, append_checksum(buffer.getvalue()))
