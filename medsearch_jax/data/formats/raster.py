"""PNG, JPEG, BMP, GIF and WebP files."""

from typing import IO, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from medsearch_jax.data.formats.sample import Sample, check_size
from medsearch_jax.errors import UserError


def read_picture(source: str | BinaryIO) -> Sample:
    """Reads a path or a stream with Pillow, and applies its EXIF orientation."""
    with Image.open(source, formats=("PNG", "JPEG", "BMP", "GIF", "WEBP")) as file:
        check_size(1, file.height, file.width, 1)
        if file.format == "PNG" and file.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B"):
            assert file.fp is not None
            return _read_16_bit_colour_png(file.fp)
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise UserError("it is an animation; save its frames as a TIFF stack or one file each")
        ImageOps.exif_transpose(file, in_place=True)
        image = file.convert("RGB") if file.mode in ("CMYK", "YCbCr") else file
        pixels = np.atleast_3d(np.asarray(image))[None]
        if image.mode != "P":
            return Sample(pixels, alpha=image.mode in ("LA", "RGBA"), is_lossy=file.format in ("JPEG", "MPO"))
        colours = np.array(image.getpalette("RGB"), np.uint8).reshape(-1, 3)
        return Sample(pixels, palette=np.pad(colours, ((0, 256 - len(colours)), (0, 0))))


def _read_16_bit_colour_png(file: IO[bytes]) -> Sample:
    """Pillow keeps only the high byte of 16-bit colour."""
    import imagecodecs

    file.seek(0)
    pixels = imagecodecs.png_decode(file.read())
    return Sample(pixels[None], alpha=pixels.shape[-1] in (2, 4))
