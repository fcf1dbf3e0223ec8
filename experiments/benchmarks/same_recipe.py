"""A published GA-UNet network and its recipe, trained by Keras on our split.

    python -m experiments.benchmarks.same_recipe --peer_python=BASELINES/bin/python --genome=ga_unet_dsb --data=MANIFEST

The paper's splits are unpublished, so this is the score that `experiments.ga_unet --runs=published` should match.
"""

import tempfile
from pathlib import Path

from absl import flags

from experiments import binary
from experiments.benchmarks import baselines
from experiments.tables import format_table
from medsearch_jax.data import load
from medsearch_jax.networks import named_genome

NETWORKS = ["ga_unet_lung", "ga_unet_dsb", "ga_unet_liver"]

DATA = flags.DEFINE_string("data", None, "Images and masks, at the size to train on.", required=True)
GENOME = flags.DEFINE_enum("genome", None, NETWORKS, "The network, with its recipe.", required=True)
EPOCHS = flags.DEFINE_integer("epochs", 100, "Passes over the training images.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the initial weights and the batches.", lower_bound=0)


def main() -> None:
    dataset = load(DATA.value)
    genome = named_genome(GENOME.value, dataset.schema.channels)
    step_count = EPOCHS.value * genome.recipe.steps_per_epoch(len(dataset.indices("train")))
    with tempfile.TemporaryDirectory() as directory, baselines.start_driver(baselines.KERAS) as keras:
        data_path = baselines.write_arrays(dataset, Path(directory) / "data.npz")
        baselines.build_network(keras, "run", genome, data_path, seed=SEED.value)
        training = keras("advance", name="run", steps=step_count)
        val, test = keras("finish", name="run", score_on=["val", "test"]).value
    row = [GENOME.value, genome.params, step_count, val, test, round(training.seconds)]
    print(format_table(["In Keras", "Parameters", "Steps", "Val Dice", "Test Dice", "Seconds"], [row]))


if __name__ == "__main__":
    binary.run(main)
