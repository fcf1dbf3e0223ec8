"""Trials on a real Ray cluster of two workers, on loopback."""

import os
import signal
from unittest import mock

import pytest

from experiments.kill_points import read_outputs
from medsearch_jax.search import ray_workers
from experiments.benchmarks.workloads import make_discs
from medsearch_jax import run_search
from tests.fixtures.harness import build_tiny_genome, get_error_message, read_result, read_trials

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}  # The second keeps to loopback.
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def address():
    options = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 2**27, "resources": {"TPU": 0}}
    # Even with the dashboard and statistics off, Ray's API server would query cloud metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **options)
    try:
        assert cluster.address_info["gcs_address"].startswith("127.0.0.1:")
        yield cluster.address_info["gcs_address"]
    finally:
        ray.shutdown()


def make_crashing_task(directory, crash_count):
    """The workers' task, but trial 1 kills its own worker so many times."""

    def task(*arguments):
        from medsearch_jax.search import ray_workers

        if arguments[-1][0].id == 1 and len(list(directory.glob("died*"))) < crash_count:
            (directory / f"died{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ray_workers._run_remotely(*arguments)

    return task


@pytest.mark.parametrize("crash_count", [0, 1])
def test_ray_gives_the_local_outputs_even_if_a_worker_dies(
    crash_count, address, search, reference_run, tmp_path, monkeypatch
):
    if crash_count:
        monkeypatch.setattr(ray_workers, "_run_remotely", make_crashing_task(tmp_path, crash_count))
    search(tmp_path / "run", ray_address=address)
    assert len(list(tmp_path.glob("died*"))) == crash_count
    assert read_outputs(tmp_path / "run") == read_outputs(reference_run)


def test_a_trial_that_keeps_killing_workers_fails_alone(address, search, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_workers, "_run_remotely", make_crashing_task(tmp_path, 9))
    search(tmp_path / "run", ray_address=address, trials=2)
    assert ["lost" in str(trial["error"]) for trial in read_trials(tmp_path / "run")] == [False, True, False]
    assert read_result(tmp_path / "run")["finished"]


def test_a_cluster_that_does_not_answer_is_named(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=ConnectionError("refused")))
    assert "--ray_address=nowhere" in get_error_message("search", workdir=tmp_path, ray_address="nowhere", **flags)


def test_ray_itself_retries_no_task_and_no_process_preallocates(address, search, tmp_path, monkeypatch):
    """Ray retries a task that its memory monitor kills without limit, unless max_retries is 0."""
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    with mock.patch("ray.remote", wraps=ray.remote) as remote:
        search(tmp_path, ray_address=address, trials=1)
    assert remote.call_args.kwargs["max_retries"] == 0
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_workers_train_3d_networks_as_a_local_run_does(address, tmp_path):
    options = {"genome": build_tiny_genome(optimizer="sgd"), "spatial_dims": 3, "trials": 1, "final_epochs": 1}
    for name, ray_address in (("local", None), ("remote", address)):
        run_search(make_discs(8, spatial_rank=3), tmp_path / name, ray_address=ray_address, **options)
    assert read_outputs(tmp_path / "remote") == read_outputs(tmp_path / "local")
