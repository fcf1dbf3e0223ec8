"""A preview grid: sample images with their masks or labels, for visual inspection."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw

from medsearch_jax.data.dataset import Dataset, get_strata
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.data.preprocessing.pixels import resize, resize_nearest, scale_to_longer_side

_TILE_SIDE, _CAPTION_HEIGHT, _COLUMN_COUNT, _IMAGE_COUNT = 192, 30, 6, 24
_BACKGROUND = (24, 24, 24)


def render_preview_grid(dataset: Dataset) -> Image.Image:
    """Returns an RGB grid of up to 24 images as the network sees them, with their masks or labels."""
    rows = _select_rows(dataset)
    width, height = _TILE_SIDE + 4, _TILE_SIDE + _CAPTION_HEIGHT
    grid = Image.new("RGB", (_COLUMN_COUNT * width, -(-len(rows) // _COLUMN_COUNT) * height), _BACKGROUND)
    for index, row in enumerate(rows):
        cell = Image.new("RGB", (_TILE_SIDE, height), _BACKGROUND)
        cell.paste(Image.fromarray(_render_tile(dataset, row)))
        caption = str(dataset.split[row])
        if dataset.labels is not None:
            names = [dataset.schema.classes[k] for k in np.flatnonzero(dataset.labels[row] == 1)]
            caption += f": {', '.join(names) or 'no finding'}"
        ImageDraw.Draw(cell).text((2, _TILE_SIDE), f"{dataset.names[row][-32:]}\n{caption}", spacing=2)
        grid.paste(cell, (index % _COLUMN_COUNT * width + 2, index // _COLUMN_COUNT * height))
    return grid


def _select_rows(dataset: Dataset) -> list[int]:
    """Returns evenly spaced rows, and at least one of each class."""
    spread = np.linspace(0, len(dataset) - 1, _IMAGE_COUNT).astype(int)
    strata = get_strata(dataset.labels, dataset.decoded)
    firsts = strata.argmax(0)[strata.any(0) & ~strata[spread].any(0)]
    return sorted(list(dict.fromkeys([*firsts.tolist(), *spread.tolist()]))[:_IMAGE_COUNT])


def _render_tile(dataset: Dataset, row: int) -> np.ndarray:
    schema, image = dataset.schema, dataset.image(row)
    size = scale_to_longer_side(image.shape[:2], _TILE_SIDE)
    low, high = np.array(schema.low), np.array(schema.high)
    shown = np.clip((resize(image, size) - low) / (high - low), 0, 1)
    shown = shown if schema.channels == 3 else np.repeat(shown[..., :1], 3, axis=-1)
    if dataset.masks is not None:
        mask = resize_nearest(dataset.mask(row), size)
        colours = np.array([colorsys.hsv_to_rgb((k - 1) * 0.382 % 1, 0.9, 1) for k in range(len(schema.classes))])
        mask = np.where(mask == IGNORE_INDEX, 0, mask)
        shown = np.where(mask[..., None] > 0, 0.65 * shown + 0.35 * colours[mask], shown)
    return np.rint(shown * 255).astype(np.uint8)
