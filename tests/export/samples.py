"""Models with random weights, and helpers that run their exports."""

import json

import numpy as np
import onnxruntime

from medsearch_jax.data import DataSchema
from medsearch_jax.model import Model
from tests.model.samples import make_perturbed_variables


def make_model(genome, variables=None, thresholds=(), **schema):
    """A model whose normalisation clips 8-bit pixels, and differs by channel."""
    channels, segmentation = np.arange(genome.channels), bool(genome.output.scale)
    stats = {"low": 20.0 + channels, "high": 230.0 - channels, "mean": 120.0 + 9 * channels, "std": 60.0 - 7 * channels}
    defaults = {name: tuple(row.tolist()) for name, row in stats.items()} | {
        "task": "segmentation" if segmentation else "classification",
        "classes": tuple("abcdefgh"[: max(genome.output.channels, 2)]),
        "channels": genome.channels,
        "shape": None if segmentation else (21, 30),
    }
    size = (6, 21, 30)[-genome.spatial_rank :]
    return Model(
        genome, variables or make_perturbed_variables(genome), DataSchema(**defaults | schema), size, thresholds
    )


def make_pixels(*shape):
    """The same 8-bit values for the same shape."""
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def open_onnx(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def read_metadata(path):
    return {key: json.loads(text) for key, text in open_onnx(path).get_modelmeta().custom_metadata_map.items()}


def assert_same_probabilities(model, path, batches):
    session = open_onnx(path)
    actual = [p for batch in batches for p in session.run(None, {"pixels": np.float32(batch)})[0]]
    assert actual[0].shape[-1] == model.task.classes
    expected = model.probabilities(image for batch in batches for image in batch)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4, strict=True)
