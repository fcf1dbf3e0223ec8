import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from medsearch_jax.data import DataOptions, cache, load
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.errors import UserError
from tests.data.volumes import write_volume


@pytest.fixture
def data_directory(tmp_path, save, noise, disc):
    for i in range(6):
        save(f"data/images/{i}.bmp", noise(16, 16, 3) if i == 2 else noise())
        save(f"data/masks/{i}.bmp", disc())
    return tmp_path / "data"


def assert_same(first, second):
    assert (first.fingerprint, first.schema, first.notes) == (second.fingerprint, second.schema, second.notes)
    np.testing.assert_array_equal(first.pixels, second.pixels)
    np.testing.assert_array_equal(first.masks, second.masks)
    np.testing.assert_array_equal(first.native_mask(4), second.native_mask(4))


def test_a_moved_cache_opens_without_decoding(tmp_path, data_directory, monkeypatch):
    options = DataOptions(image_size=8)
    before = set(tmp_path.rglob("*"))
    plain = load(data_directory, options)
    assert set(tmp_path.rglob("*")) == before
    assert_same(load(data_directory, options, cache_dir=tmp_path / "cache"), plain)
    shutil.copytree(tmp_path / "cache", tmp_path / "moved")
    monkeypatch.setattr(cache, "decode", None)
    assert_same(load(data_directory.rename(tmp_path / "renamed"), options, cache_dir=tmp_path / "moved"), plain)


@pytest.mark.parametrize("name", ["images/1.bmp", "masks/1.bmp"])
def test_a_changed_file_is_detected_even_with_its_old_size_and_time(tmp_path, data_directory, save, noise, disc, name):
    old, status = load(data_directory, cache_dir=tmp_path / "cache"), (data_directory / name).stat()
    save(f"data/{name}", disc() if "masks" in name else noise())
    os.utime(data_directory / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = load(data_directory, cache_dir=tmp_path / "cache")
    assert new.fingerprint != old.fingerprint
    assert_same(new, load(data_directory))
    assert len(list((tmp_path / "cache").glob("decoded-*"))) == 1


@pytest.mark.parametrize("name", ["pixels.bin", "index.npz", "decoded.json"])
def test_a_corrupt_cache_is_decoded_again(tmp_path, data_directory, name):
    load(data_directory, cache_dir=tmp_path / "cache")
    os.truncate(next((tmp_path / "cache").rglob(name)), 20)
    assert_same(load(data_directory, cache_dir=tmp_path / "cache"), load(data_directory))


def test_a_killed_process_leaves_nothing_that_is_trusted(tmp_path, data_directory):
    program = (
        "import os, sys; from medsearch_jax.data import load\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "load(sys.argv[1], cache_dir=sys.argv[2])"
    )
    assert subprocess.run([sys.executable, "-c", program, data_directory, tmp_path / "cache"]).returncode == -9
    assert not list((tmp_path / "cache").glob("decoded-*"))
    assert_same(load(data_directory, cache_dir=tmp_path / "cache"), load(data_directory))
    assert sum(path.is_dir() for path in (tmp_path / "cache").iterdir()) == 1


def test_a_cache_that_cannot_be_written_is_named(data_directory):
    with pytest.raises(UserError, match="--cache_dir"):
        load(data_directory, cache_dir=data_directory / "images/0.bmp")


def test_hashes_ignore_options_and_containers(data_directory, save):
    data = load(data_directory)
    np.testing.assert_array_equal(
        load(data_directory, DataOptions(image_size=8, intensity="per_scan")).hashes, data.hashes
    )
    (data_directory / "images/0.bmp").unlink()
    save("data/images/0.tif", data.image(0))
    assert load(data_directory).fingerprint == data.fingerprint


@pytest.mark.parametrize("options", [{"ignore_value": 0, "background": 1}, {"classes": "organ=1"}, {"background": 1}])
def test_mask_options_are_part_of_the_key(tmp_path, data_directory, save, disc, options):
    save("data/masks/0.bmp", np.where(np.eye(16), 2, disc()).astype(np.uint8))
    load(data_directory, DataOptions(mask_values="classes"), cache_dir=tmp_path / "cache")
    options = DataOptions(mask_values="classes", **options)
    assert_same(load(data_directory, options, cache_dir=tmp_path / "cache"), load(data_directory, options))


@pytest.mark.parametrize(("name", "changed_name"), [("x", "x/1.dcm"), ("x.mhd", "x.raw")])
def test_every_file_of_a_volume_is_watched(tmp_path, rng, name, changed_name):
    voxels, affine = rng.integers(0, 900, (8, 8, 3), dtype=np.int16), np.diag([-1.0, -1, 3, 1])
    write_volume(tmp_path / name, voxels, affine)
    write_volume(tmp_path / "mask.nii", (voxels > 450).astype(np.uint8), affine)
    sample_index = SampleIndex([SampleRef("x", (str(tmp_path / name),), (str(tmp_path / "mask.nii"),))])
    arguments = sample_index, DataOptions(), None, "x", tmp_path / "cache"
    old_hashes = cache.decode_cached(*arguments).index["hashes"]
    (tmp_path / changed_name).write_bytes((tmp_path / changed_name).read_bytes()[:-2] + b"\xff\x0f")
    assert (cache.decode_cached(*arguments).index["hashes"] != old_hashes).sum() == 1
