"""Converts a decoder's exceptions into messages that give a cause and a remedy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from PIL import Image, UnidentifiedImageError

from medsearch_jax.data.formats.sample import MAX_PIXELS
from medsearch_jax.errors import UserError

_DECODER_LOGGERS = tuple(map(logging.getLogger, ("tifffile", "nibabel.global", "pydicom")))
_is_decoding = ContextVar("is_decoding", default=False)


def _is_outside_decoding(record: logging.LogRecord) -> bool:
    return not _is_decoding.get()


@contextmanager
def explain_failure() -> Iterator[None]:
    """Reraises a decoder's exception as a UserError, and drops its log records. The caller adds the file's name."""
    for logger in _DECODER_LOGGERS:
        logger.addFilter(_is_outside_decoding)
    token = _is_decoding.set(True)
    try:
        yield
    except UserError, MemoryError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UserError(f"it is past the limit of {MAX_PIXELS:,} pixels; cut it into tiles") from error
    except PermissionError as error:
        raise UserError("you may not read it; change its permissions") from error
    except UnidentifiedImageError as error:
        raise UserError("it is not the image that its suffix says; replace or rename it") from error
    except Exception as error:  # Decoders raise nearly every type of exception on corrupt files.
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise UserError(f"it cannot be decoded, and may be truncated ({cause}); replace it") from error
    finally:
        _is_decoding.reset(token)
