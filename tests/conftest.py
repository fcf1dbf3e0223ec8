import os
from pathlib import Path

import pytest

from tests.fixtures import generated

# XLA executables stay out of the user's home, in a directory that git ignores. Subprocesses share it.
os.environ["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or str(Path(__file__).parents[1] / ".compile_cache")


@pytest.fixture(scope="session")
def shared_data():
    """The real data sets, which are not part of the repository."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is absent")
    return directory


@pytest.fixture(scope="session")
def tiny_masks(tmp_path_factory):
    """A manifest of 40 images of 16 px with a disc to outline: 24 train, 8 val and 8 test."""
    return generated.write_masks(tmp_path_factory.mktemp("tiny_masks"))


@pytest.fixture(scope="session")
def tiny_labels(tmp_path_factory):
    """A manifest of 40 images of 16 px, `clear` or `lesion`: 24 train, 8 val and 8 test."""
    return generated.write_labels(tmp_path_factory.mktemp("tiny_labels"))


def _train_tiny_network(directory, data, segmentation):
    from tests.fixtures import harness

    genome = harness.write_genome_file(directory, segmentation)
    harness.run_medsearch("train", data=data, workdir=directory / "run", genome=genome, epochs=20)
    return directory / "run"


@pytest.fixture(scope="session")
def segmentation_run(tmp_path_factory, tiny_masks):
    """The finished workdir of a tiny network trained on `tiny_masks`. Copy it before changing it."""
    return _train_tiny_network(tmp_path_factory.mktemp("segmentation_run"), tiny_masks, True)


@pytest.fixture(scope="session")
def classification_run(tmp_path_factory, tiny_labels):
    """The same, on `tiny_labels`."""
    return _train_tiny_network(tmp_path_factory.mktemp("classification_run"), tiny_labels, False)
