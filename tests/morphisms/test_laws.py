"""Every operator satisfies the invariants, and the checks detect operators that do not."""

import dataclasses

import numpy as np
import pytest

from medsearch_jax.genome import Activation, Builder, Conv, Gate, GlobalPool
from medsearch_jax.model import make_variable_template
from medsearch_jax.morphisms import OPERATORS, PAPER_OPERATORS, Draft, Edit, Rescale, apply_edits, draw_edits, laws
from medsearch_jax.networks import named_genome
from medsearch_jax.networks.compact import Design, compact_classifier, compact_unet
from medsearch_jax.networks.ga_unet import PUBLISHED, ga_unet
from medsearch_jax.training.loader import TrainLoader
from tests.genome.helpers import build_per_axis_genome
from tests.training.samples import make_member, make_spots, make_squares, make_trainer, train

ALL_OPERATORS = [*OPERATORS.values(), Rescale(0.6)]
PRESERVING = [operator for operator in ALL_OPERATORS if operator.preserving]


def build_small_ga_unet(**genes):
    return ga_unet(PUBLISHED["ga_unet_lung"]._replace(blocks=3, filters=4, **genes), 1, 1)


PARENTS = {
    "seed_small": named_genome("seed_small"),
    "seed_large": named_genome("seed_large", channels=3, outputs=5),
    "relu_odd": build_small_ga_unet(activation="relu", kernel=3, dropout=True),
    "elu_even": build_small_ga_unet(activation="elu", kernel=4, batch_norm=True),
    "leaky_even": build_small_ga_unet(activation="leaky_relu", kernel=6, pooling="average"),
    "compact_unet": compact_unet(Design(1, (4, 6)), 1, 3),
    "strided_separable_unet": compact_unet(Design(2, (6, 6), separable_from=1), 2, 1),
    "compact_classifier": compact_classifier(Design(2, (6, 8)), 1, 1),
    "classifier_3d": compact_classifier(Design(2, (4, 6), spatial_rank=3), 1, 2),
    "anisotropic_unet": compact_unet(Design(2, (4, 6), separable_from=1, spatial_rank=3, planar_levels=1), 1, 2),
}


def is_within_size_limit(genome):
    return genome.params < 200_000


@pytest.mark.parametrize("operator", ALL_OPERATORS, ids=lambda operator: operator.name)
def test_operator_satisfies_the_invariants(operator):
    laws.check_laws(operator, max_edits=2)


@pytest.mark.parametrize(("rank", "grid"), [(1, None), (2, (2, 1)), (3, None), (3, 2)])
def test_every_site_of_a_per_axis_genome_gives_a_valid_child(rank, grid):
    genome = build_per_axis_genome(rank, grid)
    variables = laws.make_perturbed_variables(np.random.default_rng(0), genome)
    edits = [Edit(operator, site, 0) for operator in ALL_OPERATORS for site in operator.sites(genome)]
    assert {edit.operator for edit in edits} >= set(ALL_OPERATORS) - {OPERATORS["add_level"]}
    for edit in edits:
        laws.check_edit(edit, genome, variables)


@pytest.mark.parametrize("rank", [2, 3])
def test_preserving_operators_preserve_a_per_axis_genomes_logits(rank):
    genome = build_per_axis_genome(rank)
    edits = [Edit(OPERATORS["grow_kernel"], site, 0) for site in OPERATORS["grow_kernel"].sites(genome)]
    child, _ = apply_edits(genome, make_variable_template(genome), edits)
    for seed, operator in enumerate(PRESERVING):
        new_edits, child = draw_edits(np.random.default_rng(seed), child, [operator], 1)
        edits += new_edits
    assert {edit.operator for edit in edits} == set(PRESERVING)
    laws.check_chain(genome, edits)


@pytest.mark.parametrize("seed, name", list(enumerate(PARENTS)))
def test_chain_of_twenty_satisfies_the_invariants(seed, name):
    # Preserving edits are sampled more often: longer runs of them need fewer compilations.
    edits, _ = draw_edits(
        np.random.default_rng(seed), PARENTS[name], ALL_OPERATORS + 3 * PRESERVING, 20, is_within_size_limit
    )
    assert len(edits) == 20
    laws.check_chain(PARENTS[name], edits, seed)


