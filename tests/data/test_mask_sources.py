"""Which files and cells are read as an image's masks and channels."""

import json

import nibabel
import numpy as np
import pytest

from medsearch_jax.data import DataOptions, find_inputs, load, write_mask
from medsearch_jax.errors import UserError

IS_LEFT = np.arange(16) < 8


@pytest.fixture
def save_volume(tmp_path):
    def write(name, voxels):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1, 3, 1])), tmp_path / name)

    return write


def test_a_field_of_view_is_not_merged_with_the_annotation(tmp_path, save, disc):
    fields = np.array([disc() for _ in range(6)])
    vessels = fields & (np.arange(16) == 8)
    for i in range(6):
        save(f"images/{i}_dr.JPG")
        save(f"manual1/{i}_dr.png", vessels[i])
        save(f"mask/{i}_dr_mask.png", fields[i])
    with pytest.raises(UserError, match=r"manual1/\*.png, mask/\*_mask.png.*they overlap"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(mask_pattern="manual1/*.png"))
    np.testing.assert_array_equal(data.masks, vessels.ravel())
    assert sum(data.ignored_files.values()) == 6


@pytest.mark.parametrize("suffixes", [("1stHO", "2ndHO"), ("mask_1", "mask_2"), ("manual1", "manual2")])
def test_two_observers_are_merged_only_on_request(tmp_path, save, disc, suffixes):
    first = np.array([disc() for _ in range(6)])
    second = np.roll(first, 1, axis=1)
    for i in range(6):
        save(f"Image_{i}.jpg")
        for suffix, masks in zip(suffixes, (first, second), strict=True):
            save(f"Image_{i}_{suffix}.png", masks[i])
    with pytest.raises(UserError, match=rf"--mask_pattern='\*_{suffixes[0]}.png'"):
        load(tmp_path)
    globs = [f"*_{suffix}.png" for suffix in suffixes]
    for patterns, expected in ((globs[:1], first), (globs[1:], second), (globs, first | second)):
        np.testing.assert_array_equal(load(tmp_path, DataOptions(mask_pattern=patterns)).masks, expected.ravel())


def test_a_file_for_each_organ_is_a_class_each(tmp_path, save, disc):
    expected = np.array([disc() * np.where(IS_LEFT, 1, 2) for _ in range(6)])
    expected[5] *= expected[5] == 1
    for i, classes in enumerate(expected):
        save(f"s{i:04}/ct.png")
        for value, organ in ((1, "spleen"), (2, "liver")):
            if value in classes:
                save(f"s{i:04}/segmentations/{organ}.png", classes == value)
    with pytest.raises(UserError, match=r"liver.png, segmentations/spleen.png.*NAME=GLOB"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(mask_pattern="spleen=spleen.png,liver=liver.png"))
    assert data.schema.classes == ("background", "spleen", "liver")
    np.testing.assert_array_equal(data.masks, expected.ravel())


def test_left_and_right_are_one_annotation(tmp_path, save, disc):
    lungs = np.array([disc() for _ in range(6)])
    for i, mask in enumerate(lungs):
        save(f"CXR_png/{i}.png")
        save(f"ManualMask/leftMask/{i}.png", mask & IS_LEFT)
        save(f"ManualMask/rightMask/{i}.png", mask & ~IS_LEFT)
    np.testing.assert_array_equal(load(tmp_path).masks, lungs.ravel())


def test_predictions_are_neither_truth_nor_inputs(tmp_path, save, disc):
    for i in range(6):
        save(f"images/{i}.png")
        save(f"masks/{i}_mask.png", disc())
    before = load(tmp_path)
    for item in find_inputs(tmp_path, before.schema):
        for directory in ("masks", "output"):
            write_mask(tmp_path / directory, item, item.read(), np.ones((1, 16, 16), np.uint8), before.schema)
    after = load(tmp_path)
    assert (after.fingerprint, after.ignored_files) == (before.fingerprint, {"medsearch prediction": 12})
    inputs = find_inputs(tmp_path, before.schema)
    assert (len(inputs), inputs[0].ignored_files) == (6, {"medsearch prediction": 12, "mask": 6})


