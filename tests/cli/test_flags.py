"""Help, flags, and mistakes."""

import json
import re

import pytest

from medsearch_jax.cli.commands import COMMANDS
from medsearch_jax.cli.extensions import load_extensions
from tests.fixtures.harness import get_error_message, run_medsearch, run_python, write_genome_file

DOCUMENTED_FLAGS = {
    "search": {"data", "workdir", "strategy", "budget", "trials", "max_params", "image_size", "seed", "ray_address"},
    "train": {"data", "workdir", "genome", "epochs", "folds", "seed"},
    "inspect": {"data", "json"},
    "predict": {"model", "data", "out"},
    "evaluate": {"model", "data", "json", "out"},
    "export": {"model", "out"},
    "report": {"workdir"},
}


@pytest.mark.parametrize("command", DOCUMENTED_FLAGS)
def test_help_lists_a_commands_own_flags_alone(command):
    listed_flags = set(re.findall(r"^  --(\w+) ", run_medsearch(command, "--help"), re.MULTILINE))
    assert listed_flags == {flag.name for flag in [*COMMANDS[command].flags, *load_extensions(command, [])]} | {
        "flagfile"
    }
    assert ("population" in listed_flags) == ("climbs" in listed_flags) == (command == "search")
    assert listed_flags & {"model", "out", "workdir", "strategy"} <= DOCUMENTED_FLAGS[command] <= listed_flags
    assert f"\n  {command} " in run_medsearch("--help")


def test_help_imports_no_jax():
    code = f"""
import sys
from medsearch_jax.cli.main import main
for command in {list(COMMANDS)}:
    main([command, "--help"])
assert not {{"jax", "flax", "orbax", "sklearn"}} & sys.modules.keys()
"""
    process = run_python("-c", code)
    assert (process.returncode, process.stderr) == (0, "")


def test_a_mistake_is_one_line_on_standard_error(tmp_path):
    process = run_python("-m", "medsearch_jax", "inspect", "--data=absent.csv", cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert "absent.csv" in process.stderr


def test_a_flagfile_gives_flags_and_a_tilde_is_the_home(tiny_masks, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "flags").write_text(f"# A comment\n--data={tiny_masks}\n--json\n--sheet=~/sheet.png\n")
    summary = json.loads(run_medsearch("inspect", flagfile=tmp_path / "flags"))
    assert (summary["task"], summary["samples"], len(summary["classes"])) == ("segmentation", 40, 2)
    assert [summary["counts"][split] for split in ("train", "val", "test")] == [24, 8, 8]
    assert (tmp_path / "sheet.png").is_file()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serch", "'serch' is no command"),
        ("search --workdir=W", "--data is missing"),
        ("search DATA --workdir=W extra", "'extra' is no flag"),
        ("search DATA --workdir=W --trails=3", "trails"),
        ("search DATA --workdir=W --trials=many", "--trials"),
        ("search DATA --workdir=W --trials=0", "--trials"),
        ("search DATA --workdir=W --trials=3 --budget=1m", "Give one of them"),
        ("search DATA --workdir=W --budget=5", "--budget=5"),
        ("search DATA --workdir=W --budget=1s", "too short"),
        ("search DATA --workdir=W --strategy=best", "--strategy=best"),
        ("search DATA --workdir=W --strategy=absent:Mine", "No module named 'absent'"),
        ("search DATA --workdir=W --strategy=json:Mine", "no attribute 'Mine'"),
        ("search DATA --workdir=W --strategy=json:loads", "is no strategy"),
        ("search DATA --workdir=W --operators=json:JSONDecoder", "is no morphism"),
        ("search DATA --workdir=W --import=my/ops.py", "must name a Python module"),
        ("search DATA --workdir=W --population=4", "--strategy=genetic or random, not of pareto"),
        ("search DATA --workdir=W --strategy=genetic --mutation_rate=2", "from 0 to 1, not 2"),
        ("search DATA --workdir=W --compile=units", "compile"),
        ("search DATA --workdir=W --operators=melt", "--operators=melt"),
        ("search DATA --workdir=W --optimizer=newton", "newton"),
        ("search DATA --workdir=W --fitness=auc", "--fitness=auc"),
        ("search DATA --workdir=W --image_size=1", "--image_size"),
        ("search DATA --workdir=W --decisions=[", "--decisions"),
        ("search DATA --workdir=W --decisions={}", "--decisions"),
        ("search DATA --workdir=W --flagfile=absent.flags", "absent.flags"),
        ("search DATA --workdir=tiny.json", "is a file"),
        ("search DATA --workdir=tiny.json/W", "tiny.json"),
        ("search --data=absent --workdir=W", "absent"),
        *((f"search DATA --workdir=W --max_params=3 --strategy={s}", "--max_params=3") for s in ("pareto", "genetic")),
        ("train DATA --workdir=W", "--genome is missing"),
        ("train DATA --workdir=W --strategy=genetic", "strategy"),
        ("train DATA --workdir=W --genome=alexnet", "alexnet"),
        ("train DATA --workdir=W --genome=absent.json", "absent.json"),
        ("train DATA --workdir=W --genome=empty.json", "empty.json"),
        ("train DATA --workdir=W --genome=seed_small", "predicts labels"),
        ("train DATA --workdir=W --genome=tiny.json --folds=99", "--folds=99"),
        ("train DATA --workdir=W --genome=tiny.json --max_params=9", "--max_params=9"),
        ("train DATA --workdir=W --genome=tiny.json --epochs=2 --budget=1m", "--epochs"),
        ("predict DATA --model=absent --out=O", "absent is no saved model"),
        ("predict --data=absent.png MODEL --out=O", "absent.png"),
        ("predict --data=. MODEL --out=O", "holds no PNG"),
        ("predict DATA MODEL --out=tiny.json", "--out=tiny.json"),
        ("evaluate LABELS MODEL", "classification data"),
        ("export MODEL --out=tiny.json", "tiny.json"),
        ("report --workdir=absent", "absent is no workdir"),
    ],
)
def test_mistakes_are_named(line, expected, tiny_masks, tiny_labels, segmentation_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    genome = write_genome_file(tmp_path).read_bytes()
    (tmp_path / "empty.json").write_text("{}")
    abbreviations = {
        "DATA": f"--data={tiny_masks}",
        "LABELS": f"--data={tiny_labels}",
        "MODEL": f"--model={segmentation_run}/best",
    }
    assert expected in get_error_message(*(abbreviations.get(word, word) for word in line.split()))
    assert (tmp_path / "tiny.json").read_bytes() == genome
    assert not (tmp_path / "W" / "trials.jsonl").exists()


def test_version_names_the_release():
    assert re.fullmatch(r"medsearch \d+\.\d+\.\d+\n", run_medsearch("--version"))
