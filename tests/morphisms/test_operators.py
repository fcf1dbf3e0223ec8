"""What each operator does beyond the invariants."""

import dataclasses

import jax
import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.genome import (
    Activation,
    Add,
    Builder,
    Concat,
    Conv,
    Depthwise,
    GlobalPool,
    Op,
    Pool,
    UpConv,
    Upsample,
)
from medsearch_jax.model import Network, check_variables, make_variable_template
from medsearch_jax.morphisms import LADDER, OPERATORS, Edit, Rescale, apply_edits, laws, units
from medsearch_jax.networks import named_genome
from medsearch_jax.networks.compact import Design, compact_unet
from tests.genome.helpers import build_per_axis_genome

IMAGES = np.random.default_rng(0).standard_normal((2, 9, 8, 1), np.float32)


def make_network(genome):
    return genome, laws.make_perturbed_variables(np.random.default_rng(0), genome)


def apply_edit(network, name, site, seed=0):
    return apply_edits(*network, [Edit(OPERATORS[name], site, seed)])


def compute_logits(network):
    with jax.default_matmul_precision("highest"):
        run = jax.jit(Network(network[0]).apply, compiler_options=laws.FAST_COMPILE_OPTIONS)
        return np.asarray(run(network[1], IMAGES))


def list_added_ops(parent, child):
    return [node.op for node in child[0].nodes if node.name not in parent[0].specs]


def assert_same_network(a, b):
    assert a[0].nodes == b[0].nodes
    jax.tree.map(np.testing.assert_array_equal, a[1], b[1])


def test_widen_widens_summed_convolutions_together():
    parent = make_network(compact_unet(Design(1, (5, 8)), 1, 1))
    child, _ = apply_edit(parent, "widen", "conv2")
    widths = {name: block.conv.features for name, block in units(child).items()}
    assert widths == {"conv1": 5, "conv2": 6, "conv3": 8, "conv4": 8, "conv5": 6, "conv6": 5}


def test_channels_tied_to_the_image_or_the_logits_stay():
    build = Builder(3)
    x = build.add(Add(), build.image, build.unit(build.image, 3))
    build.add(Conv(4), build.unit(x, 4))
    assert OPERATORS["widen"].sites(build.genome()) == OPERATORS["narrow"].sites(build.genome()) == ["conv2"]


@dataclasses.dataclass(frozen=True)
class ReverseChannels(Op):
    def forward(self, weights, inputs, context):
        return inputs[0][..., ::-1]

    def channel_map(self, inputs):
        return [inputs[0][::-1]]


def test_resizing_goes_through_a_custom_op_a_summed_concatenation_and_a_grid():
    build = Builder(1)
    pair = build.add(Concat(), build.unit(build.image, 4), build.unit(build.image, 4, separable=True))
    x = build.add(ReverseChannels(), build.add(Add(), pair, build.unit(pair, 8)))
    build.add(Conv(2, 1), build.add(GlobalPool(grid=2), build.add(Depthwise(), x)))
    parent = make_network(build.genome())
    wide = apply_edit(apply_edit(apply_edit(parent, "widen", "conv1"), "concatenate", "conv3"), "widen", "conv3")
    assert wide[0].specs["globalpool1"].channels == 4 * (6 + 6 + 10)
    np.testing.assert_allclose(compute_logits(wide), compute_logits(parent), atol=1e-5)
    laws.check_laws(OPERATORS["narrow"], [wide[0]])


def test_a_width_that_a_sum_cannot_follow_is_no_site():
    build = Builder(1)
    grid = build.add(GlobalPool(grid=2), build.unit(build.image, 2))
    build.add(Conv(1, 1), build.add(Add(), grid, build.unit(grid, 8, kernel=1)))
    assert OPERATORS["widen"].sites(build.genome()) == []


@pytest.mark.parametrize("grow, site, undo", [("widen", "conv2", "narrow"), ("grow_kernel", "conv1", "shrink_kernel")])
def test_shrinking_undoes_growth(grow, site, undo):
    parent = make_network(compact_unet(Design(2, (4, 6)), 1, 1))
    assert_same_network(apply_edit(apply_edit(parent, grow, site), undo, site), parent)


@pytest.mark.parametrize("grow", ["deepen", "add"])
def test_removing_a_new_block_restores_the_parent(grow):
    parent = make_network(named_genome("compact_classifier"))
    child = apply_edit(parent, grow, "conv2")
    (new,) = units(child[0]).keys() - units(parent[0]).keys()
    assert_same_network(apply_edit(child, "remove_unit", new), parent)
    assert new not in apply_edit(parent, grow, "conv2", seed=1)[0].specs


@pytest.mark.parametrize("norm", [False, True])
def test_narrow_drops_constant_channels_and_keeps_their_mean(norm):
    build = Builder(1)
    build.add(Conv(1, 1), build.unit(build.unit(build.image, 6), 2, kernel=1, norm=norm, activation="elu"))
    parent = make_network(build.genome())
    norm_params = parent[1]["params"]["batchnorm1"]
    norm_params["scale"][[1, 4]], norm_params["bias"][[1, 4]] = 0, 2
    child = apply_edit(parent, "narrow", "conv1")
    np.testing.assert_array_equal(child[1]["params"]["batchnorm1"]["scale"], norm_params["scale"][[0, 2, 3, 5]])
    np.testing.assert_allclose(compute_logits(child), compute_logits(parent), atol=1e-5)


