import numpy as np
import pytest

from medsearch_jax.data import DataOptions, load
from medsearch_jax.data.sources.chexpert import COMPETITION_FINDINGS, FINDINGS
from medsearch_jax.errors import UserError

CLEAN = """image,patient,split,Edema,Mass
x/0.png,a,train,1,0
x/1.png,a,train,0,1
x/2.png,b,train,1,1
x/3.png,c,val,0,1
x/4.png,d,test,0,0
"""


@pytest.fixture
def load_manifest(tmp_path, save):
    for i in range(5):
        save(f"x/{i}.png")

    def write_and_load(text, reference_schema=None, **options):
        (tmp_path / "m.csv").write_bytes(text.encode())
        return load(tmp_path / "m.csv", DataOptions(**options), reference_schema=reference_schema)

    return write_and_load


def make_label_table(*labels, column="label"):
    return f"image,{column}\n" + "".join(f"x/{i}.png,{label}\n" for i, label in enumerate(labels))


SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "header case": lambda text: text.replace("image,patient,split", " Image ,Patient_ID, SPLIT"),
    "spaces": lambda text: text.replace(",", " , "),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,,,\n\n"),
    "title rows": lambda text: "Study 7, image, list\nimage\n,,,,\n" + text,
    "Excel's hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "line ends": lambda text: text.replace("\n", "\r\n"),
    "decimals": lambda text: text.replace(",1", ",1.0").replace(",0", ",0.0"),
    "decimal commas": lambda text: text.replace(",", ";").replace(";1", ";1,0"),
    "booleans": lambda text: text.replace(",1", ",TRUE").replace(",0", ",False"),
    "validation": lambda text: text.replace("val", "Validation").replace("split", "subset"),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_spreadsheet_forms_read_as_the_clean_one(load_manifest, form):
    clean, saved = load_manifest(CLEAN), load_manifest(SAVED[form](CLEAN))
    assert saved.labels.tolist() == [[1, 0], [0, 1], [1, 1], [0, 1], [0, 0]]
    assert (saved.fingerprint, saved.names) == (clean.fingerprint, clean.names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("val", "later"), "line 5: the split is 'later'"),
        (CLEAN.replace("c,val,0", "c,val,maybe"), "line 5: Edema is 'maybe'"),
        (CLEAN.replace("c,val,0", "c,val,11"), "line 5: Edema is '11'"),
        (make_label_table("a", "#REF!", "b"), "line 3: no label"),
        (CLEAN.replace("x/2.png", ""), "line 4: no image"),
        (CLEAN.replace("b,train", "b,c,train"), "line 4: more cells"),
        (CLEAN.replace("Mass", "edema"), "two columns"),
        (CLEAN.replace("image", "picture"), "no 'image' column"),
        (CLEAN.replace("train", "test"), "no image is marked as train"),
        (CLEAN.splitlines()[0], "no rows"),
        (make_label_table("a", "", "b"), "line 3: no label"),
        (make_label_table(0, "NA", 1), "line 3: no label .'NA' is a missing value"),
        (CLEAN.replace("c,val,0", "c,val,NA"), "line 5: Edema is 'NA'.*--uncertain=ignore"),
        (CLEAN.replace("split", "subset").replace("val", "vla"), "line 5: the split is 'vla'"),
        (CLEAN.replace(",b,", ',"b,'), "line 4: a quote"),
        (CLEAN.replace(",b,", ',"b,').replace(",d,", ',d",'), "line 4: a quote"),
        (make_label_table("normal", "tumour") + "x/0.png,tumour", "lines 2, 4: x/0.png has different labels"),
        (CLEAN + "x/4.png,d,test,0,1", "lines 6, 7: x/4.png has different labels"),
        (make_label_table(*range(30)), "30 values for 30 images"),
        (make_label_table("a", "a", "A"), "every image is of the class"),
        (make_label_table(0.5, 1, 2), "0.5 is a measurement"),
        (make_label_table(31, 52, 47, column="age"), "nothing to learn"),
        (make_label_table(*range(1001)), "limit of 1,000"),
    ],
    ids=lambda value: value if len(value) < 32 else "",
)
def test_errors_name_the_cause(load_manifest, text, message):
    with pytest.raises(UserError, match=message):
        load_manifest(text)


