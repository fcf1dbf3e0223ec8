"""Thumbnails of images and masks, as base64 text."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from medsearch_jax.data import DataSchema, Dataset, resize
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.data.preprocessing.pixels import scale_to_longer_side
from medsearch_jax.metrics.distance import find_boundary

LONGER_SIDE = 176
# Okabe and Ito's colorblind-safe palette, and two more colors.
COLORS = ("#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#c9b900", "#8a6fd1", "#8c6d4f")
_FILL_ALPHA = 85


def get_thumbnail_size(dataset: Dataset, row: int) -> tuple[int, int]:
    """Returns the height and width of a row's thumbnails."""
    return scale_to_longer_side(dataset.image(row).shape[:2], LONGER_SIDE)


def encode_image(dataset: Dataset, row: int) -> str:
    """Returns a JPEG thumbnail of a row."""
    return encode_pixels(dataset.schema, resize(dataset.image(row), get_thumbnail_size(dataset, row)))


def encode_pixels(schema: DataSchema, pixels: np.ndarray) -> str:
    """Returns a JPEG of [height, width, channels] in the network's intensity range: RGB, or the first channel."""
    channels = range(3 if schema.channels == 3 else 1)
    planes = [np.interp(pixels[..., c], (schema.low[c], schema.high[c]), (0, 255)) for c in channels]
    scaled = np.dstack(planes) if len(planes) == 3 else planes[0]
    return _encode_base64(Image.fromarray(scaled.round().astype(np.uint8)), "JPEG", quality=80)


def encode_mask(mask: np.ndarray) -> str:
    """Returns a PNG overlay of [height, width] class indices: translucent, with an opaque boundary.

    Class 1 has the first of `COLORS`. Background and ignored pixels are transparent.
    """
    palette_indices = (mask - 1) % len(COLORS) + 1 + len(COLORS) * find_boundary(mask)
    image = Image.fromarray(np.where((mask > 0) & (mask != IGNORE_INDEX), palette_indices, 0).astype(np.uint8))
    image.putpalette([level for color in ("#000", *COLORS * 2) for level in ImageColor.getrgb(color)])
    return _encode_base64(image, "PNG", transparency=bytes([0] + [_FILL_ALPHA] * len(COLORS) + [255] * len(COLORS)))


def _encode_base64(image: Image.Image, image_format: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return base64.b64encode(buffer.getvalue()).decode()
