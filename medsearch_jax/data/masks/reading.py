"""Reads a sample's mask files onto its image's grid, and merges them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medsearch_jax.data.formats.alignment import align_to_image
from medsearch_jax.data.formats.provenance import is_prediction
from medsearch_jax.data.formats.readers import read_file
from medsearch_jax.data.formats.sample import Sample, check_finite, is_grey
from medsearch_jax.data.masks.codes import decode_colours, encode_colours
from medsearch_jax.data.masks.raw import RawMask, tabulate_mask
from medsearch_jax.data.sources.index import SampleRef
from medsearch_jax.errors import UserError

_WHITE = 255
_MAX_SHARP_VALUES = 16
_JPEG_NOISE = 32


class SpecialValues(NamedTuple):
    """The codes or palette indices that the user or the source declares; None if undeclared."""

    background: float | None = None
    ignore_value: float | None = None


class _MaskLayer(NamedTuple):
    """One file's [slices, height, width] codes, and the palette index of each code."""

    codes: np.ndarray
    palette: dict[float, int]
    is_lossy: bool
    is_inverted: bool


def read_mask(entry: SampleRef, image: Sample, standardized: Sample, special: SpecialValues) -> RawMask:
    """Reads an entry's mask.

    Args:
        image: the entry's image as read.
        standardized: the image in the orientation that the mask is returned in.
    """
    layers = _read_layers(entry, image)
    if entry.mask_labels:
        layer, ignore_value = _paint_classes(layers, entry.mask_labels, special), np.iinfo(np.uint16).max
    else:
        layer, ignore_value = _merge_layers(layers, special.background), None
    codes = layer.codes
    if image.geometry and standardized.geometry and image.geometry is not standardized.geometry:
        codes = standardized.geometry.from_file_layout(image.geometry.to_file_layout(codes))
    return tabulate_mask(codes, layer.palette, ignore_value or special.ignore_value, layer.is_lossy, layer.is_inverted)


def _read_layers(entry: SampleRef, image: Sample) -> Iterator[_MaskLayer]:
    if callable(entry.masks):
        yield _convert_to_layer(entry.masks(), image)
        return
    for item in entry.masks:
        if not isinstance(item, str):
            shape = image.geometry.file_shape if image.geometry and image.file_format == "dicom" else image.pixels.shape
            yield _convert_to_layer(Sample(item.decode(shape[1], shape[2])[None, ..., None]), image)
            continue
        try:
            if is_prediction(item):
                raise UserError("it is a prediction of medsearch, not ground truth; remove it or correct it")
            yield _convert_to_layer(read_file(item), image)
        except UserError as error:
            raise UserError(f"mask {os.sep.join(item.split(os.sep)[-2:])}: {error}") from error


def _convert_to_layer(mask: Sample, image: Sample) -> _MaskLayer:
    """An inverting lookup table only changes how a mask is displayed, so its stored values are taken."""
    check_finite(mask.pixels)
    if mask.pixels.dtype == bool:
        mask = replace(mask, pixels=mask.pixels.astype(np.uint8))
    pixels, is_inverted = align_to_image(mask, image, role="mask"), mask.inversion_sum is not None
    if mask.inversion_sum is not None:
        pixels = mask.inversion_sum - pixels
    if mask.palette is not None:
        used_indices = np.flatnonzero(np.bincount(pixels.reshape(-1)))
        palette_codes = encode_colours(mask.palette)
        used_codes = palette_codes[used_indices]
        is_inverted = len(palette_codes) == 256 and np.array_equal(palette_codes, np.arange(256)[::-1])
        if not is_inverted and len(set(used_codes)) == len(used_codes):  # Else only the indices identify classes.
            palette = dict(zip(used_codes.tolist(), used_indices.tolist(), strict=True))
            return _MaskLayer(palette_codes[pixels[..., 0]], palette, False, False)
    if mask.alpha or mask.alpha_tag_ignored:
        pixels = _remove_alpha(pixels)
    if pixels.shape[-1] == 1 or is_grey(pixels):
        codes = _encode_grey(pixels[..., 0], mask.quantization_step)
    elif pixels.shape[-1] == 3 and pixels.dtype == np.uint8:
        codes = encode_colours(pixels)
    else:
        raise UserError(f"it has {pixels.shape[-1]} {pixels.dtype} channels; save one channel of class ids")
    return _MaskLayer(codes, {}, mask.is_lossy, is_inverted)


