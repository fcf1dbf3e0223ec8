"""The time of prediction: one image against ONNX Runtime, and the `predict` command against a PyTorch script.

    python -m experiments.benchmarks.predict_speed --benchmarks=single_image
    python -m experiments.benchmarks.predict_speed --peer_python=BASELINES/bin/python \\
        --inspect=DATA/lung_ct/manifest.csv

A network is trained briefly on synthetic images. The systems then run in round-robin order with its weights, and each
time is the median over the rounds.

  single_image  `model.predict` and ONNX Runtime on the model's export, from a uint8 array to a mask of class indices.
                Both normalize the pixels and take the argmax; `model.predict` also validates its input.
  commands      whole processes that turn a directory of PNG files into a directory of masks, `--help` and `inspect`.
"""

import functools
import os
import shutil
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from absl import flags
from PIL import Image

from experiments import binary, commands
from experiments.benchmarks import baselines, timing, workloads
from experiments.tables import format_table
from medsearch_jax.api.runs import Run, run_training
from medsearch_jax.data import Dataset
from medsearch_jax.export import export_onnx, graph
from medsearch_jax.model import Model, get_node_weights
from medsearch_jax.model.trained import get_normalization_stats

BENCHMARKS = flags.DEFINE_list("benchmarks", ["single_image", "commands"], "Any of single_image and commands.")
GENOME = flags.DEFINE_string("genome", "compact_unet", "The segmentation network: a name or a .json file.")
SIDE = flags.DEFINE_integer("side", 256, "The images' height and width.", lower_bound=16)
IMAGES = flags.DEFINE_integer("images", 1000, "For commands, the number of files to predict.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 5, "The measurements of each system.", lower_bound=1)
CALLS = flags.DEFINE_integer("calls", 200, "For single_image, the calls in a measurement.", lower_bound=1)
INSPECT = flags.DEFINE_string("inspect", None, "For commands, a data set to time `medsearch inspect` on.")

EPOCHS = 10
ONNX_RUNTIME, PYTORCH = "ONNX Runtime", "PyTorch script"


def benchmark_single_image(run: Run, dataset: Dataset, directory: Path) -> str:
    """Returns the table of milliseconds for one image. An `--extra_driver` must serve `build` and `predict`."""
    model, image, call_count = run.best, np.array(dataset.image(0)[..., 0]), CALLS.value
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()  # Its default ignores the CPU affinity.
    session = onnxruntime.InferenceSession(export_onnx(model, directory / "model.onnx"), options)

    def predict_with_onnx() -> np.ndarray:
        (probabilities,) = session.run([graph.OUTPUT], {graph.INPUT: image[None, ..., None].astype(np.float32)})
        return (probabilities[0, ..., 1] > probabilities[0, ..., 0]).view(np.uint8)  # Faster than argmax.

    def time_driver(call: baselines.DriverCall) -> float:
        return call("predict", name="model", count=call_count).seconds

    timers: dict[str, timing.Timer] = {
        "`model.predict`": functools.partial(timeit.timeit, lambda: model.predict([image]), number=call_count),
        ONNX_RUNTIME: functools.partial(timeit.timeit, predict_with_onnx, number=call_count),
    }
    with baselines.start_extra_drivers() as calls:
        for name, call in calls.items():
            baselines.build_network(
                call, "model", model.genome, baselines.write_arrays(dataset, directory / "data.npz")
            )
            timers[name] = functools.partial(time_driver, call)
        seconds = timing.measure_interleaved(timers, ROUNDS.value)
    rows = [
        [name, f"{1000 * value / call_count:.2f}", f"{seconds[ONNX_RUNTIME] / value:.2f}x"]
        for name, value in seconds.items()
    ]
    agreement = np.mean(model.predict([image])[0] == predict_with_onnx())
    return _format_results("One image", model, agreement, format_table(["System", "ms", "ONNX Runtime / this"], rows))


def benchmark_commands(run: Run, dataset: Dataset, directory: Path) -> str:
    """Returns the table of seconds for whole commands."""
    model, log_path = run.best, directory / "log"
    image_directory, our_output, baseline_output = directory / "images", directory / "ours", directory / "baseline"
    image_directory.mkdir()
    for index in range(IMAGES.value):
        Image.fromarray(dataset.image(index % len(dataset))[..., 0]).save(image_directory / f"{index:06}.png")

    def time_prediction(command: list[str], output_directory: Path, cache_directory: Path | None = None) -> float:
        shutil.rmtree(output_directory, ignore_errors=True)
        return commands.time_command(command, log_path, cache_directory)

    our_flags = commands.format_flags(model=run.workdir / "best", data=image_directory, out=our_output)
    our_command = [*commands.MEDSEARCH, "predict", *our_flags]
    model_paths = baselines.write_genome(model.genome, directory), write_weights(model, directory / "weights.npz")
    baseline_arguments = map(str, (*model_paths, image_directory, baseline_output))
    baseline_command = [*baselines.get_command("third_party.pytorch.predict"), *baseline_arguments]
    timers = {
        PYTORCH: functools.partial(time_prediction, baseline_command, baseline_output),
        "predict, empty compilation cache": functools.partial(time_prediction, our_command, our_output),
        "predict, warm compilation cache": functools.partial(
            time_prediction, our_command, our_output, directory / "xla"
        ),
    }
    other_commands = {"--help": ["--help"], "search --help": ["search", "--help"]}
    if INSPECT.value:
        other_commands["inspect"] = ["inspect", *commands.format_flags(data=Path(INSPECT.value))]
    for name, arguments in other_commands.items():
        timers[name] = functools.partial(commands.time_command, [*commands.MEDSEARCH, *arguments], log_path)
    seconds = timing.measure_interleaved(timers, ROUNDS.value)
    rows = [
        [name, f"{value:.2f}", f"{seconds[PYTORCH] / value:.2f}x" if name.startswith("predict") else None]
        for name, value in seconds.items()
    ]
    table = format_table(["Command", "Seconds", "PyTorch / ours"], rows)
    return _format_results(f"{IMAGES.value:,} images", model, compute_agreement(our_output, baseline_output), table)


def write_weights(model: Model, path: Path) -> Path:
    """Writes the weights and the normalization statistics in the format of third_party/pytorch/predict.py."""
    arrays: dict[str, Any] = {
        f"{node}/{name}": value
        for node in model.genome.weights
        for name, value in get_node_weights(model.variables, node).items()
    }
    np.savez(path, normalization_stats=get_normalization_stats(model.schema), **arrays)
    return path


def compute_agreement(first_directory: Path, second_directory: Path) -> float:
    """Returns the fraction of pixels on which two directories of binary PNG masks agree."""

    def read_mask(path: Path) -> np.ndarray:
        return np.asarray(Image.open(path)) > 0

    paths = first_directory.glob("*.png")
    return float(np.mean([(read_mask(path) == read_mask(second_directory / path.name)).mean() for path in paths]))


def _format_results(subject: str, model: Model, agreement: float, table: str) -> str:
    summary = (
        f"{subject} of {SIDE.value} px, {model.params:,} parameters. The masks agree on {agreement:.4%} of pixels."
    )
    return f"{summary}\n\n{table}\n"


def main() -> None:
    benchmarks = {"single_image": benchmark_single_image, "commands": benchmark_commands}
    binary.check_choices(BENCHMARKS, benchmarks)
    if "commands" in BENCHMARKS.value:
        baselines.get_command(baselines.PYTORCH)  # Reports a missing --peer_python before the training.
    with tempfile.TemporaryDirectory() as directory:
        dataset = workloads.make_discs(SIDE.value)
        run = run_training(dataset, Path(directory) / "run", GENOME.value, epochs=EPOCHS)
        for name in dict.fromkeys(BENCHMARKS.value):
            print(benchmarks[name](run, dataset, Path(directory)), flush=True)


if __name__ == "__main__":
    binary.run(main)
