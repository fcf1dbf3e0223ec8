"""Decides which mask value is the background."""

from collections.abc import Mapping

import numpy as np

from medsearch_jax.data.masks.codes import COLOUR_OFFSET, find_nearest_codes, format_code, format_codes
from medsearch_jax.data.masks.raw import ValueCounts
from medsearch_jax.errors import UserError

_WHITES = (255, 65535)
# Thresholds on one value's fraction of all border pixels.
_MAJORITY, _DOMINANT, _ENTIRE = 0.6, 0.8, 0.99


def find_background(counts: ValueCounts, palette: Mapping[float, int], is_inverted: bool, source: str) -> float:
    """Returns the background's code.

    By convention that is black, or the stored value 0. Where the two differ or are absent, or where white
    surrounds everything else, the value on the masks' borders decides.

    Args:
        palette: each code's palette index, if the masks share a palette.
        is_inverted: whether viewers show the highest value as black.

    Raises:
        UserError: convention and the borders disagree.
    """
    codes = counts.codes
    border_code = float(codes[counts.border.argmax()])
    border_fraction = counts.border.max() / max(counts.border.sum(), 1)
    candidates = {float(code) for code in codes if code == 0 or palette.get(code) == 0}
    if is_inverted and codes[-1] in _WHITES:
        candidates.add(float(codes[-1]))
    if not candidates:
        if border_fraction >= _DOMINANT:
            return border_code
        return float(codes[counts.total.argmax()] if codes[-1] >= COLOUR_OFFSET else codes[0])
    if border_code in candidates and (len(candidates) == 1 or border_fraction >= _MAJORITY):
        return border_code
    is_white = border_code in _WHITES
    if is_white and border_fraction >= _ENTIRE and codes[counts.total.argmax()] == border_code:
        return border_code
    if len(candidates) == 1 and border_fraction < (_DOMINANT if is_white else _ENTIRE):
        return candidates.pop()
    flags = " or ".join(f"--background={format_code(code)}" for code in sorted(candidates | {border_code}))
    raise UserError(
        f"{source}: the masks' background is ambiguous. The value {format_code(border_code)} covers "
        f"{border_fraction:.0%} of their borders, but by convention the background is black or stored as 0. "
        f"Pass {flags}."
    )


def resolve_background(value: float, codes: np.ndarray, palette: Mapping[float, int], is_blurred: bool) -> float:
    """Returns the code that --background names: a code, or else a palette index."""
    if value in codes:
        return value
    for code, index in palette.items():
        if index == value:
            return code
    if is_blurred:
        return float(codes[find_nearest_codes(np.array([value]), codes)[0]])
    raise UserError(f"--background={format_code(value)} occurs in no mask. Use one of: {format_codes(codes)}.")
