"""One number for any mask value: a grey value is its own code, and a colour is COLOUR_OFFSET + 0xRRGGBB."""

import numpy as np

from medsearch_jax.errors import UserError

COLOUR_OFFSET = 2**40


def encode_colours(colours: np.ndarray) -> np.ndarray:
    """Returns the codes of 8-bit [..., 3] colours. A grey colour gets its grey value."""
    red, green, blue = np.moveaxis(colours.astype(np.int64), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR_OFFSET + (red << 16 | green << 8 | blue))


def decode_colours(codes: np.ndarray) -> np.ndarray:
    """The inverse of `encode_colours`, as float64 [n, 3]."""
    channels = codes.astype(np.int64)[:, None] >> np.array([16, 8, 0]) & 255
    return np.where(codes[:, None] >= COLOUR_OFFSET, channels, codes[:, None]).astype(np.float64)


def find_nearest_codes(codes: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Returns the index of the reference that is closest in colour to each code."""
    colours = decode_colours(codes)
    return np.argmin([np.square(colours - colour).sum(1) for colour in decode_colours(references)], axis=0)


def format_code(code: float) -> str:
    """Returns a code as a number or as #rrggbb."""
    return f"#{int(code) - COLOUR_OFFSET:06x}" if code >= COLOUR_OFFSET else f"{code:g}"


def format_codes(codes: np.ndarray) -> str:
    """Returns the first codes as a comma-separated list."""
    return ", ".join([*map(format_code, codes[:20]), *["..."] * (len(codes) > 20)])


def parse_code(text: object, flag: str) -> float | None:
    """Parses the value of `flag`, a number or #rrggbb. None stays None."""
    if text is None:
        return None
    word = str(text).strip()
    try:
        if word.startswith("#") and len(word) == 7:
            return float(encode_colours(np.frombuffer(bytes.fromhex(word[1:]), np.uint8)))
        return float(word)
    except ValueError:
        raise UserError(f"--{flag} must be a number or a colour such as #ff0000, got {word!r}.") from None
