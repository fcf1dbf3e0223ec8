import numpy as np
import pytest
import tifffile
from PIL import Image


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def noise(rng):
    """Makes 8-bit images that are no copies of each other."""
    return lambda *shape: rng.integers(0, 256, shape or (16, 16), dtype=np.uint8)


@pytest.fixture
def save(tmp_path, noise):
    """Writes an array, a Pillow image or fresh noise under tmp_path, in the format of the name's suffix."""

    def write(name, content=None, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = noise() if content is None else content
        if isinstance(content, Image.Image):
            content.save(path, **options)
        elif path.suffix == ".tif":
            tifffile.imwrite(path, content, **options)
        else:
            Image.fromarray(content).save(path, **options)
        return path

    return write


@pytest.fixture
def disc(rng):
    """Makes boolean masks of one disc, somewhere."""

    def make_disc(side=16):
        row, column = rng.uniform(0.35, 0.65, 2) * side
        rows, columns = np.ogrid[:side, :side]
        return np.hypot(rows - row, columns - column) < side / 4

    return make_disc
