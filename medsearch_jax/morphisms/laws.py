"""The invariants of every morphism, as checks that a fork can run on its own operators."""

import collections
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome
from medsearch_jax.model import Network, Variables, check_variables, make_variable_template
from medsearch_jax.morphisms.edits import Edit, apply_edits
from medsearch_jax.morphisms.protocol import GenomeWithVariables, Morphism
from medsearch_jax.networks import compact, ga_unet

TOLERANCE = 1e-4  # A fraction of the largest logit.
BATCH_SIZE = 4
IMAGE_SIZES = {1: (37,), 2: (19, 14), 3: (5, 11, 10)}  # By spatial rank. Pooling must round these sizes.
FAST_COMPILE_OPTIONS = {"xla_backend_optimization_level": 0}  # Each executable runs a few times, on tiny images.


class BrokenLaw(AssertionError):
    """An operator violated an invariant. The message names the edits and the invariant."""


def check_laws(operator: Morphism, genomes: Iterable[Genome] | None = None, seed: int = 0, max_edits: int = 3) -> None:
    """Checks every invariant of an operator.

    Args:
      operator: the operator.
      genomes: the parents. By default, a small 2D U-Net and a small 2D classifier.
      seed: determines the weights, the keys and the sites.
      max_edits: the invariants that run the network need a compilation, so they are checked once per parent, after
        edits at up to this many random sites. The others are checked at every site.

    Raises:
      BrokenLaw: if an invariant is violated, or the operator has no site in any parent.
    """
    rng, has_sites = np.random.default_rng(seed), False
    for genome in build_default_parents() if genomes is None else genomes:
        parent = child = genome, make_perturbed_variables(rng, genome)
        edits = [Edit(operator, site, int(rng.integers(2**31))) for site in operator.sites(genome)]
        for edit in edits:
            check_edit(edit, *parent)
        has_sites = has_sites or bool(edits)
        applied: list[Edit] = []
        for edit in (edits[index] for index in rng.permutation(len(edits))):
            if operator.preserving and len(applied) < max_edits and edit.site in operator.sites(child[0]):
                child = apply_edits(*child, [edit])
                applied.append(edit)
        if applied:
            _check_logits(applied, parent, child)
            _check_learning(applied, parent, child)
    if not has_sites:
        raise BrokenLaw(f"{operator.name} has no site in any of the genomes. Pass genomes that it applies to.")


def check_chain(genome: Genome, edits: Sequence[Edit], seed: int = 0, trained: Variables | None = None) -> None:
    """Checks every edit of a chain, and the logits across each run of consecutive preserving edits.

    Args:
      genome: the first parent.
      edits: the edits, each of which applies to the result of the previous one.
      seed: determines the random weights.
      trained: weights that are inherited through the whole chain. None: each run starts from random weights.

    Raises:
      BrokenLaw: if an invariant is violated.
    """
    rng = np.random.default_rng(seed)
    run_start = current = genome, trained or make_perturbed_variables(rng, genome)
    run: list[Edit] = []
    for edit, next_edit in zip(edits, [*edits[1:], None], strict=False):
        if edit.operator.preserving and not run:  # New weights, since a gate at zero hides errors in its branch.
            run_start = current = current[0], current[1] if trained else make_perturbed_variables(rng, current[0])
        current = check_edit(edit, *current)
        run = [*run, edit] if edit.operator.preserving else []
        if run and not (next_edit and next_edit.operator.preserving):
            _check_logits(run, run_start, current)


def check_edit(edit: Edit, genome: Genome, variables: Variables) -> GenomeWithVariables:
    """Applies `edit` to a network, checks the invariants that need no forward pass, and returns the child."""

    def apply_to(parent_variables: Variables) -> GenomeWithVariables:
        return edit.operator.apply(jax.random.key(edit.seed), genome, parent_variables, edit.site)

    def get_interface(genome: Genome) -> tuple[object, ...]:
        return genome.nodes[0], genome.nodes[-1].name, genome.output.channels, genome.output.strides, genome.recipe

    parent_copy = jax.tree.map(np.array, variables)
    try:
        child, child_variables = apply_to(parent_copy)
        check_variables(child, child_variables)
    except UserError as error:
        raise BrokenLaw(f"{edit}: the child is not valid. {error}") from error
    _require(_are_equal(parent_copy, variables), [edit], "it changed the parent's weights")
    is_finite = all(x.dtype == np.float32 and np.isfinite(x).all() for x in jax.tree.leaves(child_variables))
    _require(is_finite, [edit], "the child's weights are not all finite float32")
    _require(get_interface(genome) == get_interface(child), [edit], "it changed the input, the head or the recipe")
    keeps_types = all(type(node.op) is type(genome[node.name].op) for node in child.nodes if node.name in genome.specs)
    _require(keeps_types, [edit], "a node's name was reused for another op type")
    second_child, second_variables = apply_to(parent_copy)
    is_deterministic = second_child == child and _are_equal(child_variables, second_variables)
    _require(is_deterministic, [edit], "the same key gave another child")
    _require(apply_to(make_variable_template(genome))[0] == child, [edit], "the child's genome depends on the weights")
    return child, child_variables