@pytest.mark.parametrize(
    ("labels", "classes", "truth"),
    [
        (("10", "2", "2.0", "1"), ("1", "2", "10"), [2, 1, 1, 0]),
        (("TRUE", "false", "1", "0"), ("0", "1"), [1, 0, 1, 0]),
        (("cancer", "Normal", "normal. ", "cancer"), ("Normal", "cancer"), [1, 0, 0, 1]),
        (("covid", "non-covid", "covid"), ("non-covid", "covid"), [1, 0, 1]),
    ],
)
def test_classes_and_their_order(load_manifest, labels, classes, truth):
    data = load_manifest(make_label_table(*labels))
    assert (data.schema.classes, data.labels.argmax(1).tolist()) == (classes, truth)


def test_labels_picks_columns(load_manifest):
    assert load_manifest(CLEAN, labels=("mass",)).labels.ravel().tolist() == [0, 1, 1, 1, 0]
    with pytest.raises(UserError, match="no column 'Nodule'"):
        load_manifest(CLEAN, labels=("Nodule",))


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (CLEAN, ("Mass", "Edema")),
        (make_label_table(*"abcab", column="dx"), ("dx",)),
        (make_label_table("a|b", "b", "a"), ()),
    ],
    ids=["findings", "named column", "bars"],
)
def test_scoring_needs_no_flags(load_manifest, text, labels):
    trained = load_manifest(text, labels=labels)
    np.testing.assert_array_equal(load_manifest(text, reference_schema=trained.schema).labels, trained.labels)


def test_scoring_follows_the_models_classes_and_drops_nothing(load_manifest):
    schema = load_manifest(make_label_table(*"abcab")).schema
    data = load_manifest("image,label,split\nx/0.png,C,val\nx/0.png,c,test\n", reference_schema=schema)
    assert (data.labels.tolist(), data.split.tolist()) == ([[0, 0, 1]] * 2, ["train", "test"])
    with pytest.raises(UserError, match="the model knows a, b, c"):
        load_manifest(make_label_table("a", "d"), reference_schema=schema)


@pytest.mark.parametrize("top", ["CheXpert-v1.0-small/", ""])
def test_chexpert_as_downloaded(tmp_path, save, rng, top):
    cells = rng.choice(["1.0", "0.0", "-1.0", ""], (40, 14))
    lines = [",".join(["Path", "Sex", "Age", "Frontal/Lateral", "AP/PA", *FINDINGS])]
    for i, row in enumerate(cells):
        name = f"train/patient{i // 2:05}/study{i % 2}/view1_frontal.jpg"
        save(top + name)
        lines.append(",".join([f"CheXpert-v1.0-small/{name}", "Male", "60", "Frontal", "AP", *row]))
    (tmp_path / "train.csv").write_text("\n".join(lines))
    five = cells[:, [FINDINGS.index(name) for name in COMPETITION_FINDINGS]]
    for uncertain, value in (("negative", 0), ("positive", 1), ("ignore", -1)):
        data = load(tmp_path, DataOptions(uncertain=uncertain))
        np.testing.assert_array_equal(data.labels, np.where(five == "-1.0", value, five == "1.0"))
        assert data.schema.classes == COMPETITION_FINDINGS
        assert (data.split[::2] == data.split[1::2]).all()
    counts = load(tmp_path).summary()["counts"]
    assert abs(counts["train"] - 28) <= 4 and abs(counts["test"] - 8) <= 2


def test_a_quoted_cell_may_span_lines(load_manifest):
    rows = [f'x/{i}.png,{i % 2},"No change.\nHeart, lungs, and pleura are clear"' for i in range(5)]
    assert len(load_manifest("\n".join(["image,label,report", *rows]))) == 5


def test_missing_labels_can_be_skipped_or_ignored(load_manifest):
    data = load_manifest(make_label_table(0, "NA", 1, 0, 1), skip_invalid=True)
    assert (data.schema.classes, len(data), data.skipped_files[0][0]) == (("0", "1"), 4, "line 3")
    data = load_manifest(CLEAN.replace("c,val,0", "c,val,NA"), uncertain="ignore")
    assert data.labels[:, 0].tolist() == [1, 0, 1, -1, 0]


