import json

import numpy as np
import pytest

from medsearch_jax.data import DataOptions, find_inputs, load
from medsearch_jax.errors import UserError


@pytest.fixture
def write_pairs(save, disc):
    """Writes images that equal their masks, but for noise, so that a wrong pairing shows."""

    def write(image, mask, count=12):
        for i in range(count):
            truth = disc()
            save(
                image.format(i),
                truth * np.uint8(150) + np.random.default_rng(i).integers(100, size=(16, 16), dtype="u1"),
            )
            save(mask.format(i), truth)

    return write


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("2d_images/{}.tif", "2d_masks/{}.png"),
        ("set/Images/a{}.PNG", "set/Ground Truth/a{}_segmentation.png"),
        ("xrays/{}.png", "masks/{}_mask.png"),
        ("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png"),
        ("imagesTr/case_{:04}.png", "labelsTr/case_{:04}.png"),
        ("x{}.png", "x{}_mask.png"),
        ("image_{}.png", "mask_{}.png"),
        ("case{}/image.png", "case{}/seg.png"),
        ("id{0}/images/id{0}.png", "id{0}/masks/abc.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.png"),
        ("ISIC2018_Task1-2_Training_Input/I_{}.png", "ISIC2018_Task1_Training_GroundTruth/I_{}_segmentation.png"),
        ("case_{:05}/imaging.png", "case_{:05}/segmentation.png"),
        ("volume_pt1/volume-{}.png", "segmentations/segmentation-{}.png"),
        ("frames/a/{}.png", "masks/b/{}.png"),
    ],
)
def test_images_find_their_masks(tmp_path, write_pairs, image, mask):
    write_pairs(image, mask)
    for stray in ("notes.txt", ".hidden.png", "._0.png", "Thumbs.db"):
        (tmp_path / image.format(0)).with_name(stray).write_text("not an image")
    data = load(tmp_path)
    assert sorted(data.names) == sorted(image.format(i) for i in range(12))
    assert data.ignored_files == {"hidden or system file": 3, "not an image (.txt)": 1}
    np.testing.assert_array_equal(data.masks, data.pixels[:, 0] >= 150)
    assert [item.name for item in find_inputs(tmp_path, data.schema)] == data.names


def test_several_objects_of_one_image_are_merged(tmp_path, save, disc):
    is_left = np.arange(16) < 8
    parts = [[disc() & is_left, disc() & ~is_left] for _ in range(4)]
    for i, (first, second) in enumerate(parts):
        save(f"x ({i}).png")
        save(f"x ({i})_mask.png", first)
        save(f"x ({i})_mask_1.png", second)
    np.testing.assert_array_equal(load(tmp_path).masks, np.any(parts, axis=1).ravel())


def test_a_missing_mask_or_image_is_an_error(tmp_path, write_pairs):
    write_pairs("images/{}.png", "masks/{}.png")
    (tmp_path / "masks/3.png").unlink()
    (tmp_path / "images/5.png").unlink()
    with pytest.raises(UserError, match=r"images/3.png: it has no mask.*\n.*masks/5.png: this mask has no"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(skip_invalid=True))
    assert (len(data), [name for name, _ in data.skipped_files]) == (10, ["images/3.png", "masks/5.png"])


def test_nnunet_channels_names_and_unlabelled_tests(tmp_path, save, noise, disc):
    images = noise(5, 2, 16, 16)
    for case, channels in enumerate(images):
        for number, channel in enumerate(channels):
            save(f"images{'Tr' if case < 4 else 'Ts'}/c{case}_{number:04}.png", channel)
    for case in range(4):
        save(f"labelsTr/c{case}.png", disc())
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "spleen": 1}}))
    data = load(tmp_path)
    assert (len(data), data.schema.classes) == (4, ("background", "spleen"))
    np.testing.assert_array_equal(data.image(1), np.moveaxis(images[1], 0, -1))
    assert [item.stem for item in find_inputs(tmp_path / "imagesTs", data.schema)] == ["c4"]
    (tmp_path / "imagesTr/c2_0001.png").unlink()
    with pytest.raises(UserError, match="c2: it lacks the channels _0001"):
        load(tmp_path)


@pytest.mark.parametrize("spelling", [("train", "val", "test"), ("Training", "VALIDATION", "test_set")])
def test_class_directories_under_splits(tmp_path, save, spelling):
    for directory, count in zip(spelling, (4, 1, 2), strict=True):
        for i in range(count):
            save(f"archive/{directory}/NORMAL/{i}.jpg")
            save(f"archive/{directory}/Covid/{i}.png")
    data = load(tmp_path)
    assert data.schema.classes == ("NORMAL", "Covid")
    assert data.summary()["counts"] == {"train": 8, "val": 2, "test": 4}
    assert data.labels[:, 1].tolist() == ["Covid" in name for name in data.names]


@pytest.mark.parametrize("classes", [("a", "b"), ("normal_images", "tumour_images"), ("2", "10")])
def test_class_directories_alone(tmp_path, save, classes):
    for i in range(10):
        save(f"{classes[i % 2]}/label{i}.png")
    data = load(tmp_path)
    assert (data.schema.classes, len(data)) == (classes, 10)
    save("label99.png")
    with pytest.raises(UserError, match=r"label99\.png: it is in no class directory"):
        load(tmp_path)


