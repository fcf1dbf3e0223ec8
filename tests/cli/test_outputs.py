"""No command overwrites a user's file, or adds a file to the data."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.fixtures.harness import get_error_message, read_contents, read_table, run_medsearch

STORED_ROOT = Path(__file__).parents[1] / "fixtures" / "stored" / "v1"


@pytest.fixture
def data_directory(tiny_masks, tmp_path):
    return shutil.copytree(tiny_masks.parent, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))


def inspect_data(data):
    return json.loads(run_medsearch("inspect", "--json", data=data))


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".tif", ".webp"])
def test_sheet_replaces_only_an_unmodified_sheet(suffix, tiny_masks, tmp_path):
    path = tmp_path / "new" / f"sheet{suffix}"
    for _ in range(2):
        run_medsearch("inspect", data=tiny_masks, sheet=path)
    Image.open(path).rotate(180).save(path)
    expected = path.read_bytes()
    assert "so it is kept" in get_error_message("inspect", data=tiny_masks, sheet=path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("name", "message"), [("images/case00.png", "inside --data"), ("new.png", "inside --data"), ("../a.txt", "suffix")]
)
def test_sheet_is_not_written_into_the_data(name, message, data_directory):
    expected = read_contents(data_directory.parent)
    assert message in get_error_message("inspect", data=data_directory, sheet=data_directory / name)
    assert read_contents(data_directory.parent) == expected


@pytest.mark.parametrize("name", ["volume", "classifier", "ensemble"])
def test_evaluate_writes_its_result_cases_and_report(name, tmp_path):
    flags = {"model": STORED_ROOT / name / "model", "data": STORED_ROOT / name / "data" / "manifest.csv"}
    text = run_medsearch("evaluate", out=tmp_path, **flags)
    result = json.loads(run_medsearch("evaluate", "--json", out=tmp_path, **flags))
    assert json.loads((tmp_path / "result.json").read_text()) == result
    cases = read_table(tmp_path / "cases.csv")
    assert len(cases) == 4 * (1 if name == "ensemble" else 2)
    if name == "volume":
        assert sum(float(case["dice"]) for case in cases) / 8 == pytest.approx(result["dice_per_volume"])
        assert float(cases[0]["true_ml"]) == pytest.approx(int(cases[0]["true_pixels"]) * 0.5 * 0.8 * 3 / 1000)
    else:
        assert sum(case["label"] == case["predicted"] for case in cases) / len(cases) == result["accuracy"]
    for output in (text, (tmp_path / "report.html").read_text()):
        assert f"{result['recall']:.4f}" in output


@pytest.mark.parametrize("name", ["cases.csv", "result.json", "report.html"])
def test_evaluate_keeps_an_edited_output(name, tiny_masks, tmp_path):
    flags = {"model": STORED_ROOT / "model", "data": tiny_masks, "out": tmp_path}
    run_medsearch("evaluate", **flags)
    with (tmp_path / name).open("a") as file:
        file.write("my note")
    expected = read_contents(tmp_path)
    assert name in get_error_message("evaluate", **flags)
    assert read_contents(tmp_path) == expected


def test_evaluate_keeps_the_result_of_a_run(tiny_labels, tmp_path):
    workdir = shutil.copytree(STORED_ROOT / "workdir", tmp_path / "run")
    assert "result.json" in get_error_message("evaluate", model=workdir / "best", data=tiny_labels, out=workdir)
    assert read_contents(workdir) == read_contents(STORED_ROOT / "workdir")


def test_report_replaces_a_version_1_report(tmp_path):
    workdir = shutil.copytree(STORED_ROOT / "workdir", tmp_path / "run")
    (workdir / "report.html").write_text("<html><title>run: medsearch report</title></html>")
    run_medsearch("report", workdir=workdir)
    assert "The source of patient identity was not recorded" in (workdir / "report.html").read_text()


def test_predict_and_evaluate_can_share_an_output_directory(tmp_path):
    flags = {"model": STORED_ROOT / "ensemble" / "model", "data": STORED_ROOT / "ensemble" / "data" / "manifest.csv"}
    for command in ("predict", "evaluate") * 2:
        run_medsearch(command, out=tmp_path, **flags)
    assert {path.name for path in tmp_path.glob("*.csv")} == {"predictions.csv", "cases.csv"}


def test_outputs_inside_the_data_directory_are_not_read_as_data(data_directory, segmentation_run):
    expected = inspect_data(data_directory)
    shutil.copytree(segmentation_run, data_directory / "run")
    flags = {"model": segmentation_run / "best", "data": data_directory}
    run_medsearch("evaluate", out=data_directory / "scores", cache_dir=data_directory / "cache", **flags)
    run_medsearch("predict", out=data_directory / "predicted_masks", **flags)
    run_medsearch("export", model=segmentation_run / "best", out=data_directory / "model.onnx")
    actual = inspect_data(data_directory)
    assert (actual["fingerprint"], actual["samples"]) == (expected["fingerprint"], 40)


@pytest.mark.parametrize("name", ["volume", "classifier"])
def test_each_subgroup_is_scored_like_a_manifest_of_its_own(name, tmp_path):
    data_directory = shutil.copytree(STORED_ROOT / name / "data", tmp_path / "data")
    header, *lines = (data_directory / "manifest.csv").read_text().splitlines()
    lines = [f"{line},{site}" for line, site in zip(lines, ["<b>", "", "<b>", "<b>"], strict=True)]

    def make_flags(lines):
        (data_directory / "manifest.csv").write_text("\n".join([f"{header},Site", *lines]))
        return {"model": STORED_ROOT / name / "model", "data": data_directory / "manifest.csv"}

    text = run_medsearch("evaluate", group_by="site", out=tmp_path, **make_flags(lines))
    subgroups = json.loads((tmp_path / "result.json").read_text())["subgroups"]["Site"]
    expected = json.loads(run_medsearch("evaluate", "--json", **make_flags([lines[0], *lines[2:]])))
    assert list(subgroups) == ["", "<b>"]
    assert [subgroups["<b>"][key] for key in ("count", "recall")] == [expected["count"], expected["recall"]]
    assert "(empty)" in text
    assert "<th>&lt;b&gt;</th>" in (tmp_path / "report.html").read_text()
    assert "no column 'sex'" in get_error_message("evaluate", group_by="sex", **make_flags(lines))