def test_removing_a_linear_block_is_exact():
    build = Builder(1)
    x = build.unit(build.unit(build.image, 3), 5, kernel=1, activation=None)
    build.add(Conv(2, 1), build.add(GlobalPool(), x))
    parent = make_network(build.genome())
    child = apply_edit(parent, "remove_unit", "conv2")
    assert list(units(child[0])) == ["conv1"]
    np.testing.assert_allclose(compute_logits(child), compute_logits(parent), atol=1e-5)


def test_separate_is_the_best_rank_one_fit():
    parent = make_network(named_genome("compact_classifier"))
    genome, variables = apply_edit(parent, "separate", "conv3")
    depthwise, pointwise = (variables["params"][name]["kernel"] for name in (genome["conv3"].inputs[0], "conv3"))
    kernel = parent[1]["params"]["conv3"]["kernel"]
    error = np.square(depthwise[..., None] * pointwise - kernel).sum((0, 1, 3))
    singular = np.linalg.svd(kernel.reshape(9, 16, 32).swapaxes(0, 1), compute_uv=False)
    np.testing.assert_allclose(error, np.square(singular[:, 1:]).sum(1), rtol=1e-4)


def test_shrink_kernel_keeps_the_response_to_a_constant_input():
    parent = make_network(named_genome("ga_unet_lung"))
    old, new = (n[1]["params"]["conv2"]["kernel"] for n in (parent, apply_edit(parent, "shrink_kernel", "conv2")))
    np.testing.assert_allclose(new.sum((0, 1)), old.sum((0, 1)), atol=1e-5)
    np.testing.assert_array_equal(new[1, 1], old[2, 2])


def test_new_blocks_match_their_neighbors():
    paper, ours = make_network(named_genome("ga_unet_lung")), make_network(compact_unet(Design(1, (4, 6), 1), 1, 1))
    level = list_added_ops(paper, apply_edit(paper, "add_level", "conv6"))
    assert {Conv(32, 5, bias=False), Activation("elu"), UpConv(32)} <= set(level)
    assert {Depthwise(3), Conv(6, 1, bias=False), Upsample()} <= set(
        list_added_ops(ours, apply_edit(ours, "add_level", "conv4"))
    )


def test_skip_projects_only_where_shapes_differ_and_is_not_offered_twice():
    parent = make_network(named_genome("compact_classifier"))
    child = apply_edit(parent, "skip", "conv2-conv2")
    assert [type(op).__name__ for op in list_added_ops(parent, child)] == ["Gate"]
    assert "conv2-conv2" not in OPERATORS["skip"].sites(child[0])
    op_types = [type(op).__name__ for op in list_added_ops(parent, apply_edit(parent, "skip", "conv2-conv4"))]
    assert op_types == ["Pool", "Conv", "Gate"]


@pytest.mark.parametrize("factor, widths", [(1, {16, 24}), (0.5, {8, 12}), (0.01, {2})])
def test_rescale_chooses_widths_from_the_allowed_list(factor, widths):
    child, _ = apply_edits(*make_network(named_genome("compact_unet", outputs=3)), [Edit(Rescale(factor), "all", 0)])
    assert {block.conv.features for block in units(child).values()} == widths <= set(LADDER)
    assert child.output.channels == 3


@pytest.mark.parametrize("factor", [0, 1.5, float("nan")])
def test_rescale_rejects_a_factor_that_does_not_shrink(factor):
    with pytest.raises(UserError, match="factor"):
        Rescale(factor)


@pytest.mark.parametrize("name", ["resnet18", "densenet121"])
def test_operators_apply_to_the_baselines(name):
    genome = named_genome(name)
    for operator in OPERATORS.keys() - {"add_level"}:
        sites = OPERATORS[operator].sites(genome)
        check_variables(*OPERATORS[operator].apply(jax.random.key(0), genome, make_variable_template(genome), sites[1]))


def test_new_layers_in_a_planar_stage_stay_in_plane():
    parent = make_network(compact_unet(Design(2, (4, 6), spatial_rank=3, planar_levels=2), 1, 1))
    assert Conv(4, (1, 3, 3), bias=False) in list_added_ops(parent, apply_edit(parent, "deepen", "conv1"))
    assert Pool("average", (1, 2, 2)) in list_added_ops(parent, apply_edit(parent, "skip", "conv2-conv3"))
    level = list_added_ops(parent, apply_edit(parent, "add_level", "conv4"))
    assert {Pool("max", (1, 2, 2)), Upsample((1, 2, 2))} <= set(level)
    grown = apply_edit(parent, "grow_kernel", "conv2")
    assert grown[0]["conv2"].op.kernel == (1, 5, 5)
    assert_same_network(apply_edit(grown, "shrink_kernel", "conv2"), parent)


def test_a_grouped_convolution_and_its_input_keep_their_channels():
    genome = build_per_axis_genome(2)
    assert genome["conv4"].op.groups == 2
    for name in ("widen", "narrow", "concatenate", "separate"):
        sites = OPERATORS[name].sites(genome)
        assert sites
        assert not {"conv3", "conv4"} & set(sites)


def test_a_kernel_does_not_grow_where_its_taps_would_move():
    build = Builder(1)
    x = build.add(Conv(2, 3, stride=4, dilation=2), build.add(Conv(2, 1, stride=2, dilation=2), build.image))
    build.add(Conv(1, 1), build.add(GlobalPool(), x))
    assert OPERATORS["grow_kernel"].sites(build.genome()) == ["conv2"]
