"""Runs an ONNX graph in ONNX Runtime, and compares it with the model in JAX."""

import jax
import numpy as np
import onnx
import onnxruntime

from medsearch_jax.errors import UserError
from medsearch_jax.export.graph import INPUT, LOGITS, OUTPUT
from medsearch_jax.export.metadata import get_fixed_input_size
from medsearch_jax.model import Model, Variables
from medsearch_jax.model.network import Network
from medsearch_jax.model.trained import get_normalization_stats, normalize_pixels

TOLERANCE = 1e-4

# One side is odd at every level of a network and the other even, which tests both roundings.
SEGMENTATION_INPUT_SIZES = {2: (65, 64), 3: (17, 33, 32)}

# In standard deviations of the training pixels. The last exceeds the clipping range.
NOISE_SCALES = (0.3, 1.0, 3.0)


def check_onnx(model: Model, proto: onnx.ModelProto) -> None:
    """Raises `UserError` unless the graph's outputs on seeded noise equal the model's.

    Logits are compared too, since saturated probabilities hide errors. Rounding error grows with the logits, so the
    tolerance is relative to the largest, if that is above 1.
    """
    onnx.checker.check_model(proto, full_check=True)
    pixels = _sample_noise(model)
    jax_outputs = _run_jax(model, pixels)
    if not np.isfinite(jax_outputs[0]).all():
        raise UserError("The model's outputs are not finite, so nothing was exported. Train it again.")
    tolerance = TOLERANCE * max(1.0, float(np.abs(jax_outputs[0]).max()))
    for name, expected, actual in zip((LOGITS, OUTPUT), jax_outputs, _run_onnx(proto, pixels), strict=True):
        error = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
        if not error <= tolerance:
            raise UserError(
                f"ONNX Runtime's {name} differ from the model's by {error:.2g}, above the tolerance of "
                f"{tolerance:.2g}, so nothing was exported. Check the `onnx` method of any op that you added."
            )


def _sample_noise(model: Model) -> np.ndarray:
    size = get_fixed_input_size(model) or SEGMENTATION_INPUT_SIZES[model.genome.spatial_rank]
    shape = (len(NOISE_SCALES), *size, model.genome.channels)
    noise = np.random.default_rng(0).standard_normal(shape) * np.reshape(NOISE_SCALES, (-1, *[1] * (len(size) + 1)))
    return (noise * model.schema.std + model.schema.mean).astype(np.float32)


def _run_jax(model: Model, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    @jax.jit
    def apply_model(variables: Variables, stats: jax.Array, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jax.numpy.asarray(Network(model.genome).apply(variables, normalize_pixels(pixels, stats)))
        return logits, model.task.probabilities(logits)

    with jax.default_matmul_precision("highest"):
        return jax.device_get(apply_model(model.variables, get_normalization_stats(model.schema), pixels))


def _run_onnx(proto: onnx.ModelProto, pixels: np.ndarray) -> list[np.ndarray]:
    # Protobuf merges concatenated messages, so this declares one more output without modifying `proto`.
    logits_output = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=LOGITS)]))
    content = proto.SerializeToString() + logits_output.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return session.run([LOGITS, OUTPUT], {INPUT: pixels})
