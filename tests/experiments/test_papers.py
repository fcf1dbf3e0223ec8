"""The papers' flagfiles contain their settings, and their binaries run at toy_flags size."""

import pytest
from absl import flags
from absl.testing import flagsaver
from PIL import Image

from experiments import figures, ga_unet, hill_climbing
from experiments.study import FLAGFILE_DIRECTORY, format_duration, parse_search_options
from medsearch_jax.errors import UserError
from medsearch_jax.morphisms import PAPER_OPERATORS
from medsearch_jax.networks import named_genome
from medsearch_jax.networks.ga_unet import LEARNING_RATES
from tests.fixtures import harness

SHARED_RECIPE = {"schedule": "constant", "parts": 1, "settle": 0, "balance": False, "zoom": 0, "jitter": 0, "mixup": 0}


@pytest.fixture(autouse=True)
def mark_flags_as_parsed():
    with flagsaver.flagsaver():
        flags.FLAGS.mark_as_parsed()
        yield


def find_rows(text, name):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith(f"| {name} |")]


def test_every_flagfile_is_tested_here_and_describes_itself():
    paths = sorted(FLAGFILE_DIRECTORY.iterdir())
    assert [path.name for path in paths] == ["ga_unet.flags", "hill_climbing.flags"]
    for path in paths:
        assert all(f"# {heading}:" in path.read_text() for heading in ("Command", "Cost", "Expected"))


def test_ga_unet_flagfile_pins_the_paper():
    options = parse_search_options("ga_unet.flags", ["--data=D", "--workdir=W"])
    genetics = {"population": 10, "survivors": 5, "generations": 5, "crossover_rate": 0.5, "mutation_rate": 0.1}
    training = {"epochs": 20, "final_epochs": 100, "fitness": "accuracy", "loss": "dice", "weight_decay": 0}
    learning_rates = {"min_learning_rate": 1e-4, "max_learning_rate": 1e-3}
    no_augmentation = {"flips": "none", "rotation": 0, "shift": 0}
    other_options = {"strategy": "genetic", "trials": 10 + 4 * 5, "data": "D", "workdir": "W"}
    assert options == genetics | training | learning_rates | no_augmentation | SHARED_RECIPE | other_options
    assert tuple(learning_rates.values()) == LEARNING_RATES


def test_hill_climbing_flagfile_pins_the_paper():
    options = parse_search_options("hill_climbing.flags", ["--data=D", "--workdir=W"])
    climbing = {"strategy": "hill_climb", "climbs": 10, "children": 10, "mutations": 5, "trials": 1 + 10 * 11}
    epoch_counts = {"seed_epochs": 10, "epochs": 5, "final_epochs": 100, "folds": 5}
    training = {"optimizer": "adam", "learning_rate": 1e-3, "weight_decay": 5e-4, "batch_size": 256}
    images = {"image_size": 320, "uncertain": "negative", "flips": "horizontal", "shift": 0.1, "rotation": 10}
    space = {"genome": "seed_large", "operators": [o.name for o in PAPER_OPERATORS], "max_params": 2_000_000}
    other_options = {"fitness": "auc_weighted", "data": "D", "workdir": "W"}
    assert options == climbing | epoch_counts | training | images | space | SHARED_RECIPE | other_options


@pytest.mark.parametrize("paper", ga_unet.PUBLISHED_RESULTS.values(), ids=ga_unet.PUBLISHED_RESULTS)
def test_published_rows_belong_to_their_networks(paper):
    genome = named_genome(paper.network, channels=3 if paper.image_size == 128 else 1)
    assert paper.ga_unet[0] == f"{genome.params // 1000 / 1000} M"
    assert len(paper.ga_unet) == len(paper.unet) == len(ga_unet.HEADER) - 1


