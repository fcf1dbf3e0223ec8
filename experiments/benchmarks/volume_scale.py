"""How the time and memory of a 3D network scale with the size of CT volumes.

    python -m experiments.benchmarks.volume_scale --output_directory=/big/disk/volumes --slice_counts=30,300

For each slice count it generates NIfTI volumes with 16 classes. It then runs `train` for one epoch and `predict` on
one volume, each in a new process. Memory is the peak of anonymous memory, which excludes the memory-mapped cache.
"""

import shutil
from pathlib import Path

import nibabel
import numpy as np
from absl import flags

import medsearch_jax
from experiments import binary
from experiments.benchmarks.memory import measure_in_new_process
from experiments.tables import format_table

DIRECTORY = flags.DEFINE_string("output_directory", None, "The directory for the volumes and runs.", required=True)
SLICE_COUNTS = flags.DEFINE_list("slice_counts", ["30", "300"], "The numbers of slices in a volume.")
SIDE = flags.DEFINE_integer("side", 512, "The slices' height and width.", lower_bound=16)
TRAIN_COUNT = flags.DEFINE_integer("train_count", 100, "The training volumes. One more validates.", lower_bound=1)

CLASS_COUNT = 16


def generate_dataset(directory: Path, shape: tuple[int, int, int], train_count: int) -> Path:
    """Writes volumes of air around a noisy body with a box for each class, and returns their manifest's path."""
    directory.mkdir(parents=True)
    lines, sides = ["image,mask,split"], np.array(shape)
    for index in range(train_count + 1):
        rng, mask = np.random.default_rng(index), np.zeros(shape, np.uint8, order="F")
        for class_index in range(1, CLASS_COUNT):
            corner = rng.integers(sides // 8, sides * 3 // 4)
            mask[*map(slice, corner, corner + sides // 8, strict=True)] = class_index
        image = rng.integers(-50, 50, shape[::-1], np.int16).T + np.int16(40) * mask
        image[: shape[0] // 8] = -1000
        for name, voxels in (("image", image), ("mask", mask)):
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), directory / f"{name}{index}.nii")
        lines.append(f"image{index}.nii,mask{index}.nii,{'train' if index else 'val'}")
    (directory / "manifest.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory / "manifest.csv"


def train_network(manifest_path: Path, workdir: Path) -> None:
    medsearch_jax.run_training(manifest_path, workdir, genome="compact_unet_3d", epochs=1, mask_values="classes")


def predict_volume(workdir: Path, volume_path: Path) -> None:
    medsearch_jax.predict_files(medsearch_jax.load_model(workdir / "best"), volume_path, workdir.with_name("masks"))


def measure_row(slice_count: int) -> list[str]:
    """Returns the table's cells for one volume size, and deletes its files."""
    shape, directory = (SIDE.value, SIDE.value, slice_count), Path(DIRECTORY.value) / f"slices_{slice_count}"
    manifest_path = generate_dataset(directory, shape, TRAIN_COUNT.value)
    measurements = [
        measure_in_new_process(train_network, manifest_path, directory / "run"),
        measure_in_new_process(predict_volume, directory / "run", directory / "image0.nii"),
    ]
    shutil.rmtree(directory)
    return ["x".join(map(str, shape)), *(f"{seconds:.1f} s, {gigabytes:.2f} GB" for seconds, gigabytes in measurements)]


def main() -> None:
    rows = [measure_row(int(count)) for count in SLICE_COUNTS.value]
    print(format_table(["Volume", f"`train` on {TRAIN_COUNT.value}", "`predict` on one"], rows))


if __name__ == "__main__":
    binary.run(main)
