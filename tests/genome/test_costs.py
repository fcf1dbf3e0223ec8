"""A genome's computed shapes, costs and receptive fields, against those of the traced network."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from medsearch_jax.genome import Builder, Conv, Depthwise, Pool, Task, Upsample
from medsearch_jax.model import Network, make_variable_template
from medsearch_jax.morphisms.laws import FAST_COMPILE_OPTIONS, make_perturbed_variables
from medsearch_jax.networks import named_genome
from tests.genome.helpers import build_per_axis_genome, sample_normal
from tests.model.samples import build_genome_with_every_op


@pytest.mark.parametrize("size", [(300, 300), (101, 77), (1, 2), (37,), (5, 21, 14)])
@pytest.mark.parametrize("grid", [None, 3])
def test_shapes_and_memory_match_the_arrays(grid, size):
    genome = build_genome_with_every_op(2, 3, grid) if len(size) == 2 else build_per_axis_genome(len(size), grid)
    image = jax.ShapeDtypeStruct((1, *size, 2), np.float32)
    apply = functools.partial(Network(genome).apply, capture_intermediates=True)
    intermediates = jax.eval_shape(apply, make_variable_template(genome), image)[1]["intermediates"]
    outputs = {"image": image} | {node.name: intermediates[node.name]["__call__"][0] for node in genome.nodes[1:]}
    expected = {name: (1, *spec.size(size), spec.channels) for name, spec in genome.specs.items()}
    assert {name: output.shape for name, output in outputs.items()} == expected
    assert genome.activation_bytes(size) == sum(output.size * output.dtype.itemsize for output in outputs.values())


def test_every_counted_parameter_is_used():
    genome = build_genome_with_every_op(2, 3, grid=2)
    variables, images = make_variable_template(genome), sample_normal(1, 8, 8, 2)
    jaxpr = jax.make_jaxpr(lambda variables: Network(genome).apply(variables, images))(variables).jaxpr
    used = {id(value) for equation in jaxpr.eqns for value in equation.invars}
    assert genome.params == sum(value.aval.size for value in jaxpr.invars if id(value) in used)
    assert genome.trainable_parameter_count == sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


@pytest.mark.parametrize("name", ["ga_unet_liver", "seed_large", "compact_unet", "per_axis_3d"])
def test_flops_match_xla_cost_analysis(name):
    genome = build_per_axis_genome(3) if name == "per_axis_3d" else named_genome(name, 3, 2)
    size = (512, 1024, 768)[-genome.spatial_rank :]  # Large, since XLA does not count taps on the padding.
    image = jax.ShapeDtypeStruct((1, *size, genome.channels), np.float32)
    traced = jax.jit(Network(genome).apply).trace(make_variable_template(genome), image)
    # CUDA's forms, since the CPU's also multiply by zeros.
    costs = traced.lower(lowering_platforms=("cuda",)).cost_analysis()
    assert genome.flops(size) == pytest.approx(costs["flops"], rel=0.03)


@pytest.mark.parametrize(
    "op",
    [
        Conv(1, (1, 4, 7), (1, 2, 2)),
        Conv(1, (3, 3, 7), 2, padding=(1, 1, 3)),
        Depthwise(3, (1, 1, 2), dilation=(1, 2, 3)),
        Pool("average", (1, 2, 3)),
    ],
    ids=str,
)
def test_the_receptive_field_radius_bounds_each_axis(op):
    build = Builder(1, spatial_rank=3)
    build.add(Upsample(op.get_window(3).strides), build.add(op, build.image))
    genome, center = build.genome(), np.array([[8] * 3, [9] * 3])
    variables = jax.tree.map(np.ones_like, make_variable_template(genome))
    impulses = np.zeros((2, 17, 17, 17, 1), np.float32)
    impulses[[0, 1], *center.T] = 1
    response = np.asarray(
        jax.jit(lambda x: Network(genome).apply(variables, x) - Network(genome).apply(variables, 0 * x))(impulses)
    )
    indices = np.argwhere(response[..., 0])
    distances = np.abs(indices[:, 1:] - center[indices[:, 0]]).max(0)
    assert tuple(distances) == genome.output.receptive_field_radius


@pytest.mark.parametrize(("size", "padded_size"), [((13,), (16,)), ((5, 11), (8, 16)), ((3, 7, 5), (6, 8, 9))])
def test_masked_padding_does_not_change_the_logits(size, padded_size):
    genome = build_per_axis_genome(len(size))
    variables, image = make_perturbed_variables(np.random.default_rng(0), genome), sample_normal(1, *size, 2)
    padded = np.pad(
        image, [(0, 0), *((0, extra) for extra in np.subtract(padded_size, size)), (0, 0)], constant_values=9
    )
    apply = jax.jit(Network(genome).apply, compiler_options=FAST_COMPILE_OPTIONS)
    actual = np.asarray(apply(variables, padded, unpadded_shape=jnp.array([size])))
    np.testing.assert_allclose(actual[:, *map(slice, size)], apply(variables, image), atol=1e-4)


@pytest.mark.parametrize(
    ("task", "logits", "probabilities"),
    [
        (Task(True), [np.log(3)], [0.25, 0.75]),
        (Task(False, 3), np.log([1, 2, 5]), [0.125, 0.25, 0.625]),
        (Task(False, 2, multilabel=True), [0, np.log(3)], [0.5, 0.75]),
    ],
)
def test_a_task_gives_one_probability_per_class(task, logits, probabilities):
    assert task.outputs == len(logits)
    np.testing.assert_allclose(jax.jit(task.probabilities)(np.float32(logits)), probabilities, rtol=1e-5)
