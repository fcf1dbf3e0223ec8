"""Every output states patient identity, near-duplicates across splits, and skipped files."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import medsearch_jax as ms
from tests.fixtures.harness import get_error_message, read_result, read_table, run_medsearch, write_genome_file

SPLITS = ["train"] * 8 + ["val"] * 2 + ["test"] * 6
# The first two test images are JPEG copies of training images.
ORIGINAL_INDICES = {10: 0, 11: 1}


def write_manifest(path, rows, header="image,mask,split"):
    path.write_text("\n".join([header, *(",".join(row) for row in rows)]))
    return path


@pytest.fixture(scope="module")
def leaky_run(tmp_path_factory):
    """A run without patients, with two near-duplicates in the test split and one unreadable training image."""
    directory, rows = tmp_path_factory.mktemp("leaky_run"), []
    for index, split in enumerate(SPLITS):
        noise = np.random.default_rng(ORIGINAL_INDICES.get(index, index)).normal(size=(32, 32))
        image = np.clip(128 + 150 * ndimage.gaussian_filter(noise, 1), 0, 255).astype(np.uint8)
        rows.append([f"{index}.jpg" if index in ORIGINAL_INDICES else f"{index}.png", f"{index}_mask.png", split])
        Image.fromarray(image).save(directory / rows[-1][0], quality=95)
        Image.fromarray(np.uint8(255) * (image > 150)).save(directory / rows[-1][1])
    (directory / "corrupt.png").write_bytes(b"not an image")
    data = write_manifest(directory / "data.csv", [*rows, ["corrupt.png", "0_mask.png", "train"]])
    flags = {"data": data, "workdir": directory / "run", "genome": write_genome_file(directory), "epochs": 10}
    text = run_medsearch("train", "--skip_invalid", **flags)
    return SimpleNamespace(directory=directory, rows=rows, text=text, **flags)


def evaluate_json(run, data, *words, **flags):
    return json.loads(run_medsearch("evaluate", "--json", *words, model=run.workdir / "best", data=data, **flags))


def test_run_leads_with_the_test_images_without_near_duplicates(leaky_run):
    actual = read_result(leaky_run.workdir)
    unique, full = actual["test_without_near_copies"], actual["test"]
    expected = evaluate_json(leaky_run, write_manifest(leaky_run.directory / "unique.csv", leaky_run.rows[12:]))
    assert (unique["count"], full["count"], actual["near_copies"]["test"]) == (4, 6, 2)
    assert unique["dice"] == expected["dice"] != full["dice"]
    page = (leaky_run.workdir / "report.html").read_text().partition("<main>")[2]
    for output in (leaky_run.text, page):
        assert output.index(f"{unique['dice_per_image']:.4f}") < output.index(f"{full['dice_per_image']:.4f}")
        assert "2 of 6 test images have a near-duplicate" in output
    cases = read_table(leaky_run.workdir / "cases.csv")
    assert [case["case"] for case in cases if case["near_copy"] == "1"] == ["10.jpg", "11.jpg"]


def test_evaluate_detects_recompressed_training_images(leaky_run):
    actual = evaluate_json(leaky_run, leaky_run.data, "--skip_invalid")
    assert (actual["trained_on"], actual["trained_on_identical"], actual["near_copies_checked"]) == (2, 0, True)
    assert actual["test_without_near_copies"] == read_result(leaky_run.workdir)["test_without_near_copies"]
    only_copies = write_manifest(leaky_run.directory / "copies.csv", leaky_run.rows[10:12])
    assert evaluate_json(leaky_run, only_copies)["test_without_near_copies"] is None
    assert "trained on 2 " in run_medsearch("evaluate", model=leaky_run.workdir / "best", data=only_copies)


def test_outputs_say_that_patients_are_unknown(leaky_run, tmp_path):
    text = run_medsearch(
        "evaluate", "--skip_invalid", model=leaky_run.workdir / "best", data=leaky_run.data, out=tmp_path
    )
    pages = [(directory / "report.html").read_text() for directory in (leaky_run.workdir, tmp_path)]
    for output in (leaky_run.text, text, *pages):
        assert "Patients are unknown" in output
        assert "by patient" not in output
    assert read_result(leaky_run.workdir)["patient_source"] is read_result(tmp_path)["patient_source"] is None


def test_outputs_name_the_patient_column(segmentation_run, tiny_masks):
    patient_source = read_result(segmentation_run)["patient_source"]
    assert "patient" in patient_source
    assert "Patients are identified by" in (segmentation_run / "report.html").read_text()
    assert patient_source in run_medsearch("evaluate", model=segmentation_run / "best", data=tiny_masks)


def test_skipped_files_are_listed(leaky_run):
    (row,) = read_table(leaky_run.workdir / "skipped_files.csv")
    assert row["file"] == "corrupt.png" and row["reason"]
    assert "1 invalid file" in leaky_run.text
    assert "corrupt.png" in (leaky_run.workdir / "report.html").read_text().partition("<h3>Skipped files")[2]
    assert "--skip_invalid=True" in (leaky_run.workdir / "replay.flags").read_text()


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_another_bit_depth_needs_allow_mismatch(command, leaky_run, tmp_path):
    Image.fromarray(np.uint16(257) * Image.open(leaky_run.directory / "12.png")).save(tmp_path / "deep.png")
    rows = [["deep.png", str(leaky_run.directory / "12_mask.png")]]
    flags = {"model": leaky_run.workdir / "best", "out": tmp_path / "out", "image_column": "scan"}
    flags["data"] = write_manifest(tmp_path / "data.csv", rows, "scan,mask")
    assert "--allow_mismatch" in get_error_message(command, **flags)
    run_medsearch(command, "--allow_mismatch", **flags)
    assert (tmp_path / "out" / ("deep.png" if command == "predict" else "cases.csv")).is_file()


def test_blank_slices_are_duplicates_only_in_a_duplicate_volume(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("seen", "unseen"):
        volume = rng.integers(255, size=(32, 32, 3), dtype=np.uint8) * np.uint8([0, 1, 1])
        for suffix, voxels in {"": volume, "_mask": np.uint8(volume > 128)}.items():
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / f"{name}{suffix}.nii")
    data = write_manifest(
        tmp_path / "data.csv", [[f"{n}.nii", f"{n}_mask.nii"] for n in ("seen", "unseen")], "image,mask"
    )
    model = ms.load_model(Path(__file__).parents[1] / "fixtures" / "stored" / "v1" / "model")
    dataset = ms.load(data, reference_schema=model.schema)
    model = dataclasses.replace(model, trained_on=dataset.hashes[:3], perceptual_hashes=dataset.perceptual_hashes[:3])
    actual = ms.evaluate(model, data)
    assert (actual["trained_on"], actual["trained_on_identical"], actual["test_without_near_copies"]["count"]) == (
        3,
        3,
        3,
    )
