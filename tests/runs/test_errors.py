"""What a run rejects, with nothing overwritten."""

import json
import shutil
from unittest import mock

import pytest

from experiments.kill_points import read_outputs
from medsearch_jax.api import outputs, runs
from medsearch_jax.errors import UserError
from medsearch_jax.store.workdir import open_workdir
from tests.fixtures import generated
from tests.fixtures.harness import make_arguments, read_contents, write_genome_file, run_python, get_error_message, read_result, read_trials


@pytest.fixture
def get_run_error(flags):
    def run(workdir, **changes):
        before = read_contents(workdir)
        message = get_error_message("search", workdir=workdir, **flags | changes)
        assert before.items() <= read_contents(workdir).items()
        return message

    return run


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"seed": 1}, "with --seed=0, and this run is with --seed=1"),
        ({"max_params": 99}, "without --max_params"),
        ({"image_size": 8}, "--image_size=8"),
        ({"strategy": "genetic"}, "--strategy=rates"),
        ({"trials": 3}, "--trials=4"),
    ],
)
def test_other_settings(changes, expected, get_run_error, moved_run):
    assert expected in get_run_error(moved_run, **changes)


def test_other_data(get_run_error, moved_run, tmp_path):
    assert "other data" in get_run_error(moved_run, data=generated.write_masks(tmp_path / "data", seed=1))


def test_another_command_or_genome(segmentation_run, tiny_masks, tmp_path):
    workdir, genome = shutil.copytree(segmentation_run, tmp_path / "run"), write_genome_file(tmp_path)
    genome.write_text(genome.read_text().replace("0.05", "0.01"))
    same = {"data": tiny_masks, "workdir": workdir, "genome": genome, "epochs": 20}
    assert "medsearch train" in get_error_message("search", **same)
    assert "another genome" in get_error_message("train", **same)
    assert read_contents(workdir) == read_contents(segmentation_run)


def test_a_foreign_directory(get_run_error, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "thesis.txt" in get_run_error(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_directory_that_was_filled_after_a_failed_start(get_run_error, tmp_path):
    get_run_error(tmp_path, data=tmp_path / "absent.csv")
    (tmp_path / "result.json").write_text("mine")
    assert "result.json" in get_run_error(tmp_path)


def test_a_second_process(flags, moved_run):
    with open_workdir(moved_run):
        process = run_python("-m", "medsearch_jax", *make_arguments("search", data=flags["data"], workdir=moved_run))
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "Another process" in process.stderr


@pytest.mark.parametrize("directory", ["best", "front"])
def test_a_users_file_among_the_models(directory, flags, search, moved_run):
    before, user_file = read_result(moved_run), moved_run / directory / "model.onnx"
    user_file.write_text("mine")
    assert str(user_file) in get_error_message("search", workdir=moved_run, **flags | {"trials": 5})
    assert (user_file.read_text(), read_result(moved_run)) == ("mine", before)
    user_file.unlink()
    assert "5 trials" in search(moved_run, trials=5)


@pytest.mark.parametrize("writes", [1, 9, 20, 27])
def test_a_full_disk_until_space_is_freed(writes, flags, search, reference_run, tmp_path):
    disk_usages = [mock.Mock(free=2**40)] * writes + [mock.Mock(free=0)] * 9
    with mock.patch("shutil.disk_usage", side_effect=disk_usages):
        assert "is full" in get_error_message("search", workdir=tmp_path, **flags)
    search(tmp_path)
    assert read_outputs(tmp_path) == read_outputs(reference_run)


def test_a_full_disk_keeps_an_earlier_result(flags, moved_run, monkeypatch):
    def write_run_outputs(*arguments, **keywords):
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=0)):
            original_publish(*arguments, **keywords)

    original_publish, before = outputs.write_run_outputs, read_result(moved_run)
    monkeypatch.setattr(outputs, "write_run_outputs", write_run_outputs)
    assert "is full" in get_error_message("search", workdir=moved_run, **flags | {"trials": 5})
    assert read_result(moved_run) == before


def test_a_budget_that_starting_up_has_spent(tiny_masks, clock, tmp_path):
    with pytest.raises(UserError, match="--budget=20s is too short"):
        runs.run_search(tiny_masks, tmp_path, strategy="rates", budget="20s", started=clock.now - 15)
    assert runs.run_search(tiny_masks, tmp_path, strategy="rates", budget="21s", seed=1).result["finished"]


@pytest.mark.parametrize("name", ["run.json", "journal.jsonl", "trials.jsonl", "result.json", "details.json"])
@pytest.mark.parametrize("content", ['{"version": 1\n', "[]\n"])
def test_a_corrupt_record(name, content, get_run_error, moved_run):
    (moved_run / name).write_text(content)
    assert f"{name} is corrupt" in get_run_error(moved_run)
    if name != "journal.jsonl":
        assert f"{name} is corrupt" in get_error_message("report", workdir=moved_run)


@pytest.mark.parametrize("name", ["run.json", "journal.jsonl"])
def test_a_missing_record(name, get_run_error, moved_run):
    (moved_run / name).unlink()
    assert f"no {name}" in get_run_error(moved_run, seed=1)


def test_missing_weights(flags, moved_run):
    shutil.rmtree(moved_run / "state")
    assert "weights-" in get_error_message("search", workdir=moved_run, **flags | {"trials": 5})
    assert read_result(moved_run)["finished"]


def test_a_newer_workdir(get_run_error, moved_run):
    (moved_run / "run.json").write_text('{"version": 99}')
    assert "run.json has format version 99" in get_run_error(moved_run)
    assert "Upgrade" in get_error_message("report", workdir=moved_run)


def test_trials_that_this_release_would_not_choose(get_run_error, moved_run):
    (moved_run / "trials.jsonl").write_text(
        "".join(json.dumps(t | {"digest": "other"}) + "\n" for t in read_trials(moved_run))
    )
    assert "cannot be resumed" in get_run_error(moved_run)
