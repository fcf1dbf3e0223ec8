import numpy as np
import pytest
from scipy import ndimage

from medsearch_jax.data import DataOptions, from_arrays, match_perceptual_hashes
from medsearch_jax.data.splits import duplicates
from medsearch_jax.data.splits.groups import label_components
from medsearch_jax.errors import UserError


def make_scan_slices(rng, count):
    """Slices that change slowly, as a scan's do."""
    return ndimage.gaussian_filter(rng.normal(size=(count, 32, 32)), (4, 1, 1))


def spans_splits(ids, split):
    used = split != "unused"
    return len(set(zip(ids[used], split[used], strict=True))) > len(set(ids[used]))


@pytest.mark.parametrize("seed", range(12))
def test_splits_and_folds_keep_patients_and_copies_together(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(40, 120))
    patients, image_ids = rng.integers(count // 2, size=count), np.arange(count)
    image_ids[rng.integers(count, size=4)] = rng.integers(count, size=4)
    images = rng.integers(0, 250, (count, 12, 12), dtype=np.uint8)[image_ids]
    images += rng.integers(0, 2, (count, 1, 1), dtype=np.uint8)
    data = from_arrays(images, labels=rng.integers(3, size=count), patients=patients)
    folds = data.folds(3)
    for part in (data, *folds):
        assert set(part.split) == {"train", "val", "test"}
        assert not spans_splits(patients, part.split) and not spans_splits(image_ids, part.split)
        assert part.near_copies == {"val": 0, "test": 0}
        np.testing.assert_array_equal(part.indices("test"), data.indices("test"))
    np.testing.assert_array_equal(sum(fold.split == "val" for fold in folds), data.split != "test")


def test_the_split_is_stratified_and_seeded(noise):
    images, labels = noise(200, 8, 8), np.repeat([0, 1, 2], [167, 30, 3])
    data = from_arrays(images, labels=labels)
    assert [data.labels[data.indices(name)].sum(0).tolist() for name in ("train", "val", "test")] == [
        [117, 21, 1],
        [17, 3, 1],
        [33, 6, 1],
    ]
    assert from_arrays(images, labels=labels).fingerprint == data.fingerprint
    assert from_arrays(images, labels=labels, options=DataOptions(split_seed=1)).fingerprint != data.fingerprint


def test_val_is_a_tenth_of_train_and_no_test_is_invented(noise):
    data = from_arrays(noise(40, 8, 8), labels=np.arange(40) % 2, split=["train"] * 40)
    assert data.summary()["counts"] == {"train": 36, "val": 4, "test": 0}


def test_leaks_in_a_given_split_are_left_out_or_counted(noise):
    images = noise(8, 16, 16) // 2
    images[1], images[2] = images[7], images[6] + 1
    split = ["train"] * 5 + ["val", "test", "test"]
    data = from_arrays(images, labels=np.arange(8) % 2, split=split, patients=[5, 1, 2, 3, 4, 5, 6, 7])
    assert data.split.tolist() == ["unused", "unused", *split[2:]]
    assert data.near_copies == {"val": 0, "test": 1}
    assert sum("Left out 1 train image" in note for note in data.notes) == 2


def test_normalisation_sees_only_train(noise):
    images, split = noise(6, 16, 16), ["train"] * 4 + ["val", "test"]
    changed = np.concatenate([images[:4], images[4:] // 9])
    first, second = (from_arrays(x, labels=np.arange(6) % 2, split=split).schema for x in (images, changed))
    assert first == second


def test_shuffled_slices_are_grouped_into_their_scans(rng):
    order = rng.permutation(100)
    images = np.concatenate([make_scan_slices(rng, 20) for _ in range(5)])[order]
    data = from_arrays(images, masks=images > 0)
    assert len(set(data.groups)) == 5 and not spans_splits(order // 20, data.split)


@pytest.mark.parametrize("as_volume", [False, True])
def test_one_scan_is_cut_into_blocks_with_gaps(rng, as_volume):
    slices = make_scan_slices(rng, 100)[..., None]
    images = slices[None] if as_volume else slices
    data = from_arrays(images, masks=images > 0)
    assert any("contiguous blocks" in note for note in data.notes)
    assert 55 <= len(data.indices("train")) <= 70 and len(data.split_rows()) == 100
    for part in (data, *data.folds(3)):
        train, held = part.indices("train"), np.flatnonzero(np.isin(part.split, ("val", "test")))
        assert np.abs(train[:, None] - held).min() > 2


def test_one_scan_in_shuffled_files_is_put_in_order_first(rng):
    order = rng.permutation(100)
    images = make_scan_slices(rng, 100)[order]
    data = from_arrays(images, masks=images > 0)
    assert data.near_copies == {"val": 0, "test": 0} and len(data.indices("train")) >= 50
    assert np.abs(order[data.indices("train"), None] - order[data.indices("test")]).min() > 2


def test_empty_slices_do_not_join_patients(noise):
    images = noise(40, 16, 16)
    images[::4] = 0
    data = from_arrays(images, masks=images > 99, patients=np.arange(40) // 4)
    assert len(set(data.groups)) == 10


def test_classes_of_look_alikes_are_still_all_trained_on(rng):
    labels = np.arange(90) % 3
    images = rng.random((3, 16, 16))[labels] + rng.normal(0, 0.01, (90, 16, 16))
    data = from_arrays(images, labels=labels)
    assert all(data.labels[data.indices(name)].any(0).all() for name in ("train", "val", "test"))


def test_two_images_cannot_be_split(noise):
    with pytest.raises(UserError, match="2 images cannot fill"):
        from_arrays(noise(2, 8, 8), labels=[0, 1])


def test_hashing_finds_the_near_duplicates_of_a_large_set(rng, monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_EXHAUSTIVE_COUNT", 1000)
    originals = rng.integers(30, 220, (1500, 32, 32))
    thumbnails = np.concatenate([originals, originals + rng.integers(-12, 13, originals.shape)])
    pairs = duplicates.find_near_pairs(duplicates.compute_perceptual_hashes(thumbnails.astype(np.uint8)))
    assert (pairs[:, 1] - pairs[:, 0] == 1500).all() and len(pairs) >= 1490


def test_a_shared_field_of_view_makes_no_near_duplicates(rng):
    rows, columns = np.mgrid[:128, :128]
    field = np.hypot(rows - 64, columns - 64) <= 60
    texture = ndimage.gaussian_filter(rng.normal(size=(20, 128, 128)), (0, 2, 2))
    images = field * (150 + 40 * texture)
    images[19] = images[0] + field * rng.normal(0, 2, field.shape)
    data = from_arrays(images.astype(np.uint8), labels=np.arange(20) % 2, split=["train"] * 10 + ["test"] * 10)
    assert data.sample_groups.near_pairs.tolist() == [[0, 19]]


@pytest.mark.parametrize("max_exhaustive_count", [6000, 100])
def test_stored_hashes_match_only_near_duplicates(rng, monkeypatch, max_exhaustive_count):
    monkeypatch.setattr(duplicates, "_MAX_EXHAUSTIVE_COUNT", max_exhaustive_count)
    thumbnails = rng.integers(30, 220, (1500, 32, 32), np.uint8)
    thumbnails[1000:1200] = thumbnails[:200] + rng.integers(0, 25, (200, 32, 32), np.uint8)
    thumbnails[[999, 1499]] = 0
    hashes = duplicates.compute_perceptual_hashes(thumbnails)
    assert match_perceptual_hashes(hashes[1000:], hashes[:1000]).tolist() == [True] * 200 + [False] * 300
    assert not match_perceptual_hashes(hashes, np.zeros((0, 0), np.uint8)).any()


def test_the_stored_hash_format_is_stable():
    pattern = (np.arange(1024).reshape(1, 32, 32) ** 2 % 251).astype(np.uint8)
    assert duplicates.compute_perceptual_hashes(pattern)[0, :8].tobytes().hex() == "9690878bb738cffb"


def test_components_are_numbered_by_their_first_rows():
    assert label_components(6, np.array([[5, 1], [4, 0], [3, 5]])).tolist() == [0, 1, 2, 1, 0, 1]