@pytest.mark.parametrize(
    "text",
    [make_label_table(*"abaab") + "x/0.png,b\nx/1.png,b\n", make_label_table("a; b", *"baab")],
    ids=["a row for each finding", "semicolons"],
)
def test_several_findings_of_one_image_are_multilabel(load_manifest, text):
    data = load_manifest(text)
    assert data.schema.multilabel
    assert data.labels.tolist() == [[1, 1], [0, 1], [1, 0], [1, 0], [0, 1]]


def test_classes_selects_orders_and_merges(load_manifest):
    data = load_manifest(make_label_table(*"abcda"), classes="c,sick=a|B")
    assert (data.schema.classes, data.labels.argmax(1).tolist()) == (("c", "sick"), [1, 1, 0, 1])
    assert data.ignored_files == {"not selected by --classes": 1}
    assert load_manifest(CLEAN, classes="any=Edema|Mass").labels.ravel().tolist() == [1, 1, 1, 1, 0]
    with pytest.raises(UserError, match="no class 'e'"):
        load_manifest(make_label_table(*"abcda"), classes="a,e")


def test_columns_can_be_named(load_manifest):
    text = CLEAN.replace("image,patient,split", "picture,who,when")
    data = load_manifest(text, image_column="picture", patient_column="who", split_column="when")
    assert (data.fingerprint, data.patient_source) == (load_manifest(CLEAN).fingerprint, "the column 'who'")
    assert "test" in load_manifest(CLEAN.replace("test", "later"), split_column="none").split
    with pytest.raises(UserError, match="--layout has no effect"):
        load_manifest(CLEAN, layout="classes")


def test_a_boolean_split_column_is_not_a_label(load_manifest):
    data = load_manifest("image,is_valid,Mass\n" + "".join(f"x/{i}.png,{i > 3},{i % 2}\n" for i in range(5)))
    assert (data.schema.classes, data.split.tolist()) == (("Mass",), ["train"] * 4 + ["val"])


def test_unused_columns_and_unlisted_files_are_reported(load_manifest):
    data = load_manifest(make_label_table("a,1", "b,2", "a,3", "b,4", column="label,Age"))
    assert "Unused columns: Age." in data.notes
    assert data.summary()["ignored_files"] == {"not listed in the manifest": 1}


@pytest.mark.parametrize(
    ("column", "path", "cell"),
    [
        ("image", "{}.jpg", "{}"),
        ("Image Index", "images_001/images/{}.png", "{}.png"),
        ("ImageId", "train/{}.png", "{}"),
        ("id", "all/train/{}.png", "train/{}"),
        ("path", "train/{}.png", "/home/someone/data/train/{}.png"),
    ],
)
def test_cells_that_identify_one_file_are_resolved(tmp_path, save, noise, column, path, cell):
    images = noise(6, 16, 16)
    for i, image in enumerate(images):
        save("data/" + path.format(f"1.{i}"), image, format="PNG")
    text = "".join(f"{cell.format(f'1.{i}')},{i % 2}\n" for i in range(6))
    for manifest, options in (("data/m.csv", DataOptions()), ("m/m.csv", DataOptions(image_root=tmp_path / "data"))):
        (tmp_path / manifest).parent.mkdir(exist_ok=True)
        (tmp_path / manifest).write_text(f"{column},label\n{text}")
        np.testing.assert_array_equal(load(tmp_path / manifest, options).pixels.ravel(), images.ravel())


def test_a_cell_never_resolves_to_another_file(load_manifest, save):
    save("y/0.png")
    save("y/7.png")
    with pytest.raises(UserError, match=r"'0' matches several files.*x/0.png, y/0.png.*--image_root"):
        load_manifest("id,label\n0,a\n1,b\n2,a\n")
    save("masks/9.png")
    with pytest.raises(UserError, match=r"9: the file is missing"):
        load_manifest("id,label\n9,a\n1,b\n2,a\n")
    with pytest.raises(UserError, match=r"the image and the mask are both .*7\.png"):
        load_manifest("image,mask\n7.png,y/7.png\n")
    with pytest.raises(UserError, match=r"x/7.png: the file is missing"):
        load_manifest(make_label_table(*"abab") + "x/7.png,a")
