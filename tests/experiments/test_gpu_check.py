"""The GPU's checks, at toy size on whatever device there is. Their flags clash with other binaries'."""

from pathlib import Path

from tests.fixtures.harness import run_python

TOY_FLAGS = [
    "--side=32",
    "--laws_of=narrow",
    "--genomes=compact_unet",
    "--choices=1 step a dispatch",
    "--min_seconds=0",
    "--train_images=8",
    "--search_flags=trials=1,epochs=1,final_epochs=1,max_params=700",
]


def test_every_check_passes_and_every_section_runs():
    process = run_python("-m", "experiments.gpu_check", *TOY_FLAGS, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("| passed |") == 5
    assert "| compact_unet | 1 step a dispatch |" in process.stdout
    assert "| ours, its 2 trials |" in process.stdout