def build_default_parents() -> list[Genome]:
    """Returns a U-Net with even kernels, ELU and a concatenation, and a strided classifier with a separable level."""
    genes = ga_unet.PUBLISHED["ga_unet_lung"]._replace(blocks=3, filters=4, kernel=4, activation="elu")
    return [ga_unet.ga_unet(genes, 1, 2), compact.compact_classifier(compact.Design(2, (4, 6), 1), 1, 2)]


def make_perturbed_variables(rng: np.random.Generator, genome: Genome) -> Variables:
    """Returns random weights for `genome` in which no bias, scale, gate or statistic has its initial value."""
    variables = make_variable_template(genome)
    for node, weights in genome.weights.items():
        for name, weight in weights.items():
            noise = 0.3 * rng.standard_normal(weight.shape, np.float32)
            perturbed = weight.mean * np.exp(noise) if weight.mean else noise
            variables[weight.collection][node][name] = 1.3 * weight.sample(rng) if weight.std else perturbed
    return variables


def _require(condition: object, edits: Sequence[Edit], violation: str) -> None:
    if not condition:
        raise BrokenLaw(f"{', '.join(map(str, edits))}: {violation}.")


def _are_equal(first: Variables, second: Variables) -> bool:
    left, right = (dict(jax.tree.leaves_with_path(tree)) for tree in (first, second))
    return left.keys() == right.keys() and all(np.array_equal(left[path], right[path]) for path in left)


def _apply_network(genome: Genome, variables: Variables, train: bool) -> jax.Array:
    shape = (BATCH_SIZE, *IMAGE_SIZES[genome.spatial_rank], genome.channels)
    # An offset per image keeps the images distinct after global pooling.
    offsets = np.linspace(-1, 1, BATCH_SIZE, dtype=np.float32).reshape(-1, *[1] * (len(shape) - 1))
    images = np.random.default_rng(0).standard_normal(shape, np.float32) + offsets
    with jax.default_matmul_precision("highest"):
        # The barrier keeps XLA from constant-folding the first layers.
        logits = Network(genome).apply(variables, jax.lax.optimization_barrier(images), train, dropout_rate=0.0)
    return jnp.asarray(logits)


@functools.partial(jax.jit, static_argnums=0, compiler_options=FAST_COMPILE_OPTIONS)
def _compute_logits(genome: Genome, variables: Variables) -> dict[str, jax.Array]:
    return {"inference": _apply_network(genome, variables, False), "training": _apply_network(genome, variables, True)}


@functools.partial(jax.jit, static_argnums=0, compiler_options=FAST_COMPILE_OPTIONS)
def _compute_gradients(genome: Genome, params: dict, batch_stats: dict) -> dict:
    def compute_loss(params: dict) -> jax.Array:
        return jnp.sin(_apply_network(genome, {"params": params, "batch_stats": batch_stats}, True)).mean()

    return jax.grad(compute_loss)(params)


def _check_logits(edits: Sequence[Edit], parent: GenomeWithVariables, child: GenomeWithVariables) -> None:
    expected, actual = (jax.device_get(_compute_logits(*network)) for network in (parent, child))
    for mode, logits in expected.items():
        change = np.abs(actual[mode] - logits).max() / np.abs(logits).max()
        _require(change < TOLERANCE, edits, f"the logits changed by {change:.1e} of their scale in {mode}")


def _check_learning(edits: Sequence[Edit], parent: GenomeWithVariables, child: GenomeWithVariables) -> None:
    genome, variables = child
    params = variables["params"]
    for _ in range(2 + len(edits)):  # Each step lets the gradient past one more gate or layer of zeros.
        gradients = jax.device_get(_compute_gradients(genome, params, variables.get("batch_stats", {})))
        params = jax.tree.map(lambda value, gradient: value - 0.01 * np.sign(gradient), params, gradients)
    filters_by_input: dict[tuple, list[tuple[str, np.ndarray]]] = collections.defaultdict(list)
    for node, weights in genome.weights.items():
        for name, weight in ((name, weight) for name, weight in weights.items() if weight.std):
            initial, final = variables["params"][node][name], params[node][name]
            is_new = ~np.isin(initial, parent[1]["params"].get(node, {}).get(name, ()))
            for mask in (is_new & (initial == 0), is_new & (initial != 0)):
                _require(not mask.any() or (initial != final)[mask].any(), edits, f"{node}'s new {name} does not learn")
            if {"i", "o"} <= set(weight.axes):
                filters = np.moveaxis(final, weight.axes.index("o"), 0)
                key = genome[node].inputs, name, filters.shape[1:]
                filters_by_input[key] += [(node, values) for values in filters if values.any()]
    for named_filters in filters_by_input.values():
        seen = set()
        for node, values in named_filters:
            fingerprint = values.round(5).tobytes()
            _require(fingerprint not in seen, edits, f"a channel of {node} has a duplicate")
            seen.add(fingerprint)
