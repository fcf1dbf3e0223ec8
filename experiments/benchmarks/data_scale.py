"""How the time and memory of loading scale with the number of images.

    python -m experiments.benchmarks.data_scale --folder=/big/disk/scale --counts=20000,200000

For each count it generates JPEG files and a manifest with five multi-label targets and three images per patient. It
loads them twice, each time in a new process: once to decode, and once to reopen the cache. Memory is the peak of
anonymous memory, which excludes the memory-mapped cache. The images stay in --folder for reuse; the cache is rebuilt.

The table also has the time of a compact classifier's training step, with the pixels streamed from the cache and with
all of them resident on the device, in round-robin order. The latter needs memory for all pixels.
"""

import io
import shutil
from pathlib import Path

import numpy as np
from absl import flags
from PIL import Image

from experiments import binary
from experiments.benchmarks.memory import measure_in_new_process
from experiments.tables import format_table
from medsearch_jax.data import load

DIRECTORY = flags.DEFINE_string("folder", None, "The directory for the images and caches.", required=True)
COUNTS = flags.DEFINE_list("counts", ["20000", "200000"], "The numbers of images.")
SIDE = flags.DEFINE_integer("side", 128, "The images' height and width.")
ROUNDS = flags.DEFINE_integer("rounds", 7, "The measurements of the training step. 0 skips them.", lower_bound=0)
STEPS = flags.DEFINE_integer("steps", 20, "The training steps in a measurement.", lower_bound=1)

PREVALENCES = (0.3, 0.2, 0.1, 0.05, 0.01)


def generate_dataset(directory: Path, image_count: int, side: int) -> Path:
    """Writes the images that are missing, and returns the path of a manifest of the first `image_count`."""
    lines = ["image,patient,A,B,C,D,E"]
    for index in range(image_count):
        rng = np.random.default_rng(index)
        labels = rng.random(len(PREVALENCES)) < PREVALENCES
        name = f"images_{side}/{index // 1000:03}/{index:06}.jpg"
        lines.append(",".join([name, str(index // 3), *map(str, labels.astype(int))]))
        if not (directory / name).exists():
            texture = Image.fromarray(rng.integers(0, 256, (16, 16), dtype=np.uint8))
            content = io.BytesIO()
            texture.resize((side, side), Image.Resampling.BICUBIC).save(content, "JPEG")
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content.getvalue())
    manifest_path = directory / f"manifest_{side}_{image_count}.csv"
    manifest_path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return manifest_path


def load_dataset(manifest_path: Path, cache_directory: Path) -> None:
    load(manifest_path, cache_dir=cache_directory)


def measure_steps(manifest_path: Path, cache_directory: Path) -> dict[str, float]:
    """Returns a step's seconds with `streamed` pixels and, unless there are too many, with `resident` ones."""
    # Imported here, so that JAX does not count towards the memory of the processes that run `load_dataset`.
    from experiments.benchmarks import timing
    from medsearch_jax.model import runtime
    from medsearch_jax.networks import compact
    from medsearch_jax.training.loader import MAX_RESIDENT_VALUES, ImageBuffer, TrainLoader

    runtime.configure()
    dataset = load(manifest_path, cache_dir=cache_directory)
    design = compact.Design(max(1, SIDE.value // 32), (16, 32, 48))  # A strided stem, as a search would choose.
    genome = compact.compact_classifier(design, dataset.schema.channels, len(dataset.schema.classes))
    genome = genome.with_recipe(optimizer="adamw")  # A cheap step exposes the overhead of streaming.
    modes = ("streamed", "resident") if dataset.pixels.size < MAX_RESIDENT_VALUES else ("streamed",)
    loaders = {mode: TrainLoader(dataset, ImageBuffer(dataset, streamed=mode == "streamed")) for mode in modes}
    timers = {mode: timing.make_step_timer(loader, genome, STEPS.value) for mode, loader in loaders.items()}
    return timing.measure_interleaved(timers, ROUNDS.value)


def measure_row(directory: Path, image_count: int) -> dict[str, str]:
    """Returns the table's cells for one data set size, by column."""
    manifest_path = generate_dataset(directory, image_count, SIDE.value)
    cache_directory = directory / f"cache_{SIDE.value}_{image_count}"
    shutil.rmtree(cache_directory, ignore_errors=True)
    row = {f"Images of {SIDE.value} px": f"{image_count:,}"}
    for stage in ("Decoding", "Reopening"):
        seconds, gigabytes = measure_in_new_process(load_dataset, manifest_path, cache_directory)
        row |= {f"{stage}, s": f"{seconds:.1f}", f"{stage}, GB": f"{gigabytes:.2f}"}
    row["Cache, GB"] = f"{sum(path.stat().st_size for path in cache_directory.rglob('*') if path.is_file()) / 1e9:.2f}"
    if ROUNDS.value:
        step_seconds = measure_steps(manifest_path, cache_directory)
        for mode in ("streamed", "resident"):
            row[f"Step, {mode}, ms"] = f"{1000 * step_seconds[mode]:.1f}" if mode in step_seconds else "too large"
    return row


def main() -> None:
    rows = [measure_row(Path(DIRECTORY.value), int(count)) for count in COUNTS.value]
    print(format_table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    binary.run(main)
