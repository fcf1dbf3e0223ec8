import shutil
import types

import pytest

from medsearch_jax.api import runs
from medsearch_jax.cli import commands
from medsearch_jax.search import decision_log, trial_runner, trial_training
from medsearch_jax.search.strategies import STRATEGIES
from medsearch_jax.training.trainer import Trainer
from tests.fixtures.harness import Rates, run_medsearch


@pytest.fixture(scope="package", autouse=True)
def rates_strategy():
    """Makes `--strategy=rates` known. Its networks share one shape, so they compile once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STRATEGIES, "rates", Rates)
        yield


@pytest.fixture(scope="package")
def flags(tiny_masks):
    return {"data": tiny_masks, "strategy": "rates", "trials": 4, "final_epochs": 4}


@pytest.fixture(scope="package")
def search(flags):
    return lambda workdir, **changes: run_medsearch("search", workdir=workdir, **flags | changes)


@pytest.fixture(scope="package")
def reference_run(search, rates_strategy, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference_run")
    search(workdir)
    return workdir


@pytest.fixture
def moved_run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "moved_run")


@pytest.fixture
def clock(monkeypatch):
    """Replaces the clock by one that only training steps move, each by `step_seconds`."""
    fake = types.SimpleNamespace(now=0.0, step_seconds=0.25, monotonic=lambda: fake.now)
    run_segment = Trainer.run_segment

    def run_timed_segment(trainer, *arguments):
        start_step, losses = trainer.step, run_segment(trainer, *arguments)
        fake.now += fake.step_seconds * (trainer.step - start_step)
        return losses

    monkeypatch.setattr(Trainer, "run_segment", run_timed_segment)
    for module in (commands, runs, decision_log, trial_runner, trial_training):
        monkeypatch.setattr(module, "time", fake)
    return fake
