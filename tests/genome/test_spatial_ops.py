"""Ops with random per-axis fields, in one to three dimensions, against `lax` and ONNX Runtime."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax
from onnx import helper, numpy_helper

from medsearch_jax.genome import Context, Conv, Depthwise, FeatureSpec, GlobalPool, Pool, UpConv, Upsample
from medsearch_jax.genome.kernels import convolution, cpu_convolution, pooling
from medsearch_jax.genome.window import make_window
from tests.genome.helpers import assert_same_values_and_gradients, sample_normal

INPUT_STRIDE = 6  # Divisible by every sampled upsampling factor.


class Case:
    """An op with weights and an input."""

    def __init__(self, op, size, channels):
        self.op, self.rank, self.x = op, len(size), sample_normal(2, *size, channels)
        self.input_spec = FeatureSpec.from_strides(channels, (INPUT_STRIDE,) * self.rank, (0,) * self.rank)
        self.spec = op.spec([self.input_spec])
        self.output_size = self.spec.size(tuple(INPUT_STRIDE * count - INPUT_STRIDE // 2 for count in size))
        self.weights = {name: sample_normal(*weight.shape) for name, weight in op.weights([self.input_spec]).items()}

    def forward(self, x, weights):
        return self.op.forward(weights, [x], Context(self.output_size))

    def forward_reference(self, x, weights):
        op, crop = self.op, (slice(None), *map(slice, self.output_size))
        if isinstance(op, Upsample):
            return jax.image.resize(x, (2, *np.multiply(x.shape[1:-1], op.factor), x.shape[-1]), "nearest")[crop]
        if isinstance(op, UpConv):
            flipped = jnp.flip(weights["kernel"], range(self.rank))
            return lax.conv_transpose(x, flipped, weights["kernel"].shape[:-2], "VALID")[crop] + weights["bias"]
        window = op.get_window(self.rank)
        if isinstance(op, Pool):
            return (nn.max_pool if op.mode == "max" else nn.avg_pool)(x, window.shape, window.strides, window.padding)
        if isinstance(op, Depthwise):
            weights, groups = {"kernel": weights["kernel"][..., None, :]}, x.shape[-1]
        else:
            groups = op.groups
        layer = nn.Conv(
            self.spec.channels,
            window.shape,
            window.strides,
            window.padding if op.padding is None else op.padding,
            kernel_dilation=window.dilation,
            feature_group_count=groups,
            use_bias="bias" in weights,
        )
        return layer.apply({"params": weights}, x)

    def assert_matches_reference(self):
        assert_same_values_and_gradients(self.forward, self.forward_reference, self.x, self.weights)

    def run_onnx(self):
        graph = SingleOpGraph(self)
        output = self.op.onnx(graph, self.weights, ["x"])
        inputs, outputs = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in ("x", output)
        )
        proto = helper.make_graph(graph.nodes, "op", inputs, outputs, graph.constants)
        model = helper.make_model_gen_version(proto, opset_imports=[helper.make_opsetid("", 17)])
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return np.moveaxis(session.run(None, {"x": np.moveaxis(self.x, -1, 1)})[0], 1, -1)


class SingleOpGraph:
    """An `OnnxGraph` for one case."""

    def __init__(self, case):
        self.case, self.spatial_rank, self.nodes, self.constants = case, case.rank, [], []

    def add(self, op_type, *inputs, **attributes):
        name = f"node{len(self.nodes)}"
        names = [value if isinstance(value, str) else f"{name}_{index}" for index, value in enumerate(inputs)]
        self.constants += [
            numpy_helper.from_array(x, key) for x, key in zip(inputs, names, strict=True) if x is not key
        ]
        self.nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def crop(self, value):
        axes = np.arange(2, 2 + self.spatial_rank)
        return self.add("Slice", value, np.zeros_like(axes), np.array(self.case.output_size), axes)

    def input_size(self):
        return self.case.x.shape[1:-1]


def sample_case(op_type, rank, seed):
    rng = np.random.default_rng([rank, seed])

    def sample_axes(*choices):
        return tuple(rng.choice(choices, rank).tolist())

    is_symmetric, has_dilation = seed % 2 == 1, seed % 3 == 2 and op_type is not Pool
    kernel = sample_axes(1, 3, 3, 5) if is_symmetric else sample_axes(1, 2, 3, 4)
    stride, dilation = sample_axes(1, 1, 2, 3), sample_axes(1, 2, 3) if has_dilation else (1,) * rank
    padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True)) if is_symmetric else None
    op = {
        Conv: Conv(6, kernel, stride, bool(rng.integers(2)), padding, dilation, groups=2 if seed % 5 == 3 else 1),
        Depthwise: Depthwise(kernel, stride, padding, dilation),
        Pool: Pool(str(rng.choice(["max", "average"])), kernel, kernel if seed % 4 == 0 else stride, padding),
        UpConv: UpConv(3, stride),
        Upsample: Upsample(stride),
    }[op_type]
    return Case(op, sample_axes(1, 4, 5, 7, 8), channels=4)


CASES = [
    pytest.param(op_type, rank, seed, id=f"{op_type.__name__}-{rank}d-{seed}")
    for op_type, count in {Conv: 6, Depthwise: 3, Pool: 4, UpConv: 1, Upsample: 1}.items()
    for rank in (1, 2, 3)
    for seed in range(count)
]


@pytest.mark.parametrize(("op_type", "rank", "seed"), CASES)
def test_values_and_gradients_match_lax(op_type, rank, seed):
    sample_case(op_type, rank, seed).assert_matches_reference()


@pytest.mark.parametrize(("op_type", "rank", "seed"), CASES)
def test_onnx_form_matches_lax(op_type, rank, seed):
    case = sample_case(op_type, rank, seed)
    expected = np.asarray(jax.jit(case.forward_reference)(case.x, case.weights))
    assert expected.shape == (2, *case.output_size, case.spec.channels)
    np.testing.assert_allclose(case.run_onnx(), expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("op", "size", "channels"),
    [
        (Conv(4, 3), (5, 8), 2),  # Blocks of four columns.
        (Conv(8, 5), (4, 6), 8),  # Blocks of two columns, and a wide layer.
        (Conv(17, 2), (6, 6), 3),  # One column forward, and two backward.
        (Conv(2, 7), (1, 2), 2),  # An image smaller than the kernel.
        (Conv(4, 8, 4), (13, 16), 1),
        (Conv(2, 3, 4), (9, 12), 2),  # A kernel that skips pixels.
        (Conv(2, 1, 2), (5, 8), 3),
        (Conv(4, (1, 3, 3)), (3, 5, 8), 2),
        (Pool(), (6, 7), 3),
        (Pool("average", (1, 2, 2)), (3, 6, 7), 3),
    ],
    ids=str,
)
def test_each_cpu_special_case_matches_lax(op, size, channels):
    Case(op, size, channels).assert_matches_reference()


@pytest.mark.parametrize(
    ("shape", "stride"),
    [((2, 37, 41, 2), 1), ((7, 11, 9, 2), 1), ((1, 3, 600, 2), 1), ((2, 61, 47, 2), 2)],
    ids=["uneven row chunks", "uneven image chunks", "rows wider than a chunk", "strided"],
)
def test_chunked_kernel_gradient_matches_lax(shape, stride, monkeypatch):
    monkeypatch.setattr(cpu_convolution, "MAX_UNCHUNKED_VALUES", 0)
    window = make_window(2, (3, 4), stride)
    assert_same_values_and_gradients(
        jax.vmap(functools.partial(convolution.convolve, window=window)),
        jax.vmap(functools.partial(convolution.convolve_with_lax, window)),
        sample_normal(2, *shape),
        sample_normal(2, 3, 4, 2, 3),
    )


@pytest.mark.parametrize("kernel", range(1, 9))
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_default_padding_rounds_up_and_is_same_padding_on_multiples_of_the_stride(kernel, stride):
    ((before, after),) = make_window(1, kernel, stride).padding
    for size in range(1, 14):
        assert (before + size + after - kernel) // stride + 1 == -(-size // stride)
    assert before == lax.padtype_to_pads([12], [kernel], [stride], "SAME")[0][0]


@pytest.mark.parametrize(
    ("op", "padding"),
    [
        (Conv(4, 7, 2, padding=3), 3),
        (Conv(4, 3, 2, padding=1), 1),
        (Conv(4, 1, 2, padding=0), 0),
        (Depthwise(5, 2, 2), 2),
        (Pool("max", 3, 2, 1), 1),
    ],
    ids=str,
)
def test_symmetric_padding_expresses_resnet_and_mobilenet_layers(op, padding):
    assert op.get_window(2).padding == ((padding, padding),) * 2
    Case(op, (8, 9), 3).assert_matches_reference()


def test_equal_maxima_share_the_gradient():
    x = np.maximum(np.round(sample_normal(2, 4, 6, 3)), 0)
    window = make_window(2, 2, 2)
    assert_same_values_and_gradients(
        lambda x: pooling.max_pool(x, window), lambda x: x.reshape(2, 2, 2, 3, 2, 3).max((2, 4)), x
    )


@pytest.mark.parametrize(
    ("grid", "size", "cells"),
    [
        (1, (5, 2), [[(0, 5)], [(0, 2)]]),
        (3, (5, 2), [[(0, 2), (1, 4), (3, 5)], [(0, 1), (0, 2), (1, 2)]]),
        (2, (4,), [[(0, 2), (2, 4)]]),
        ((1, 2, 3), (2, 3, 6), [[(0, 2)], [(0, 2), (1, 3)], [(0, 2), (2, 4), (4, 6)]]),
    ],
)
def test_global_pooling_averages_each_cell(grid, size, cells):
    def reference(x, _):
        means = []
        for cell in np.ndindex(*map(len, cells)):
            slices = [slice(*bounds[index]) for bounds, index in zip(cells, cell, strict=True)]
            means.append(x[:, *slices].mean(tuple(range(1, x.ndim - 1))))
        return jnp.stack(means, -1).reshape(2, *[1] * len(size), -1)

    case = Case(GlobalPool(grid).canonicalize(len(size)), size, 3)
    assert_same_values_and_gradients(case.forward, reference, case.x, {})
    np.testing.assert_allclose(case.run_onnx(), jax.jit(reference)(case.x, {}), atol=1e-6)
    assert len(case.op.channel_map([np.arange(3)])[0]) == case.spec.channels
