"""The commands, on segmentation data."""

import json
import shutil

import nibabel
import numpy as np
import onnxruntime
import pydicom
import pytest
from PIL import Image

from tests.fixtures import generated
from tests.fixtures.harness import (
    get_error_message,
    read_contents,
    read_result,
    read_table,
    run_medsearch,
    write_genome_file,
)


def read_mask(path):
    return np.asarray(nibabel.load(path).dataobj if path.suffix == ".gz" else Image.open(path))


def compute_dice_of_predictions(manifest, workdir, out):
    run_medsearch("predict", model=workdir / "best", data=manifest, out=out)
    rows = [row for row in read_table(manifest) if row["split"] == "test"]
    pairs = [(read_mask(manifest.parent / row["mask"]), read_mask(out / row["image"].split("/")[-1])) for row in rows]
    assert all(truth.shape == written.shape for truth, written in pairs)
    truth, written = (np.concatenate([mask.ravel() for mask in masks]) for masks in zip(*pairs, strict=True))
    assert set(written) <= set(truth)
    return np.mean(
        [2 * np.sum((truth == v) & (written == v)) / np.sum([truth == v, written == v]) for v in set(truth) - {0}]
    )


def train_model(manifest, directory, **flags):
    run_medsearch(
        "train", data=manifest, workdir=directory / "run", genome=write_genome_file(directory), epochs=20, **flags
    )
    return directory / "run"


def test_workdir_holds_the_documented_outputs(segmentation_run, tiny_masks):
    actual = read_result(segmentation_run)
    assert {"task", "params", "flops", "seconds", "trials", "val", "test"} <= actual.keys()
    assert {"dice", "iou", "precision", "recall", "specificity", "accuracy", "auc"} <= actual["test"].keys()
    assert read_table(segmentation_run / "splits.csv") == [
        {"image": r["image"], "split": r["split"]} for r in read_table(tiny_masks)
    ]
    cases = [case for case in read_table(segmentation_run / "cases.csv") if case["split"] == "test"]
    assert np.mean([float(case["dice"]) for case in cases]) == pytest.approx(actual["test"]["dice_per_image"])
    assert all((segmentation_run / point["path"] / "genome.json").is_file() for point in actual["front"])
    assert "<html" in (segmentation_run / "report.html").read_text()


def test_written_masks_give_the_test_dice(segmentation_run, tiny_masks, tmp_path):
    assert read_result(segmentation_run)["test"]["dice"] == pytest.approx(
        compute_dice_of_predictions(tiny_masks, segmentation_run, tmp_path)
    )
    assert read_result(segmentation_run)["test"]["dice"] > 0.8


@pytest.mark.parametrize("image_size", [None, 16])
def test_written_multiclass_masks_of_several_sizes_give_the_test_dice(image_size, tmp_path):
    data = generated.write_masks(tmp_path / "data", 20, values=(0, 7, 200), shapes=((16, 16), (27, 21)))
    run = train_model(data, tmp_path, image_size=image_size)
    assert (
        0.3
        < read_result(run)["test"]["dice"]
        == pytest.approx(compute_dice_of_predictions(data, run, tmp_path / "out"))
    )
    metrics = json.loads(run_medsearch("evaluate", "--json", model=run / "best", data=data))
    assert metrics["dice"] == pytest.approx(read_result(run)["test"]["dice"])


def test_written_nifti_volumes_give_the_test_dice_on_their_own_grid(tmp_path):
    rng, affine, rows = np.random.default_rng(0), np.diag([-0.5, 0.5, 3.0, 1.0]), []
    for i in range(10):
        rows.append({"image": f"scan{i}.nii.gz", "mask": f"truth{i}.nii.gz"})
        for name, slices in zip(
            rows[-1].values(), zip(*(generated.make_scene(rng) for _ in range(4)), strict=True), strict=True
        ):
            nibabel.save(nibabel.Nifti1Image(np.stack(slices, -1), affine), tmp_path / name)
    data = generated.write_manifest(tmp_path, rows)
    run = train_model(data, tmp_path)
    assert (
        0.7
        < read_result(run)["test"]["dice"]
        == pytest.approx(compute_dice_of_predictions(data, run, tmp_path / "out"))
    )
    np.testing.assert_array_equal(nibabel.load(tmp_path / "out" / "scan0.nii.gz").affine, affine)


def test_evaluate_says_how_many_rows_the_model_trained_on(segmentation_run, tiny_masks, tmp_path):
    marked = json.loads(run_medsearch("evaluate", "--json", model=segmentation_run / "best", data=tiny_masks))
    assert (marked["rows"], marked["trained_on"], marked["dice"]) == (
        "test",
        0,
        read_result(segmentation_run)["test"]["dice"],
    )
    lines = ["image,mask"]
    for i, row in enumerate(read_table(tiny_masks)):
        lines.append(
            ",".join(str(shutil.copy(tiny_masks.parent / row[k], tmp_path / f"{k}{i}.png")) for k in ("image", "mask"))
        )
    (tmp_path / "renamed.csv").write_text("\n".join(lines))
    text = run_medsearch("evaluate", model=segmentation_run / "best", data=tmp_path / "renamed.csv")
    assert "all rows" in text
    assert "trained on 24 " in text


def test_unreadable_file_is_named_and_the_others_are_predicted(segmentation_run, tiny_masks, tmp_path):
    images = shutil.copytree(tiny_masks.parent / "images", tmp_path / "images")
    (images / "case03.png").write_bytes(b"no image")
    assert "case03.png" in get_error_message(
        "predict", model=segmentation_run / "best", data=images, out=tmp_path / "out"
    )
    assert len(list((tmp_path / "out").iterdir())) == 39


def test_predict_keeps_its_inputs(segmentation_run, tiny_masks, tmp_path):
    images = shutil.copytree(tiny_masks.parent / "images", tmp_path / "images")
    assert "--out" in get_error_message("predict", model=segmentation_run / "best", data=images, out=images)
    assert read_contents(images) == read_contents(tiny_masks.parent / "images")


def test_export_writes_a_model_that_onnx_runtime_opens(segmentation_run, tmp_path):
    assert "model.onnx" in run_medsearch("export", model=segmentation_run / "best", out=tmp_path / "model.onnx")
    assert len(onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()) == 1


def test_no_dicom_tag_reaches_an_output_and_no_name_a_model(tmp_path):
    directory, rng, rows = tmp_path / "SECRETFOLDER", np.random.default_rng(0), []
    for i in range(20):
        pixels, classes = generated.make_scene(rng)
        rows.append({"image": f"SECRETFILE{i}.dcm", "mask": generated.write_image(directory, f"m{i}.png", classes)})
        scan = pydicom.Dataset()
        scan.PatientName, scan.PatientID, scan.InstitutionName = "SECRETTAG^A", f"SECRETTAG{i}", "SECRETTAG"
        scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        scan.set_pixel_data(pixels, "MONOCHROME2", 8)
        scan.save_as(directory / rows[-1]["image"], enforce_file_format=True)
    run = train_model(generated.write_manifest(directory, rows), directory)
    run_medsearch("predict", model=run / "best", data=directory / "manifest.csv", out=run / "masks")
    for name, content in read_contents(run).items():
        assert b"SECRETTAG" not in content, name
        if name.startswith(("best", "front")):
            assert b"SECRET" not in content, name
            assert b"patient" not in content, name