@pytest.mark.parametrize("name", ["seed_small", "seed_large", "compact_unet", "compact_classifier"])
def test_chain_of_twenty_preserves_a_trained_networks_logits(name):
    genome = named_genome(name).with_recipe(batch_size=8)
    trainer = make_trainer([make_member(genome, TrainLoader(make_squares() if genome.output.scale else make_spots()))])
    losses = train(trainer, 40)
    assert losses[-10:].mean() < losses[:10].mean()
    edits, _ = draw_edits(np.random.default_rng(1), genome, PRESERVING, 20, lambda g: g.params < 10**6)
    assert len(edits) == 20
    laws.check_chain(genome, edits, trained=trainer.compute_variables()[0])


def test_edits_behind_nonzero_gates_preserve_the_logits():
    rng = np.random.default_rng(0)
    _, gated = draw_edits(rng, PARENTS["strided_separable_unet"], PAPER_OPERATORS, 8)
    assert sum(isinstance(node.op, Gate) for node in gated.nodes) >= 3
    edits, _ = draw_edits(rng, gated, [OPERATORS[name] for name in ("widen", "concatenate", "grow_kernel")], 12)
    laws.check_chain(gated, edits)


def build_tiny_genome():
    build = Builder(1)
    build.add(Conv(1, 1), build.add(GlobalPool(), build.unit(build.image, 2, norm=False, activation="elu")))
    return build.genome()


@dataclasses.dataclass(frozen=True)
class FaultyOperator:
    edit_draft: object
    name = "faulty"
    preserving = True

    def sites(self, genome):
        return ["conv1"]

    def apply(self, key, genome, variables, site):
        draft = Draft(key, genome, variables)
        self.edit_draft(draft)
        return draft.finish()


def add_second_elu(draft):
    draft.redirect("activation1", draft.add(Activation("elu"), "activation1"))


def duplicate_channels(draft):
    first, head = draft.weights["conv1"], draft.weights["conv2"]
    draft.change("conv1", Conv(4), kernel=np.tile(first["kernel"], 2), bias=np.tile(first["bias"], 2))
    draft.change("conv2", Conv(1, 1), kernel=np.tile(head["kernel"] / 2, (2, 1)))


def add_gated_zero_kernel(draft):
    draft.gate("conv1", draft.add(Conv(2, bias=False), "image", kernel=np.zeros((3, 3, 1, 2), np.float32)))


def write_in_place(draft):
    draft.weights["conv1"]["bias"][0] = 7


def sample_without_seed(draft):
    draft.weights["conv1"]["bias"] = np.random.default_rng().random(2, np.float32)


def branch_on_weights(draft):
    draft.change("activation1", Activation("relu" if draft.weights["conv1"]["kernel"].any() else "elu"))


def resize_without_weights(draft):
    draft.change("conv1", Conv(3))


@pytest.mark.parametrize(
    "edit_draft, message",
    [
        (add_second_elu, "logits changed"),
        (duplicate_channels, "duplicate"),
        (add_gated_zero_kernel, "does not learn"),
        (write_in_place, "parent's weights"),
        (sample_without_seed, "same key"),
        (branch_on_weights, "depends on the weights"),
        (resize_without_weights, "not valid"),
    ],
)
def test_checks_detect_a_faulty_operator(edit_draft, message):
    with pytest.raises(laws.BrokenLaw, match=rf"faulty\(conv1\).*{message}"):
        laws.check_laws(FaultyOperator(edit_draft), [build_tiny_genome()])


def test_chain_check_detects_a_changed_function():
    with pytest.raises(laws.BrokenLaw, match="logits changed"):
        laws.check_chain(build_tiny_genome(), [Edit(FaultyOperator(add_second_elu), "conv1", 0)])


def test_an_operator_without_sites_does_not_pass():
    with pytest.raises(laws.BrokenLaw, match="no site"):
        laws.check_laws(OPERATORS["add_level"], [build_tiny_genome()])
