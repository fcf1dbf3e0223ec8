import json
from html.parser import HTMLParser

import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.genome import to_json
from medsearch_jax.networks import NAMED, named_genome
from medsearch_jax.report import format_summary, write_report
from medsearch_jax.report.charts import Axis, Point, Series, layout_chart
from medsearch_jax.report.diagram import layout_diagram
from medsearch_jax.report.history import summarize_trials
from tests.report.samples import (
    make_box_masks,
    make_classification_data,
    make_model,
    make_segmentation_data,
    make_trial,
    rename_rows,
    write_workdir,
)

MARKUP = '<blink x="1">&amp;</title>{{ 7 }}'
DATA = {
    "binary segmentation": lambda: make_segmentation_data(make_box_masks(), classes=["background", MARKUP]),
    "volumes": lambda: make_segmentation_data(make_box_masks(6, 3, depth=4), classes=["background", "a", MARKUP]),
    "binary": lambda: make_classification_data(np.arange(60) % 2, classes=["a", MARKUP]),
    "multiclass": lambda: make_classification_data(np.arange(60) // 3 % 3, classes=["a", "items", MARKUP]),
    "multilabel": lambda: make_classification_data(
        np.c_[np.arange(60) % 2, np.arange(60) % 6 < 2], classes=[MARKUP, "rare"]
    ),
}


class Page(HTMLParser):
    def __init__(self, workdir):
        super().__init__()
        self.tags, self.links, self.fragments = set(), [], []
        self.feed(write_report(workdir).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.fragments).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.fragments.append(data)


@pytest.fixture(scope="module")
def dataset():
    return make_segmentation_data(make_box_masks())


@pytest.mark.parametrize("task_name", DATA)
def test_page_is_complete_and_offline_and_escapes_names(task_name, tmp_path):
    result = write_workdir(tmp_path, rename_rows(DATA[task_name](), f"{MARKUP}\udcff#"))
    page, is_segmentation = Page(tmp_path), result["task"] == "segmentation"
    expected = [
        "Finished",
        "2.5 kB",
        "Latency",
        "Score against size",
        "Best score over time",
        "Lineage of the selected model",
    ]
    expected += ["Training loss", "--seed=0", "0.10.2", "Methods", "widen (2)", f"{MARKUP}?#"]
    expected += ["HD95 (px)", "Prediction"] if is_segmentation else ["ROC curve", "Calibration", "confusion matrix"]
    expected += [f"{result['test']['dice' if is_segmentation else 'auc']:.4f}"]
    assert [words for words in expected if words not in page.text] == []
    assert ("No intervals: 2 independent groups" in page.text) == (task_name == "volumes")
    assert not {"blink", "script", "link"} & page.tags
    assert all(link.startswith(("#", "data:image/")) for link in page.links)
    assert "None" not in page.text and "nan" not in page.text.split()
    assert f"{result['test']['recall']:.4f}" in format_summary(result)


def test_run_can_be_reported_at_every_stage(dataset, tmp_path):
    write_workdir(tmp_path, dataset, finished=False, best_trial=99)
    assert "best trial that has ended" in Page(tmp_path).text
    (tmp_path / "result.json").unlink()
    log = tmp_path / "trials.jsonl"
    log.write_bytes(log.read_bytes()[:-40])
    text = Page(tmp_path).text
    assert "Unfinished" in text and "7 trials" in text and "Best pooled Dice so far 0.8600" in text
    log.write_text(json.dumps(make_trial(make_model(dataset), 0, score=None, curve=[], error=MARKUP)) + "\n")
    assert f"Failed trials 1 trial {MARKUP}" in Page(tmp_path).text
    log.unlink()
    assert "no trial has ended yet" in Page(tmp_path).text


def test_finished_run_that_is_being_extended_is_unfinished(dataset, tmp_path):
    write_workdir(tmp_path, dataset, records=7)
    assert "Unfinished" in Page(tmp_path).text


def test_another_models_details_are_omitted_and_newer_ones_rejected(dataset, tmp_path):
    write_workdir(tmp_path, dataset, test=None)
    text = Page(tmp_path).text
    assert "No test split was scored" in text and "Worst cases" not in text
    (tmp_path / "details.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match=r"details\.json has format version 99"):
        write_report(tmp_path)


def test_summary_labels_what_chose_the_model_and_counts_leaks(dataset, tmp_path):
    folds = {"count": 5, "mean": {"dice": 0.9, "iou": None}, "std": {"dice": 0.01, "iou": None}, "each": []}
    text = format_summary(write_workdir(tmp_path, dataset, folds=folds, near_copies={"test": 3}))
    assert text.count("the data that chose the model") == 2
    assert "3 of 12 test images have a near-duplicate" in text
    assert "Dice 0.9000 +/- 0.0100" in text
    assert "5 folds" in Page(tmp_path).text


def test_perfect_score_warns_that_its_interval_is_too_narrow(tmp_path):
    result = write_workdir(tmp_path, make_segmentation_data(make_box_masks(), noise_std=1))
    assert result["test"]["intervals"]["dice"] == [1, 1]
    assert "understates the uncertainty" in format_summary(result)


def test_front_excludes_folds_and_failures_and_the_lineage_follows_parents(dataset):
    model = make_model(dataset)
    trials = [make_trial(model, number) for number in range(7)]
    trials += [make_trial(model, 7, stage="fold", score=1.0), make_trial(model, 8, score=None, error="NaN")]
    actual = summarize_trials(trials, None, "dice")
    assert [point["trial"] for point in actual["front"]] == [0, 5, 6]
    assert [step["id"] for step in actual["lineage"]] == [0, 1, 3, 6]


@pytest.mark.parametrize("name", NAMED)
def test_diagram_holds_every_weight_and_link(name):
    genome = named_genome(name)
    layout = layout_diagram(to_json(genome))
    assert sum(block["params"] for block in layout["blocks"]) == genome.params
    assert len(layout["edges"]) - len(layout["blocks"]) == sum(len(node.inputs) - 1 for node in genome.nodes)


def test_unknown_op_type_omits_only_the_diagram(dataset, tmp_path):
    genome = to_json(make_model(dataset).genome)
    genome["nodes"][2]["kind"] = "FromAFork"
    write_workdir(tmp_path, dataset, genome=genome)
    assert "op type from outside" in Page(tmp_path).text


@pytest.mark.parametrize("seed", range(40))
def test_charts_keep_their_points_in_the_box_and_have_distinct_ticks(seed):
    rng = np.random.default_rng(seed)
    values = 10 ** rng.uniform(0, 6) * (1 + 10 ** rng.uniform(-3, 3) * rng.random((rng.integers(1, 5), 2)))
    layout = layout_chart(
        "", Axis("", log=True), Axis(""), [Series("", [Point(*row) for row in values.tolist()], "red")]
    )
    left, top, right, bottom = layout["box"]
    assert all(left < p.x < right and top < p.y < bottom for p, _ in layout["series"][0]["markers"])
    for ticks in (layout["x"]["ticks"], layout["y"]["ticks"]):
        assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 9


def test_edited_or_foreign_report_is_kept(dataset, tmp_path):
    write_workdir(tmp_path, dataset)
    path = write_report(tmp_path)
    for content in (path.read_bytes().replace(b"<h2>", b"<h2>My note: "), b"<html>mine</html>"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"report\.html.*so it is kept"):
            write_report(tmp_path)
        assert path.read_bytes() == content