def _encode_grey(values: np.ndarray, quantization_step: float) -> np.ndarray:
    """Integers that were stored through a scale factor are off by up to half its step."""
    if values.dtype == np.uint8:
        return values
    if 0 < quantization_step < 1 and np.abs(values - np.rint(values)).max() <= 0.501 * quantization_step:
        values = np.rint(values)
    if values.min() >= 0 and values.max() <= 255 and np.array_equal(small_values := values.astype(np.uint8), values):
        return small_values
    return np.round(values.astype(np.float64), 3) + 0.0 if values.dtype.kind == "f" else values


def _remove_alpha(pixels: np.ndarray) -> np.ndarray:
    """Transparent pixels are background. If there is only one colour, the opacity is the mask."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() < alpha.max() and (colour == colour[0, 0, 0]).all():
        return alpha
    return colour if not alpha.any() and colour.min() < colour.max() else np.where(alpha > 0, colour, 0)


def _find_layer_background(layer: _MaskLayer, declared: float | None) -> float:
    """The declared background; else a palette's first colour or white if it fills the border; else 0."""
    code_by_index = {index: code for code, index in layer.palette.items()}
    if declared is not None:
        return code_by_index.get(int(declared), declared) if declared not in layer.palette else declared
    border = np.concatenate([layer.codes[:, [0, -1]].ravel(), layer.codes[..., [0, -1]].ravel()])
    if np.mean(np.abs(border.astype(np.float64) - _WHITE) <= _JPEG_NOISE * layer.is_lossy) > 0.99:
        return _WHITE
    return 0 if 0 in layer.palette else code_by_index.get(0, 0)


def _merge_layers(layers: Iterator[_MaskLayer], background: float | None) -> _MaskLayer:
    """Each pixel takes its highest value other than the background."""
    merged, merged_background = next(layers), None
    for layer in layers:
        if merged_background is None:
            merged_background = _find_layer_background(merged, background)
        codes = np.maximum(merged.codes, layer.codes)
        if merged_background:
            codes = np.where(codes == merged_background, np.minimum(merged.codes, layer.codes), codes)
        merged = merged._replace(
            codes=codes, palette=merged.palette | layer.palette, is_lossy=merged.is_lossy or layer.is_lossy
        )
    return merged


def _paint_classes(layers: Iterator[_MaskLayer], labels: tuple[int, ...], special: SpecialValues) -> _MaskLayer:
    """Combines one binary file for each label. A smaller structure lies on a larger one, as a tumour on its organ."""
    ignored_code = np.iinfo(np.uint16).max
    regions: list[tuple[int, int, np.ndarray]] = []
    for layer, label in zip(layers, labels, strict=True):
        is_foreground = _find_foreground(layer, _find_layer_background(layer, special.background))
        regions.append((int(np.count_nonzero(is_foreground)), label, np.packbits(is_foreground)))
        if special.ignore_value is not None:
            regions.append((-1, ignored_code, np.packbits(layer.codes == special.ignore_value)))
    codes = np.zeros(layer.codes.shape, np.uint8 if special.ignore_value is None else np.uint16)
    for _, label, bits in sorted(regions, key=lambda region: -region[0]):
        codes[np.unpackbits(bits, count=codes.size).view(bool).reshape(codes.shape)] = label
    return _MaskLayer(codes, {}, False, False)


def _find_foreground(layer: _MaskLayer, background: float) -> np.ndarray:
    """Blurred edges are cut halfway between the background and the value farthest from it."""
    codes = np.unique(layer.codes)
    if not layer.is_lossy and not (len(codes) > _MAX_SHARP_VALUES and codes[-1] >= _WHITE):
        return layer.codes != background
    distances = np.abs(decode_colours(codes) - decode_colours(np.array([background]))).max(1)
    return np.isin(layer.codes, codes[distances > max(distances.max() / 2, _JPEG_NOISE)])
