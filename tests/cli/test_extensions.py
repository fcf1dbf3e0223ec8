"""A user's own strategy, operator, op and genome, from the command line."""

import json
import sys

import pytest

from experiments.kill_points import read_outputs
from tests.fixtures.harness import make_arguments, read_trials, run_medsearch, run_python

MODULE = """
from __future__ import annotations

import dataclasses

import jax

from medsearch_jax.genome import Builder, Conv, Op
from medsearch_jax.morphisms import Widen
from medsearch_jax.search import Strategy, Trial


@dataclasses.dataclass(frozen=True)
class Softsign(Op):
    def forward(self, weights, inputs, context):
        return jax.nn.soft_sign(inputs[0])


def build_network():
    build = Builder(channels=1)
    build.add(Conv(1, kernel=1), build.add(Softsign(), build.unit(build.image, 2)))
    return build.genome()


class Repeat(Strategy):
    @dataclasses.dataclass(frozen=True)
    class Options:
        step_count: int = dataclasses.field(default=1, metadata={"help": "Steps in a trial."})

    def init(self, key):
        return None

    def ask(self, key, state, allowance):
        note = repr(self.brief.operators)
        return [Trial(self.brief.genome, self.options.step_count, note=note)], state

    def tell(self, state, results):
        return state


@dataclasses.dataclass(frozen=True)
class Grow:
    amount: float = 1.0
    name = "grow"
    preserving = True
    sites, apply = Widen().sites, Widen().apply
"""
FLAGS = {"strategy": "my_fork:Repeat", "operators": "my_fork:Grow", "genome": "my_fork:build_network"}


@pytest.fixture(autouse=True)
def fork_directory(tmp_path, monkeypatch):
    (tmp_path / "my_fork.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_help_lists_the_flags_of_an_extension():
    text = run_medsearch("search", "--help", **FLAGS)
    assert "--step_count         Steps in a trial. Default: 1." in text
    assert "--grow_amount" in text
    assert "--population" not in text


def test_extensions_run_with_their_flags_and_replay_and_their_model_loads_with_import(tiny_masks, tmp_path):
    own_flags = {"step_count": 3, "grow_amount": 2.5, "import": "my_fork:Softsign"}
    run_medsearch("search", data=tiny_masks, workdir="run", trials=1, final_epochs=1, **FLAGS, **own_flags)
    assert [read_trials(tmp_path / "run")[0][key] for key in ("steps", "note")] == [3, "(Grow(amount=2.5),)"]
    run_medsearch("search", flagfile="run/replay.flags", workdir="replayed")
    assert read_outputs(tmp_path / "replayed") == read_outputs(tmp_path / "run")
    command = ["-m", "medsearch_jax", *make_arguments("evaluate", "--json", model="run/best", data=tiny_masks)]
    assert "Softsign" in run_python(*command).stderr
    assert json.loads(run_python(*command, "--import=my_fork").stdout)["rows"] == "test"
