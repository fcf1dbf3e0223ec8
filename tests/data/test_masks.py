import nibabel
import numpy as np
import pytest
from PIL import Image

from medsearch_jax.data import DataOptions, find_inputs, from_arrays, load, write_mask
from medsearch_jax.data.decoding import decode
from medsearch_jax.data.masks import IGNORE_INDEX
from medsearch_jax.data.preprocessing.pixels import resize_mask
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.errors import UserError

COLOURS = np.array([[0, 0, 0], [200, 0, 0], [0, 90, 255]], np.uint8)


def make_palette_image(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


@pytest.fixture
def load_masks(tmp_path, save, noise):
    def write_and_load(masks, suffix="png", save_options=None, **options):
        for i, mask in enumerate(masks):
            save(f"data/images/{i}.png", noise(*np.asarray(mask).shape[:2]))
            save(f"data/masks/{i}.{suffix}", mask, **save_options or {})
        return load(tmp_path / "data", DataOptions(**options))

    return write_and_load


@pytest.fixture
def three_classes(disc):
    truths = [disc(48).astype(np.uint8) for _ in range(6)]
    for truth in truths:
        truth[1:9, 2:30] = 2
    return truths


BINARY = {
    "0/1": ("png", lambda m, i: m.astype(np.uint8)),
    "0/255": ("bmp", lambda m, i: m * np.uint8(255)),
    "1 in some files, 255 in others": ("png", lambda m, i: m * np.uint8([1, 255][i % 2])),
    "1-bit": ("png", lambda m, i: m),
    "1-bit TIFF": ("tif", lambda m, i: m),
    "16-bit": ("png", lambda m, i: m * np.uint16(65535)),
    "float": ("tif", lambda m, i: m.astype(np.float32)),
    "red": ("png", lambda m, i: COLOURS[m.astype(int)]),
    "white first in the palette": ("png", lambda m, i: make_palette_image(~m, [[255] * 3, [0] * 3])),
    "palettes that differ": ("png", lambda m, i: make_palette_image(m ^ (i % 2), COLOURS[[i % 2, 1 - i % 2]])),
    "opacity only": ("png", lambda m, i: np.dstack([np.zeros((*m.shape, 3)), m * 255]).astype(np.uint8)),
}


@pytest.mark.parametrize("form", BINARY)
def test_binary_masks_in_any_form(load_masks, disc, form):
    suffix, encode = BINARY[form]
    truths = [disc() for _ in range(5)] + [np.zeros((16, 16), bool)]
    data = load_masks([encode(truth, i) for i, truth in enumerate(truths)], suffix)
    assert data.schema.classes == ("background", "foreground")
    np.testing.assert_array_equal(data.masks, np.ravel(truths))


@pytest.mark.parametrize("form", ["jpeg", "coloured jpeg", "bilinear", "lanczos", "float"])
def test_edge_blur_is_no_class(load_masks, disc, form):
    truths = [disc(96) for _ in range(6)]
    if form.endswith("jpeg"):
        colours = COLOURS if form == "coloured jpeg" else np.uint8([0, 255])
        data = load_masks([colours[truth.astype(int)] for truth in truths], "jpg")
    else:
        method = Image.Resampling.LANCZOS if form == "lanczos" else Image.Resampling.BILINEAR
        white = np.float32(1) if form == "float" else np.uint8(255)
        small = [Image.fromarray(truth * white).resize((70, 70), method) for truth in truths]
        data = load_masks([np.asarray(mask.resize((96, 96), method)) for mask in small], "tif")
    assert len(data.schema.classes) == 2
    assert np.mean(data.masks != np.ravel(truths)) < 0.005


def test_thin_lines_in_jpeg_are_preserved(load_masks, rng):
    truths = np.zeros((6, 48, 48), np.uint8)
    for truth in truths:
        truth[rng.integers(48), :] = truth[:, rng.integers(48)] = 1
    np.testing.assert_array_equal(load_masks(list(truths * 255), "jpg").masks, truths.ravel())


def test_class_ids_in_jpeg_are_refused(load_masks, disc):
    with pytest.raises(UserError, match="which JPEG does not keep"):
        load_masks([disc(96).astype(np.uint8) for _ in range(6)], "jpg")


def test_three_classes_in_jpeg(load_masks, three_classes):
    data = load_masks([np.uint8([0, 128, 255])[truth] for truth in three_classes], "jpg")
    assert data.schema.mask_values == (0, 128, 255)
    assert np.mean(data.masks != np.ravel(three_classes)) < 0.002


@pytest.mark.parametrize("form", ["gaps", "16-bit", "palette", "colours"])
def test_predictions_are_written_as_the_masks_were(tmp_path, load_masks, three_classes, form):
    encode = {
        "gaps": lambda truth: np.uint8([0, 4, 200])[truth],
        "16-bit": lambda truth: np.uint16([0, 500, 600])[truth],
        "palette": lambda truth: make_palette_image(truth, COLOURS),
        "colours": lambda truth: COLOURS[[0, 2, 1]][truth],
    }[form]
    data = load_masks([encode(truth) for truth in three_classes])
    np.testing.assert_array_equal(data.masks, np.ravel(three_classes))
    item = find_inputs(tmp_path / "data", data.schema)[2]
    path = write_mask(tmp_path / "out", item, item.read(), data.mask(2)[None], data.schema)
    with Image.open(path) as actual, Image.open(tmp_path / "data/masks/2.png") as expected:
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(actual.convert("RGB"), expected.convert("RGB"))


def test_one_pixel_of_a_class_is_a_class(load_masks, disc):
    masks = [disc().astype(np.uint8) for _ in range(6)]
    masks[3][0, 0] = 2
    assert load_masks(masks).schema.mask_values == (0, 1, 2)


@pytest.mark.parametrize(("counts", "side"), [((3, 5, 2, 4), 4), ((9, 9, 9, 9), 4), ((120, 60, 200, 90), 2)], ids=str)
def test_numbered_objects_need_a_flag(load_masks, rng, counts, side):
    masks = np.zeros((4, 75, 75), np.uint8)
    for mask, count in zip(masks, counts, strict=True):
        for number, cell in enumerate(rng.permutation(225)[:count], 1):
            mask[cell // 15 * 5 :, cell % 15 * 5 :][:side, :side] = number
    with pytest.raises(UserError, match=r"--mask_values=instances.*--mask_values=classes"):
        load_masks(list(masks))
    np.testing.assert_array_equal(load_masks(list(masks), mask_values="instances").masks, masks.ravel() > 0)


def test_organs_that_keep_their_positions_are_classes(load_masks):
    mask = np.repeat(np.arange(8, dtype=np.uint8), 4)[:, None].repeat(32, 1)
    assert len(load_masks([np.roll(mask, i % 2, 0) for i in range(5)]).schema.classes) == 8


def test_limits_and_blank_sets(noise):
    images = noise(4, 64, 64)
    with pytest.raises(UserError, match="limit of 128 classes"):
        from_arrays(images, masks=images)
    with pytest.raises(UserError, match="every mask is blank"):
        from_arrays(images, masks=np.zeros((4, 64, 64)))


def test_native_masks_are_kept_when_resizing(load_masks, disc):
    truths = [disc(side) for side in (20, 8, 33, 8, 16)]
    data = load_masks(truths, image_size=8)
    assert data.shapes.tolist() == [[8, 8]] * 5
    for row, truth in enumerate(truths):
        np.testing.assert_array_equal(data.native_mask(row), truth)


def test_scoring_follows_the_models_values(tmp_path, save, load_masks, three_classes):
    schema = load_masks([truth * 7 for truth in three_classes]).schema
    save("new/x.png", three_classes[0])
    save("new/x_mask.png", (three_classes[0] == 2) * np.uint8(14))
    data = load(tmp_path / "new", reference_schema=schema)
    assert data.schema == schema and set(data.masks) == {0, 2}
    save("new/x_mask.png", three_classes[0] * 5)
    with pytest.raises(UserError, match=r"x\.png: its mask holds the value 5"):
        load(tmp_path / "new", reference_schema=schema)


@pytest.mark.parametrize("form", ["white is zero", "inverting palette", "white", "white JPEG", "white at index 0"])
def test_the_background_is_never_the_structure(load_masks, disc, form):
    truths = np.array([disc(48) for _ in range(6)])
    stored = truths * np.uint8(255)
    data = {
        "white is zero": lambda: load_masks(stored, "tif", {"photometric": "miniswhite"}),
        "inverting palette": lambda: load_masks(
            [make_palette_image(x, np.arange(256)[::-1].repeat(3)) for x in stored]
        ),
        "white": lambda: load_masks(255 - stored),
        "white JPEG": lambda: load_masks(255 - stored, "jpg"),
        "white at index 0": lambda: load_masks([make_palette_image(x, [[255] * 3, [0] * 3]) for x in truths]),
    }[form]()
    np.testing.assert_array_equal(data.masks, truths.ravel())


def test_palette_index_0_is_the_background_even_if_it_is_the_smaller_part(load_masks):
    truth = np.ones((16, 16), np.uint8)
    truth[:, :5] = 0
    data = load_masks([make_palette_image(truth, [[255] * 3, [200, 0, 0]])] * 4)
    np.testing.assert_array_equal(data.mask(0), truth)


def test_an_ambiguous_background_needs_the_flag(load_masks):
    mask = np.full((32, 32), 255, np.uint8)
    mask[:, 10:14] = 0
    with pytest.raises(UserError, match="--background=0 or --background=255"):
        load_masks([mask] * 4)
    for background in (0, 255):
        np.testing.assert_array_equal(load_masks([mask] * 4, background=background).mask(0), mask != background)
    with pytest.raises(UserError, match="--background=7 occurs in no mask"):
        load_masks([mask] * 4, background=7)


@pytest.mark.parametrize("values", [(0, 85, 170, 255), ((0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 0))])
def test_thin_classes_in_lossless_files_are_kept(load_masks, disc, rng, values):
    truths = np.array([disc(96) * np.uint8(3) for _ in range(6)])
    for truth in truths:
        truth[rng.integers(90) + np.arange(2)] = 1
        for row, column in rng.integers(0, 90, (6, 2)):
            truth[row : row + 2, column : column + 2] = 2
    np.testing.assert_array_equal(load_masks(np.uint8(values)[truths]).masks, truths.ravel())


def test_thin_bands_between_two_values_need_a_flag(load_masks):
    mask = np.uint8([0] * 14 + [85, 170] + [255] * 16)[:, None].repeat(32, 1)
    with pytest.raises(UserError, match=r"85, 170 form only thin bands.*--mask_values=classes"):
        load_masks([mask] * 4)
    assert load_masks([mask] * 4, mask_values="classes").schema.mask_values == (0, 85, 170, 255)


def test_class_ids_are_recovered_from_a_nifti_scale_factor(tmp_path, noise, three_classes):
    for index, truth in enumerate(three_classes):
        truth[truth == 2] = 2 * (index % 2)
        mask = nibabel.Nifti1Image(truth.T[..., None].astype(float), np.diag([-1, -1, 1, 1]))
        mask.set_data_dtype(np.uint8)
        nibabel.save(mask, tmp_path / f"{index}_mask.nii")
        nibabel.save(nibabel.Nifti1Image(noise(48, 48, 1), mask.affine), tmp_path / f"{index}.nii")
    np.testing.assert_array_equal(load(tmp_path).masks, np.ravel(three_classes))


@pytest.mark.parametrize("has_palette", [False, True])
def test_the_ignore_value_is_no_class(tmp_path, load_masks, three_classes, has_palette):
    truths = np.array(three_classes)
    truths[:, 20:24], truths[5] = IGNORE_INDEX, IGNORE_INDEX
    palette = np.column_stack([np.arange(256), np.zeros((256, 2))])
    masks = [make_palette_image(truth, palette) for truth in truths] if has_palette else truths
    with pytest.raises(UserError, match="--ignore_value=255"):
        load_masks(masks)
    data = load_masks(masks, ignore_value=255)
    assert data.schema.classes == ("background", "class 1", "class 2")
    np.testing.assert_array_equal(data.masks, truths.ravel())
    np.testing.assert_array_equal(load(tmp_path / "data", reference_schema=data.schema).masks, truths.ravel())


@pytest.mark.parametrize(
    ("option", "names", "table"),
    [
        ("class 9,class 4", ("class 9", "class 4"), [0, 2, 1]),
        ("tumour=9", ("tumour",), [0, 0, 1]),
        ("organ=4|9", ("organ",), [0, 1, 1]),
    ],
)
def test_classes_are_selected_ordered_and_merged(tmp_path, load_masks, three_classes, option, names, table):
    data = load_masks(np.uint8([0, 4, 9])[np.array(three_classes)], classes=option)
    assert data.schema.classes == ("background", *names)
    for masks in (data.masks, load(tmp_path / "data", reference_schema=data.schema).masks):
        np.testing.assert_array_equal(masks, np.take(table, np.ravel(three_classes)))


def test_an_unknown_class_is_refused(load_masks, three_classes):
    with pytest.raises(UserError, match=r"no class 'liver'.*class 1 \(1\)"):
        load_masks(three_classes, classes="liver")


@pytest.mark.parametrize(("background", "option"), [(0, None), (255, None), (1, 1)])
def test_the_smaller_of_two_class_files_lies_on_top(save, background, option):
    expected = np.zeros((16, 16), np.uint8)
    expected[2:14, 2:14], expected[5:8, 5:8] = 2, 1
    regions = {"tumour.png": expected == 1, "liver.png": expected > 0}
    paths = tuple(str(save(name, region * np.uint8(255) ^ background)) for name, region in regions.items())
    entry = SampleRef("x", (str(save("x.png")),), paths, mask_labels=(1, 2))
    sample_index = SampleIndex([entry], classes=("background", "tumour", "liver"))
    decoded = decode(sample_index, DataOptions(background=option), None, "x", None)
    np.testing.assert_array_equal(decoded.blobs["masks"], expected.ravel())


def test_files_with_white_backgrounds_merge_to_their_union(save):
    expected = np.zeros((2, 16, 16), bool)
    expected[0, 2:5, 2:5] = expected[1, 9:12, 9:12] = True
    paths = tuple(str(save(f"{index}.png", ~region * np.uint8(255))) for index, region in enumerate(expected))
    decoded = decode(SampleIndex([SampleRef("x", (str(save("x.png")),), paths)]), DataOptions(), None, "x", None)
    np.testing.assert_array_equal(decoded.blobs["masks"], expected.any(0).ravel())


@pytest.mark.parametrize("side", [16, 32, 43, 128])
def test_resizing_neither_shifts_nor_erodes_masks(disc, side):
    offsets, area_ratios = [], []
    for mask in (disc(64).astype(np.uint8) for _ in range(40)):
        resized = resize_mask(mask, (side, side))
        offsets.append((np.argwhere(resized).mean(0) + 0.5) * 64 / side - 0.5 - np.argwhere(mask).mean(0))
        area_ratios.append(resized.mean() / mask.mean())
    assert np.abs(np.mean(offsets, axis=0)).max() < 0.1
    assert np.mean(area_ratios) == pytest.approx(1, abs=0.015)


@pytest.mark.parametrize(
    "options", [{"spacing": "1,1"}, {"image_size": 8}, {"intensity": "per_scan"}, {"classes": "a=1"}]
)
def test_scoring_refuses_options_that_contradict_the_model(tmp_path, load_masks, three_classes, options):
    training_options = {"image_size": 24, "intensity": "fixed", "classes": "organ=1"}
    data = load_masks(three_classes, **training_options)
    np.testing.assert_array_equal(
        load(tmp_path / "data", DataOptions(**training_options), reference_schema=data.schema).masks, data.masks
    )
    with pytest.raises(UserError, match=f"--{next(iter(options))} differs"):
        load(tmp_path / "data", DataOptions(**options), reference_schema=data.schema)


def test_a_binary_model_is_scored_on_numbered_objects(tmp_path, load_masks, three_classes):
    schema = load_masks([truth > 0 for truth in three_classes]).schema
    load_masks(three_classes)
    data = load(tmp_path / "data", DataOptions(mask_values="instances"), reference_schema=schema)
    np.testing.assert_array_equal(data.masks, np.ravel(three_classes) > 0)
