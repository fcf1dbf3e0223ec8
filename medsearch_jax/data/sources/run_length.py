"""Run-length encoded masks, as Kaggle's competitions store them in a CSV column."""

from dataclasses import dataclass

import numpy as np

from medsearch_jax.errors import UserError


@dataclass(frozen=True, slots=True)
class RunLengthMask:
    """A binary mask that has no size until its image is read.

    Attributes:
        text: space-separated pairs of a start and a length; "" for an empty mask.
        encoding: "columns", "rows" or "offsets"; see `DataOptions.run_length_format`.
    """

    text: str
    encoding: str = "columns"

    def decode(self, height: int, width: int) -> np.ndarray:
        """Returns the mask as [height, width] uint8 of 0 and 1, on the pixel grid that the image file stores."""
        starts, lengths = np.array(self.text.split(), np.int64).reshape(-1, 2).T
        starts = np.cumsum(starts + lengths) - lengths if self.encoding == "offsets" else starts - 1
        if len(starts) and (starts.min() < 0 or (starts + lengths).max() > height * width):
            raise UserError(
                f"its run-length mask covers pixels {starts.min() + 1} to {(starts + lengths).max()}, outside the "
                f"image's 1 to {height * width} ({width}x{height}); check --run_length_format and the image's size"
            )
        changes = np.zeros(height * width + 1, np.int32)
        np.add.at(changes, starts, 1)
        np.add.at(changes, starts + lengths, -1)
        mask = (np.cumsum(changes[:-1], dtype=np.int32) > 0).astype(np.uint8)
        return np.ascontiguousarray(mask.reshape((height, width), order="C" if self.encoding == "rows" else "F"))