def test_masks_in_class_directories_are_ambiguous(tmp_path, save, disc):
    for i in range(8):
        save(f"{['benign', 'malignant'][i % 2]}/{i}.png")
        save(f"{['benign', 'malignant'][i % 2]}/{i}_mask.png", disc())
    with pytest.raises(UserError, match=r"--layout=masks.*--layout=classes"):
        load(tmp_path)
    for layout, task in (("masks", "segmentation"), ("classes", "classification")):
        data = load(tmp_path, DataOptions(layout=layout))
        assert (data.schema.task, len(data)) == (task, 8)
        assert len(load(tmp_path, reference_schema=data.schema)) == 8


@pytest.mark.parametrize("form", ["p{p}/{i}", "images/p{p}/{i}", "{c}/p{p}/{i}", "p{p}/{c}/{i}"])
def test_patient_directories_are_kept_whole(tmp_path, save, disc, form):
    patients = {}
    for i in range(32):
        name = form.format(p=i // 4, c="ab"[i % 2], i=i)
        patients[f"{name}.png"] = i // 4
        save(f"{name}.png")
        if "{c}" not in form:
            save(f"{name.replace('images', 'masks')}_mask.png", disc())
    data = load(tmp_path)
    assert "subdirectories (p0, p1" in data.patient_source
    assert len(data.schema.classes) == 2
    assert len({(patients[name], split) for name, split in data.split_rows()}) == 8


def test_a_manifest_that_names_patients_is_used(tmp_path, write_pairs):
    write_pairs("images/{}.png", "masks/{}.png")
    rows = "".join(f"images/{i}.png,masks/{i}.png,{i // 3}\n" for i in range(12))
    (tmp_path / "manifest.csv").write_text("image,mask,patient\n" + rows)
    assert len(set(load(tmp_path).groups)) == 4


def test_sources_that_are_no_data(tmp_path, save):
    with pytest.raises(UserError, match="holds no PNG"):
        load(tmp_path)
    image = save("x.png")
    for source, cause in ((tmp_path, "neither masks nor"), (image, "not a .csv"), ("nowhere", "not exist")):
        with pytest.raises(UserError, match=cause):
            load(source)


@pytest.fixture
def write_classes(save):
    """Writes 24 images. In `form`, {c} is one of two classes and {v} one of two `variants`, crossed with them."""

    def write(form, variants=("", "")):
        for i in range(24):
            save(form.format(c=("normal", "tumour")[i % 2], v=variants[i // 2 % 2], i=i))

    return write


@pytest.mark.parametrize(
    ("form", "variants"),
    [
        ("{c} images/{v}/{i}.png", ("axial", "coronal")),
        ("{v}/{c}/{i}.png", ("axial", "coronal")),
        ("{v}/{c}/{i}.png", ("images_part_1", "images_part_2")),
        ("{v}/all/{c}/{i}.png", ("fold_0", "fold_1")),
        ("{v}/{c}/{i}.png", ("a. Training Set", "b. Testing Set")),
        ("{v}_{c}/{i}.png", ("train", "test")),
        ("{c}/{c}{v}/{i}.png", ("_a", "_b")),
    ],
)
def test_views_shards_and_splits_are_not_classes(tmp_path, write_classes, form, variants):
    write_classes(form, variants)
    data = load(tmp_path)
    assert [name.split()[0] for name in data.schema.classes] == ["normal", "tumour"]
    assert data.labels[:, 1].tolist() == ["tumour" in name for name in data.names]
    assert (len(data), data.patient_source) == (24, None)


@pytest.mark.parametrize(
    ("variants", "meaning"),
    [
        (("axial", "coronal"), "views"),
        (("images_001", "images_002"), "parts of a download"),
        (("Case_1", "Case_2"), "patients or cases"),
    ],
)
def test_directories_that_name_no_class_need_confirmation(tmp_path, write_classes, variants, meaning):
    write_classes("{v}/{c}_{i}.png", variants)
    with pytest.raises(UserError, match=f"look like {meaning}.*--layout=classes"):
        load(tmp_path)
    assert load(tmp_path, DataOptions(layout="classes")).schema.classes == variants
    assert load(tmp_path, DataOptions(label_pattern=r"/([a-z]+)_")).schema.classes == ("normal", "tumour")


def test_two_candidate_levels_are_named(tmp_path, write_classes):
    write_classes("{v}/{c}/{i}.png", ("berlin", "paris"))
    with pytest.raises(UserError, match="berlin, paris, and below them normal, tumour"):
        load(tmp_path)
    for options in (DataOptions(label_pattern="([^/]+)/[^/]+$"), DataOptions(layout="patients")):
        assert load(tmp_path, options).schema.classes == ("normal", "tumour")


def test_a_nested_copy_of_the_data_is_not_a_class(tmp_path, write_classes):
    write_classes("{v}{c}/{i}.png", ("", "chest_xray/"))
    with pytest.raises(UserError, match="two candidates"):
        load(tmp_path)


def test_masks_under_an_unknown_name_are_not_a_class(tmp_path, write_pairs):
    write_pairs("cxr/{}.png", "lungs/{}.png")
    with pytest.raises(UserError, match=r"--mask_pattern='lungs/\*\*'"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(mask_pattern="lungs/**"))
    np.testing.assert_array_equal(data.masks, data.pixels[:, 0] >= 150)


def test_no_image_file_is_dropped(tmp_path, write_classes, save):
    write_classes("{c}/{i}.png")
    save("tumour/a.jfif", format="JPEG")
    save("tumour/no_suffix", format="PNG")
    assert len(load(tmp_path)) == 26
    for name in ("tumour/b.svs", "tumour/c.npy"):
        (tmp_path / name).write_bytes(b"unreadable")
    with pytest.raises(UserError, match=r"b\.svs: its format is unknown.*\n.*c\.npy"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(skip_invalid=True))
    assert [name for name, _ in data.summary()["skipped_files"]] == ["tumour/b.svs", "tumour/c.npy"]
    assert data.labels[:, 1].tolist() == ["tumour" in name for name in data.names]


def test_a_table_beside_shards_gives_the_labels(tmp_path, write_classes):
    write_classes("{v}/IMG_{i}.jpg", ("images_part_1", "images_part_2"))
    rows = "".join(f"IMG_{i},{('bkl', 'mel', 'nv')[i % 3]}\n" for i in range(24))
    (tmp_path / "metadata.csv").write_text("image_id,dx\n" + rows)
    with pytest.raises(UserError, match=r"image_id, dx.*--labels"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(labels="dx"))
    assert (data.schema.classes, data.labels.argmax(1).tolist()) == (("bkl", "mel", "nv"), [0, 1, 2] * 8)


def test_a_table_adds_patients_and_splits_to_a_layout(tmp_path, write_classes):
    write_classes("{c}/x{i}.png")
    rows = "".join(f"x{i},{i // 4},{'test' if i < 4 else 'train'}\n" for i in range(24))
    (tmp_path / "info.csv").write_text("id,subject,part\n" + rows)
    data = load(tmp_path)
    assert (len(set(data.groups)), data.patient_source) == (6, "the column 'subject' of info.csv")
    data = load(tmp_path, DataOptions(split_column="part"))
    assert sorted(data.names[row][7:] for row in data.indices("test")) == ["x0.png", "x1.png", "x2.png", "x3.png"]


@pytest.mark.parametrize(
    "options",
    [
        {"labels": "dx"},
        {"image_column": "x"},
        {"mask_column": "x"},
        {"patient_column": "x"},
        {"split_column": "x"},
        {"image_root": "."},
        {"uncertain": "ignore"},
        {"background": 255},
        {"ignore_value": 255},
        {"mask_values": "binary"},
        {"run_length_format": "rows"},
    ],
    ids=min,
)
def test_a_flag_without_effect_is_an_error(tmp_path, write_classes, options):
    write_classes("{c}/{i}.png")
    with pytest.raises(UserError, match=f"--{min(options)} has no effect"):
        load(tmp_path, DataOptions(**options))


def test_a_workdir_inside_the_data_is_not_read(tmp_path, write_classes, save):
    write_classes("{c}/{i}.png")
    save("run/preview.png").with_name(".medsearch.lock").touch()
    data = load(tmp_path)
    assert (data.schema.classes, data.ignored_files) == (("normal", "tumour"), {"workdir or cache directory": 1})


def test_split_directories_are_never_classes(tmp_path, write_classes):
    write_classes("{v}/{i}.png", ("train_images", "test_images"))
    (tmp_path / "train.csv").write_text(
        "id_code,label\n" + "".join(f"{i},{'ab'[i % 2]}\n" for i in range(24) if i % 4 < 2)
    )
    data = load(tmp_path)
    assert (data.schema.classes, data.ignored_files) == (("a", "b"), {"not listed in the manifest": 12})


def test_globs_pair_files_with_any_prefixes(tmp_path, write_pairs):
    write_pairs("ct/ct_{}.png", "lesions/lesion_{}.png")
    data = load(tmp_path, DataOptions(image_pattern="ct_*.png", mask_pattern="lesion_*.png"))
    np.testing.assert_array_equal(data.masks, data.pixels[:, 0] >= 150)
    with pytest.raises(UserError, match="matches no file"):
        load(tmp_path, DataOptions(mask_pattern="*.tif"))


def test_a_label_at_the_end_of_study_directories_competes_with_the_top_level(tmp_path, save):
    for index in range(24):
        body_part, label = ("elbow", "wrist")[index % 2], ("negative", "positive")[index // 2 % 2]
        save(f"{body_part}/patient{index:05}/study1_{label}/image1.png")
    with pytest.raises(UserError, match=r"two candidates.*--label_pattern='\(negative\|positive\)/'"):
        load(tmp_path)
    data = load(tmp_path, DataOptions(label_pattern="(negative|positive)/"))
    assert data.labels[:, 1].tolist() == ["positive" in name for name in data.names]
