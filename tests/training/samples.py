"""Tiny data sets and trainers."""

import contextlib

import jax
import numpy as np

from medsearch_jax.data import from_arrays
from medsearch_jax.model import init_variables
from medsearch_jax.training.trainer import Member, Trainer


def make_splits(count):
    return ["val" if i % 4 == 0 else "train" for i in range(count)]


def make_squares(count=24, shape=(16, 16), class_count=2, side=5, ragged=False):
    """Noise with one square of each class, brighter the higher the class."""
    rng = np.random.default_rng(0)
    images, masks = [], []
    for i in range(count):
        mask = np.zeros((shape[0] + 3 * (i % 3), shape[1] + 5 * (i % 2)) if ragged else shape, np.uint8)
        for index in range(1, class_count):
            y, x = rng.integers(0, np.array(mask.shape) - side)
            mask[y : y + side, x : x + side] = index
        masks.append(mask)
        images.append((rng.integers(0, 50, mask.shape) + 90 * mask).astype(np.uint8))
    return from_arrays(images, masks=masks, split=make_splits(count))


def make_spots(count=160, positive_fraction=0.5):
    """Noise, of which a fraction of the images have a bright spot."""
    rng = np.random.default_rng(0)
    labels = (np.arange(count) // 4 % round(1 / positive_fraction) == 0).astype(int)
    images = rng.integers(0, 120, (count, 12, 12)).astype(np.uint8)
    for image, (y, x) in zip(images, rng.integers(0, 9, (count, 2)) + 99 * (1 - labels[:, None]), strict=True):
        image[y : y + 3, x : x + 3] += 130
    return from_arrays(images, labels=labels, split=make_splits(count))


def make_member(genome, loader, seed=0):
    return Member(genome, loader, jax.random.key(seed))


def make_trainer(members, **arguments):
    trainer = Trainer(members, **arguments)
    trainer.initialize([init_variables(member.key, member.genome) for member in members])
    return trainer


def train(trainer, step_count, *progress):
    """Returns the sum of losses of each dispatch."""
    trainer.begin_segment(step_count, *progress)
    return np.array(trainer.run_segment())


@contextlib.contextmanager
def record_compilations():
    """Yields a list that gains the name of each function that is lowered."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
