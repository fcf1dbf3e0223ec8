"""The commands, on classification data."""

import json
import os
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.fixtures import generated
from tests.fixtures.harness import (
    get_error_message,
    read_result,
    read_table,
    read_trials,
    run_medsearch,
    write_genome_file,
)


def train_model(data, directory, **flags):
    text = run_medsearch(
        "train", data=data, workdir=directory / "run", genome=write_genome_file(directory, False), epochs=20, **flags
    )
    return directory / "run", text


def predict_test_rows(data, run, out):
    run_medsearch("predict", model=run / "best", data=data, out=out)
    pairs = zip(read_table(data), read_table(out / "predictions.csv"), strict=True)
    return zip(*((truth, row) for truth, row in pairs if truth["split"] == "test"), strict=True)


def test_binary_predictions_give_the_test_metrics(classification_run, tiny_labels, tmp_path):
    truths, rows = predict_test_rows(tiny_labels, classification_run, tmp_path)
    labels, test = np.array([truth["label"] for truth in truths]), read_result(classification_run)["test"]
    assert list(rows[0]) == ["image", "clear", "lesion", "predicted"]
    assert test["positive_class"] == "lesion"
    assert 0.8 < test["auc"] == pytest.approx(roc_auc_score(labels == "lesion", [float(r["lesion"]) for r in rows]))
    assert test["accuracy"] == pytest.approx(np.mean(labels == [row["predicted"] for row in rows]))
    assert (
        json.loads(run_medsearch("evaluate", "--json", model=classification_run / "best", data=tiny_labels))["auc"]
        == test["auc"]
    )
    assert "model.onnx" in run_medsearch("export", model=classification_run / "best", out=tmp_path / "model.onnx")


def test_multiclass_outputs_escape_names(tmp_path):
    classes = ("=1+1", "@x", "<script>c")
    data = generated.write_labels(tmp_path / "data", classes=classes, name="+case{:02}.png")
    run, _ = train_model(data, tmp_path)
    truths, rows = predict_test_rows(data, run, tmp_path)
    assert set(rows[0]) == {"image", "'=1+1", "'@x", "<script>c", "predicted"}
    assert all(row["image"].startswith("'+case") for row in (*rows, *read_table(run / "splits.csv")))
    assert all(sum(map(float, list(row.values())[1:-1])) == pytest.approx(1, abs=1e-5) for row in rows)
    is_correct = [row["predicted"].lstrip("'") == truth["label"] for truth, row in zip(truths, rows, strict=True)]
    assert read_result(run)["test"]["accuracy"] == pytest.approx(np.mean(is_correct))
    assert {row["predicted"] for row in rows} <= set(rows[0])
    assert "<script>c" not in (run / "report.html").read_text()


def test_multilabel_classes_are_named_and_scored_separately(tmp_path, capsys):
    data = generated.write_multilabel(tmp_path / "data")
    run, _ = train_model(data, tmp_path, labels="bright,dim")
    assert "bright" in capsys.readouterr().err
    truths, rows = predict_test_rows(data, run, tmp_path)
    aucs = [roc_auc_score([int(t[k]) for t in truths], [float(r[k]) for r in rows]) for k in ("dim", "bright")]
    assert read_result(run)["test"]["auc"] == pytest.approx(np.mean(aucs))
    assert {name for row in rows for name in row["predicted"].split("|")} <= {"", "dim", "bright"}
    assert "--labels=bright,dim\n" in (run / "replay.flags").read_text()


def test_class_directories_may_hold_names_that_are_not_utf8(tiny_labels, tmp_path):
    for i, row in enumerate(read_table(tiny_labels)):
        (tmp_path / "data" / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(
            tiny_labels.parent / row["image"], tmp_path / "data" / row["label"] / os.fsdecode(b"\xe9%d.png" % i)
        )
    run, _ = train_model(tmp_path / "data", tmp_path)
    run_medsearch("predict", model=run / "best", data=tmp_path / "data", out=tmp_path)
    for path in (run / "splits.csv", tmp_path / "predictions.csv"):
        assert [(tmp_path / "data" / row["image"]).is_file() for row in read_table(path)] == [True] * 40


@pytest.mark.parametrize("content", ["notes\n", "image,truth,predicted\r\na.png,clear,lesion\r\n"])
def test_predictions_replace_only_predictions(content, classification_run, tiny_labels, tmp_path):
    flags, path = {"model": classification_run / "best", "out": tmp_path}, tmp_path / "predictions.csv"
    run_medsearch("predict", data=tiny_labels, **flags)
    run_medsearch("predict", data=tiny_labels.parent / "images" / "case01.png", **flags)
    assert [row["image"] for row in read_table(path)] == ["case01.png"]
    path.write_bytes(content.encode())
    assert "predictions.csv" in get_error_message("predict", data=tiny_labels, **flags)
    assert path.read_bytes() == content.encode()


def test_folds_give_a_mean_and_std_and_do_not_change_the_model(classification_run, tiny_labels, tmp_path):
    run, text = train_model(tiny_labels, tmp_path, folds=3)
    folds = read_result(run)["folds"]
    assert [trial["fold"] for trial in read_trials(run)] == [None, 0, 1, 2]
    assert sum(fold["per_class"]["lesion"]["support"] for fold in folds["each"]) == 16
    assert folds["mean"]["auc"] == pytest.approx(np.mean([fold["auc"] for fold in folds["each"]]))
    assert folds["std"]["auc"] == pytest.approx(np.std([fold["auc"] for fold in folds["each"]], ddof=1))
    assert "3 folds" in text
    assert (run / "best" / "model.json").read_text() == (classification_run / "best" / "model.json").read_text()
