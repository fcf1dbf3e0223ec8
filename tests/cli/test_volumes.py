"""3D networks, from files to predictions."""

import json

import nibabel
import numpy as np
import pytest
from PIL import Image

import medsearch_jax as ms
from experiments.kill_points import read_outputs
from medsearch_jax.api import spatial_rank
from medsearch_jax.genome import Builder, Conv, GlobalPool, Recipe, to_json
from tests.fixtures.generated import write_manifest
from tests.fixtures.harness import get_error_message, read_result, read_table, run_medsearch, write_genome_file

CASE_COUNT = 20


def write_nifti(path, voxels, slice_spacing):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1, slice_spacing, 1])), path)
    return f"{path.parent.name}/{path.name}"


def write_cases(directory, segmentation):
    """Noise with a bright box. The target is the slices next to the box, which no 2D network can find."""
    rng, rows = np.random.default_rng(0), []
    for i in range(CASE_COUNT):
        shape = (12, 14, 8 + i % 3)
        x, y, z = rng.integers(1, np.array(shape) - 6)
        image, mask = rng.integers(0, 60, shape, np.int16), np.zeros(shape, np.uint8)
        image[x : x + 6, y : y + 6, z : z + 3] += 150 * (segmentation or i % 2)
        mask[x : x + 6, y : y + 6, [z - 1, z + 3]] = 1
        target = {"mask": write_nifti(directory / "masks" / f"{i}.nii", mask, 2)} if segmentation else {"label": i % 2}
        rows.append({"image": write_nifti(directory / "images" / f"{i}.nii", image, 2)} | target)
    return write_manifest(directory, rows)


def train_tiny_network(directory, segmentation, **flags):
    build = Builder(1, 3)
    x = build.unit(build.image, 6)
    build.add(Conv(1, kernel=1), x if segmentation else build.add(GlobalPool(), x))
    (directory / "tiny.json").write_text(json.dumps(to_json(build.genome(Recipe(learning_rate=0.05, batch_size=4)))))
    data = write_cases(directory, segmentation)
    run_medsearch("train", data=data, workdir=directory / "run", genome=directory / "tiny.json", epochs=40, **flags)
    return directory


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    return train_tiny_network(tmp_path_factory.mktemp("segmented"), True)


@pytest.fixture(scope="module")
def classified(tmp_path_factory):
    return train_tiny_network(tmp_path_factory.mktemp("classified"), False, folds=2)


def compute_dice(first, second):
    return 2 * (first * second).sum() / (first.sum() + second.sum())


def test_a_3d_network_learns_from_neighboring_slices_and_evaluate_agrees(segmented):
    test = read_result(segmented / "run")["test"]
    assert test["dice_per_volume"] > 0.8 and test["volumes"] == 4
    evaluation = ms.evaluate(ms.load_model(segmented / "run" / "best"), segmented / "manifest.csv")
    assert evaluation["dice_per_volume"] == pytest.approx(test["dice_per_volume"])


@pytest.mark.parametrize("factor", [1, 2])
def test_a_mask_returns_on_the_inputs_slice_spacing(segmented, tmp_path, factor):
    image, mask = (np.asarray(nibabel.load(segmented / name / "8.nii").dataobj) for name in ("images", "masks"))
    write_nifti(tmp_path / "new" / "scan.nii", image.repeat(factor, 2), 2 / factor)
    run_medsearch("predict", model=segmented / "run" / "best", data=tmp_path / "new", out=tmp_path / "out")
    predicted = np.asarray(nibabel.load(tmp_path / "out" / "scan.nii.gz").dataobj)
    assert compute_dice(predicted, mask.repeat(factor, 2)) > (0.8 if factor == 1 else 0.6)


