import collections

import jax
import numpy as np
import pytest

from medsearch_jax.errors import UserError
from medsearch_jax.model import init_variables
from medsearch_jax.morphisms import OPERATORS, PAPER_OPERATORS, Draft, Edit, apply_edits, draw_edits
from medsearch_jax.morphisms.edits import MAX_REJECTIONS
from medsearch_jax.networks import named_genome

PARENT = named_genome("compact_classifier")


def test_an_edit_formats_as_a_call():
    assert str(Edit(OPERATORS["widen"], "conv3", 0)) == "widen(conv3)"
    assert str(Edit(OPERATORS["skip"], ("a", "b"), 0)) == "skip(a, b)"


def test_a_draft_takes_weights_of_any_number_type():
    draft, head = Draft(jax.random.key(0), PARENT, init_variables(jax.random.key(0), PARENT)), PARENT.nodes[-1]
    draft.change(head.name, head.op, bias=np.ones(1))
    assert draft.finish()[1]["params"][head.name]["bias"].dtype == np.float32


def test_sampled_edits_are_reproducible_and_replay_on_real_weights():
    edits, planned = draw_edits(np.random.default_rng(0), PARENT, OPERATORS.values(), 10)
    assert draw_edits(np.random.default_rng(0), PARENT, OPERATORS.values(), 10) == (edits, planned)
    assert apply_edits(PARENT, init_variables(jax.random.key(0), PARENT), edits)[0] == planned


def test_sampling_respects_the_limit():
    for seed in range(5):
        edits, child = draw_edits(np.random.default_rng(seed), PARENT, PAPER_OPERATORS, 5, lambda g: g.params < 56_000)
        assert edits
        assert child.params < 56_000


def test_sampling_stops_when_every_edit_is_rejected():
    rejected = []
    assert draw_edits(np.random.default_rng(0), PARENT, PAPER_OPERATORS, 5, rejected.append) == ((), PARENT)
    assert len(rejected) == MAX_REJECTIONS


def test_sampling_ends_when_no_operator_has_a_site():
    assert draw_edits(np.random.default_rng(0), PARENT, [OPERATORS["add_level"]], 5) == ((), PARENT)


def test_operators_are_sampled_uniformly_regardless_of_their_number_of_sites():
    rng, operators = np.random.default_rng(0), [OPERATORS[name] for name in ("skip", "deepen", "add_level")]
    counts = collections.Counter(draw_edits(rng, PARENT, operators, 1)[0][0].operator.name for _ in range(200))
    assert counts.keys() == {"skip", "deepen"}
    assert 80 < counts["skip"] < 120


def test_an_invalid_site_error_lists_the_valid_sites():
    with pytest.raises(UserError, match=r"widen\(conv9\).*conv1, conv2"):
        apply_edits(PARENT, {}, [Edit(OPERATORS["widen"], "conv9", 0)])