@pytest.mark.parametrize(
    ("image", "mask", "patterns"),
    [
        ("Case_{i}/Case_{i}_{s}.nii.gz", "Case_{i}/Case_{i}_seg.nii.gz", ()),
        ("{i:03}/{s}.nii", "{i:03}/mask.nii", ()),
        ("images/c{i}-{s}.nii", "labels/c{i}.nii", ()),
        ("{s}/c{i}.nii", "masks/c{i}.nii", ("t2/*", "t1/*", "flair/*")),
        ("c{i}_{s}_reg.nii", "c{i}_seg.nii", ("*_t2_reg.nii", "*_t1_reg.nii", "*_flair_reg.nii")),
    ],
)
def test_a_file_for_each_sequence_is_a_channel_each(tmp_path, save_volume, rng, image, mask, patterns):
    for i in range(4):
        for offset, sequence in enumerate(("flair", "t1", "t2")):
            save_volume(image.format(i=i, s=sequence), rng.integers(0, 99, (8, 8, 2), np.int16) + 100 * offset)
        save_volume(mask.format(i=i), rng.integers(0, 2, (8, 8, 2), np.uint8))
    data = load(tmp_path, DataOptions(image_pattern=patterns, intensity="fixed"))
    assert (data.schema.task, data.summary()["samples"]) == ("segmentation", 4)
    assert (data.pixels // 100 == [0, 1, 2]).all()
    assert len({item.stem for item in find_inputs(tmp_path, data.schema, DataOptions(image_pattern=patterns))}) == 4
    (tmp_path / image.format(i=1, s="t1")).unlink()
    with pytest.raises(UserError, match=r"it lacks the channels \S*t1"):
        load(tmp_path, DataOptions(image_pattern=patterns))


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ({"background": 0, "liver": 2, "tumour": 5, "ignore": 7}, ("liver", "tumour"), [0, 1, 2, 255]),
        ({"0": "background", "2": "a", "5": "b", "7": "c"}, ("a", "b", "c"), [0, 1, 2, 3]),
        (
            {"background": 0, "whole": [2, 5, 7], "core": [5, 7], "enhancing": 7},
            ("whole without core", "core without enhancing", "enhancing"),
            [0, 1, 2, 3],
        ),
    ],
    ids=["gaps and ignore", "Decathlon", "regions"],
)
def test_dataset_json_declares_classes_and_channels(tmp_path, save_volume, rng, labels, classes, expected):
    mask = np.broadcast_to(np.array([0, 2, 5, 7], np.uint8), (8, 8, 4))
    for i in range(4):
        save_volume(f"Dataset001/imagesTr/c_{i}_0000.nii.gz", rng.integers(-100, 200, mask.shape, np.int16))
        save_volume(f"Dataset001/labelsTr/c_{i}.nii.gz", mask)
    (tmp_path / "Dataset001/dataset.json").write_text(json.dumps({"labels": labels, "channel_names": {"0": "CT"}}))
    data = load(tmp_path)
    assert (data.schema.classes, data.schema.intensity) == (("background", *classes), "hounsfield")
    assert ([data.mask(row)[0, 0] for row in range(4)], data.ignored_files) == (expected, {})
    (tmp_path / "Dataset001/dataset.json").write_text("{")
    with pytest.raises(UserError, match=r"dataset\.json cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize("column", ["label", "segmentation", "MaskPath", "ground_truth"])
def test_a_column_of_mask_paths_is_masks_under_any_usual_name(tmp_path, save, disc, column):
    masks = np.array([disc() for _ in range(6)])
    rows = [f"{save(f'a{i}.png').name},{save(f'b{i}.png', mask).name}" for i, mask in enumerate(masks)]
    (tmp_path / "m.csv").write_text("\n".join([f"image,{column}", *rows]))
    np.testing.assert_array_equal(load(tmp_path / "m.csv").masks, masks.ravel())


def test_several_mask_columns_or_observers_rows_are_ambiguous(tmp_path, save, disc):
    for i in range(6):
        save(f"{i}.png")
        save(f"a{i}.png", mask := disc())
        save(f"b{i}.png", mask & IS_LEFT)
    (tmp_path / "m.csv").write_text("image,mask_a,mask_b\n" + "".join(f"{i}.png,a{i}.png,b{i}.png\n" for i in range(6)))
    with pytest.raises(UserError, match="several columns of masks: mask_a, mask_b"):
        load(tmp_path / "m.csv")
    data = load(tmp_path / "m.csv", DataOptions(mask_column="mask_a,mask_b"))
    assert data.schema.classes == ("background", "mask_a", "mask_b")
    (tmp_path / "m.csv").write_text("image,mask\n" + "".join(f"{i}.png,{x}{i}.png\n" for i in range(6) for x in "ab"))
    with pytest.raises(UserError, match="they overlap"):
        load(tmp_path / "m.csv")


def encode_runs(mask, encoding):
    edges = np.flatnonzero(np.diff(np.pad(mask.ravel("C" if encoding == "rows" else "F").astype(int), 1)))
    runs = np.diff(edges, prepend=0)
    if encoding != "offsets":
        runs[::2] = edges[::2] + 1
    return " ".join(map(str, runs))


@pytest.mark.parametrize("encoding", ["columns", "rows", "offsets"])
@pytest.mark.parametrize("width", [32, 45])
def test_run_length_masks(tmp_path, save, noise, encoding, width):
    expected, rows = np.zeros((8, 32, width), np.uint8), ["ImageId, EncodedPixels"]
    for i, mask in enumerate(expected[:7]):
        mask[2 + i : 12 + i, 16:28], mask[22:30, 2:12] = 1, 2
        rows += [f"id{i},{encode_runs(mask == value, encoding)}" for value in (1, 2)]
    for i, mask in enumerate(expected):
        save(f"train/id{i}.png", noise(32, width) // 8 + np.uint8(150) * (mask > 0))
    (tmp_path / "m.csv").write_text("\n".join([*rows, "id7, -1"]))
    options = DataOptions()
    if (encoding, width) == ("rows", 32):
        with pytest.raises(UserError, match="--run_length_format=rows"):
            load(tmp_path / "m.csv")
        options = DataOptions(run_length_format="rows")
    np.testing.assert_array_equal(load(tmp_path / "m.csv", options).masks, expected.ravel() > 0)


def test_run_length_masks_with_a_row_for_each_class(tmp_path, save, disc):
    expected = np.array([disc() * np.where(IS_LEFT, 1, 2) * (i > 0) for i in range(6)])
    rows = ["id,class,segmentation"]
    for i, classes in enumerate(expected):
        save(f"{i}.png")
        rows += [f"{i},{name},{encode_runs(classes == k, 'columns')}" for k, name in ((2, "stomach"), (1, "bowel"))]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    data = load(tmp_path / "m.csv")
    assert data.schema.classes == ("background", "bowel", "stomach")
    np.testing.assert_array_equal(data.masks, expected.ravel())
    (tmp_path / "m.csv").write_text("\n".join([*rows, "0,bowel,250 10"]))
    with pytest.raises(UserError, match="covers pixels 250 to 259"):
        load(tmp_path / "m.csv")