def test_tiles_give_the_prediction_of_the_whole_volume(segmented, monkeypatch):
    model = ms.load_model(segmented / "run" / "best")
    volume = np.tile(np.asarray(nibabel.load(segmented / "images" / "8.nii").dataobj).T, (4, 3, 3))[..., None]
    (expected,) = model.predict([volume])
    monkeypatch.setattr("medsearch_jax.model.inference.VOLUME_TILE_SIDE", 8)
    (actual,) = model.predict([volume])
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


def test_a_replay_is_bitwise_identical(segmented, tmp_path):
    run_medsearch("train", flagfile=segmented / "run" / "replay.flags", workdir=tmp_path / "run")
    assert read_outputs(tmp_path / "run") == read_outputs(segmented / "run")


def test_the_report_shows_three_planes_of_each_example(segmented):
    examples = json.loads((segmented / "run" / "details.json").read_text())["breakdown"]["examples"]
    page = (segmented / "run" / "report.html").read_text(encoding="utf-8")
    assert [len(example["views"]) for example in examples] == [2] * len(examples)
    assert all(view["prediction"] in page for view in examples[0]["views"])


def test_a_single_image_is_refused(segmented, tmp_path):
    Image.fromarray(np.arange(168, dtype=np.uint8).reshape(12, 14)).save(tmp_path / "a.png")
    message = get_error_message(
        "predict", model=segmented / "run" / "best", data=tmp_path / "a.png", out=tmp_path / "out"
    )
    assert "the model is 3D" in message


def test_a_volume_gets_one_label(classified, tmp_path):
    result = read_result(classified / "run")
    assert (result["test"]["count"], result["test"]["auc"]) == (4, 1) and result["folds"]
    run_medsearch("predict", model=classified / "run" / "best", data=classified / "images", out=tmp_path)
    rows = read_table(tmp_path / "predictions.csv")
    assert len(rows) == CASE_COUNT
    scores = {parity: [float(row["1"]) for row in rows if int(row["image"][:-4]) % 2 == parity] for parity in (0, 1)}
    assert max(scores[0]) < min(scores[1])


@pytest.mark.parametrize("strategy", ["pareto", "hill_climb", "genetic"])
def test_a_search_on_volumes_is_3d_by_default(strategy, segmented, tmp_path):
    flags = {"trials": 1, "epochs": 1, "final_epochs": 1, "optimizer": "sgd", "parts": 1}
    flags["max_params"] = 60_000 if strategy == "genetic" else 1500
    run_medsearch("search", data=segmented / "manifest.csv", workdir=tmp_path / "run", strategy=strategy, **flags)
    assert ms.load_model(tmp_path / "run" / "best").genome.spatial_rank == 3


def test_a_2d_genome_stays_2d_unless_it_is_inflated(segmented, tmp_path):
    flags = {"data": segmented / "manifest.csv", "genome": write_genome_file(tmp_path), "epochs": 1}
    for spatial_dims, expected in (("auto", 2), (3, 3)):
        run_medsearch("train", workdir=tmp_path / str(spatial_dims), spatial_dims=spatial_dims, **flags)
        assert ms.load_model(tmp_path / str(spatial_dims) / "best").genome.spatial_rank == expected


def test_large_volumes_are_segmented_as_slices_by_default(segmented, monkeypatch):
    data = ms.load(segmented / "manifest.csv")
    assert spatial_rank.choose_spatial_rank(data, "auto", None) == 3
    monkeypatch.setattr(spatial_rank, "MAX_AUTOMATIC_VOXEL_COUNT", 1000)
    assert [spatial_rank.choose_spatial_rank(data, flag, None) for flag in ("auto", "3")] == [2, 3]


def test_contradictory_ranks_are_errors(segmented, tiny_masks, tmp_path):
    flags = {"workdir": tmp_path / "run", "genome": "compact_unet_3d"}
    assert "contradicts" in get_error_message("train", data=segmented / "manifest.csv", spatial_dims=2, **flags)
    assert "needs volumes" in get_error_message("train", data=tiny_masks, **flags)