def test_ga_unet_at_toy_size(tiny_masks, tmp_path):
    toy_flags = {"data": tiny_masks, "image_size": 16, "max_params": 500, "trials": 1, "epochs": 1, "final_epochs": 2}
    with flagsaver.flagsaver(dataset="lung", runs=["search"]):
        ga_unet.main(harness.make_arguments(None, workdir=tmp_path, **toy_flags)[1:])
    workdir, text = tmp_path / "search", (tmp_path / "tables.md").read_text()
    result, trials = harness.read_result(workdir), harness.read_trials(workdir)
    assert find_rows(text, "GA-UNet, paper")[0][3] == "0.9812"
    assert find_rows(text, "search, ours")[0][1:4:2] == [str(result["params"]), f"{result['test']['dice']:.4f}"]
    assert trials[0]["note"] in text
    recipe = result["genome"]["recipe"]
    assert (recipe["loss"], recipe["crop"], recipe["rotation"]) == ("dice", None, 0)
    assert SHARED_RECIPE.items() <= recipe.items() and 1e-4 <= recipe["learning_rate"] <= 1e-3
    assert all(Image.open(tmp_path / name).width > 100 for name in ("curves.png", "examples.png"))

    # The command rejects a workdir with other settings, so it reads the flagfile as the binary does.
    harness.run_medsearch("search", flagfile=FLAGFILE_DIRECTORY / "ga_unet.flags", workdir=workdir, **toy_flags)
    assert harness.read_trials(workdir) == trials


def test_hill_climbing_at_toy_size(tiny_labels, tmp_path):
    genome_path, directory = harness.write_genome_file(tmp_path, segmentation=False), tmp_path / "study"
    toy_flags = {"data": tiny_labels, "image_size": 16, "batch_size": 8, "trials": 3, "children": 1, "mutations": 1}
    toy_flags |= {"seed_epochs": 1, "epochs": 1, "final_epochs": 2, "folds": 2}
    with flagsaver.flagsaver(seed_networks=[str(genome_path)], other_epochs=["1"], baselines=[str(genome_path)]):
        hill_climbing.main(harness.make_arguments(None, workdir=directory, **toy_flags)[1:])
    workdir, text = directory / "climb_tiny", (directory / "tables.md").read_text()
    result, trials = harness.read_result(workdir), harness.read_trials(workdir)
    assert [trial["stage"] for trial in trials] == ["search"] * 3 + ["final", "fold", "fold"]
    assert harness.read_result(directory / "climb_tiny_1_epochs")["genome"] == result["genome"]
    folds, val, test, _ = find_rows(text, "climb_tiny")
    assert folds[1] == "2 folds" and folds[-1].startswith(f"{result['folds']['mean']['auc_weighted']:.4f} ±")
    assert [val[-1], test[-1]] == [f"{result[split]['auc_weighted']:.4f}" for split in ("val", "test")]
    assert [find_rows(text, name)[-1][3] for name in ("climb_tiny_1_epochs", "tiny")] == ["1", "2"]
    assert Image.open(directory / "climbs.png").width > 100

    harness.run_medsearch(
        "search", flagfile=FLAGFILE_DIRECTORY / "hill_climbing.flags", workdir=workdir, genome=genome_path, **toy_flags
    )
    assert harness.read_trials(workdir) == trials


def test_the_wrong_task_is_rejected(tiny_masks, tmp_path):
    with pytest.raises(UserError, match="--data must be a classification data set"):
        hill_climbing.main([f"--data={tiny_masks}", f"--workdir={tmp_path}", "--image_size=16"])


def test_each_iteration_has_one_best_trial():
    rows = [(None, 0.5, 9), (0, 0.6, 9), (0, 0.7, 20), (0, 0.7, 12), (3, 0.65, 12), (3, None, 30)]
    trials = [
        {
            "id": i,
            "stage": "search",
            "parent": parent,
            "score": score,
            "params": params,
            "error": None if score else "x",
        }
        for i, (parent, score, params) in enumerate(rows)
    ]
    assert [trial["id"] for trial in figures.select_best_per_iteration(trials)] == [0, 3, 4]


def test_durations_can_exceed_24_hours():
    assert [format_duration(seconds) for seconds in (59.6, 90_143)] == ["00:01:00", "25:02:23"]
