"""Small data sets, a model that needs no compilation, and workdirs made of them."""

import dataclasses
import functools
import json

import numpy as np

from medsearch_jax.data import DataOptions, from_arrays
from medsearch_jax.evaluation import evaluate_model
from medsearch_jax.genome import to_json
from medsearch_jax.model import make_variable_template
from medsearch_jax.model.trained import Model, get_task
from medsearch_jax.networks import named_genome


class IntensityModel(Model):
    """Predicts the class from the pixel intensity, and records its input images."""

    def _compile(self, decode):
        return lambda images, _: np.stack([self.predict_image(image) for image in images])

    def predict_image(self, image):
        gray, levels = image[..., 0].astype(np.float32), 60 * np.arange(self.task.classes) + 60
        if self.task.multilabel:
            return 1 / (1 + np.exp((90 - gray[0, : self.task.classes]) / 10))
        distance = (gray[..., None] if self.task.segmentation else gray[0, 0]) - levels
        odds = np.exp(-np.abs(distance) / 15).astype(np.float32)
        return odds / odds.sum(-1, keepdims=True)

    def probabilities(self, images):
        images = list(images)
        self.predicted_images.extend(image.tobytes() for image in images)
        return super().probabilities(images)

    def predict_rows(self, dataset, rows, on_probabilities=None):
        self.predicted_images.extend(dataset.image(row).tobytes() for row in rows)
        return super().predict_rows(dataset, rows, on_probabilities)

    @functools.cached_property
    def predicted_images(self):
        return []


def make_model(dataset, thresholds=None):
    task = get_task(dataset.schema)
    genome = named_genome(
        "compact_unet" if task.segmentation else "compact_classifier", dataset.schema.channels, task.outputs
    )
    if thresholds is None:
        thresholds = (0.4,) * task.outputs if task.sigmoid and not task.segmentation else ()
    return IntensityModel(
        genome, make_variable_template(genome), dataset.schema, tuple(dataset.shapes[0].tolist()), thresholds
    )


def make_splits(count):
    return np.resize(["train", "val", "test"], count)


def render_with_noise(levels, rng, noise_std):
    return np.clip(60 * levels + 60 + rng.normal(0, noise_std, levels.shape), 0, 255).astype(np.uint8)


def make_box_masks(count=36, classes=2, depth=None):
    rng = np.random.default_rng(0)
    masks = np.zeros((count, depth or 1, 24, 32), int)
    for mask in masks:
        for index in range(1, classes):
            top, left = rng.integers(14, size=2)
            mask[:, top : top + 6 + index, left : left + 14 - 3 * index] = index
    return masks if depth else masks[:, 0]


def make_segmentation_data(masks, rendered=None, noise_std=14, image_size=None, **keywords):
    """The images are rendered from `rendered`, by default `masks`; a difference simulates annotation errors."""
    images = render_with_noise(masks if rendered is None else rendered, np.random.default_rng(1), noise_std)[..., None]
    options = DataOptions(image_size=image_size, intensity="fixed")
    return from_arrays(images, masks=masks[..., None], split=make_splits(len(masks)), options=options, **keywords)


def make_classification_data(labels, rendered=None, **keywords):
    rendered = labels if rendered is None else rendered
    levels = np.zeros((len(labels), 12, 12))
    levels[:, 0, : rendered.size // len(rendered)] = rendered.reshape(len(rendered), -1)
    images = render_with_noise(levels, np.random.default_rng(1), 25)
    options = DataOptions(uncertain="ignore") if labels.ndim == 2 else DataOptions()
    return from_arrays(images, labels=labels, split=make_splits(len(labels)), options=options, **keywords)


def rename_rows(dataset, name):
    return dataclasses.replace(dataset, names=[f"{name}{row}" for row in range(len(dataset))])


def make_trial(model, number, **changes):
    return {
        "id": number,
        "stage": "search",
        "parent": number // 2 if number else None,
        "teacher": None,
        "operators": ["widen", "widen", "deepen"] if number else [],
        "note": "",
        "genome": to_json(model.genome),
        "params": 1000 * (1 + number * 7 % 11),
        "flops": model.flops,
        "steps": 30,
        "digest": model.genome.digest,
        "samples": [],
        "start_score": None,
        "score": 0.8 + number / 100,
        "curve": [{"step": step, "loss": 9 / step, "score": None if step < 20 else step / 40} for step in (10, 20, 30)],
        "seconds": 2.0,
        "clock": 2.0 * (number + 1),
        "fold": None,
        "error": None,
    } | changes


def write_workdir(path, dataset, model=None, trials=None, **changes):
    """A finished run's records, with `changes` to its result."""
    model = model or make_model(dataset)
    details = {"version": 2} | evaluate_model(model, dataset, test=True)
    trials = [make_trial(model, number) for number in range(8)] if trials is None else trials
    run = {
        "version": 2,
        "command": "search",
        "settings": {"strategy": "hill_climb", "seed": 0, "budget": None, "trials": 8, "labels": []},
        "totals": {"budget": None, "trials": 8},
        "fingerprint": dataset.fingerprint,
        "data": dataset.summary(),
        "notes": [],
        "versions": {"jax": "0.10.2"},
        "device": "cpu",
        "fitness": "dice",
    }
    result = {
        "task": dataset.schema.task,
        "params": model.params,
        "flops": model.flops,
        "seconds": 20.0,
        "trials": len(trials),
        "val": details["val"],
        "test": details["test"],
        "test_without_near_copies": details["test_without_near_copies"],
        "patient_source": None,
        "finished": True,
        "best_trial": 7,
        "records": len(trials),
        "genome": to_json(model.genome),
        "front": [{"trial": n, "params": 500 * n, "flops": 9, "score": n / 8, "path": f"front/{n}"} for n in (5, 7)],
        "folds": None,
        "near_copies": dataset.near_copies,
    } | changes
    (path / "best").mkdir(parents=True)
    (path / "best" / "weights").write_bytes(bytes(2500))
    (path / "trials.jsonl").write_text("".join(json.dumps(line) + "\n" for line in trials))
    for name, value in {"run": run, "result": result, "details": details}.items():
        (path / f"{name}.json").write_text(json.dumps(value, allow_nan=False))
    return result
