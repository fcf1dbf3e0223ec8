"""The library, as a user's script calls it."""

import dataclasses

import numpy as np
import pytest

import medsearch_jax as ms
from medsearch_jax.api.tables import format_csv
from medsearch_jax.errors import UserError
from medsearch_jax.morphisms import Widen
from tests.fixtures import generated
from tests.fixtures.harness import Rates, build_tiny_genome, read_trials


def test_search_predict_save_and_evaluate(tiny_masks, tmp_path):
    image, _ = generated.make_scene(np.random.default_rng(9))

    data = ms.load(tiny_masks)
    run = ms.run_search(data, tmp_path / "run", trials=1, final_epochs=2, max_params=300)
    front = run.front
    (mask,) = run.best.predict([image])
    ms.save_model(run.best, tmp_path / "model")

    assert mask.shape == image.shape
    assert [(score, model.params) for score, model in front] == sorted((s, m.params) for s, m in front)
    assert run.result["params"] in [model.params for _, model in front]
    np.testing.assert_array_equal(ms.load_model(tmp_path / "model").predict([image])[0], mask)
    assert ms.evaluate(run.best, tiny_masks)["dice"] == run.result["test"]["dice"]
    assert len(ms.predict_files(run.best, tiny_masks, tmp_path / "masks")) == 40


def test_every_public_name_imports():
    assert all(callable(getattr(ms, name)) for name in dir(ms))


def test_users_strategy_runs_on_arrays_with_numpy_options(tmp_path):
    rng = np.random.default_rng(0)
    images, masks = zip(*(generated.make_scene(rng) for _ in range(40)), strict=True)
    data = ms.from_arrays(images, masks=masks, split=["train"] * 32 + ["val"] * 8)
    run = ms.run_search(data, tmp_path, strategy=Rates, trials=np.int64(3), seed=np.int64(1), final_epochs=2)
    assert [(t["stage"], t["inherited"]) for t in read_trials(tmp_path)][1:] == [
        ("search", False),
        ("search", True),
        ("final", False),
    ]
    assert (run.result["trials"], run.result["test"]) == (3, None)


class RetainsNoWeights(Rates):
    def ask(self, key, parent, allowance):
        return super().ask(key, 1 if allowance.first_id else None, allowance)

    def tell(self, parent, results):
        return None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": Rates, "max_params": 10}, "brief.fits"),
        ({"strategy": RetainsNoWeights}, "its `needs`"),
        ({"operators": [Widen]}, r"Write Widen\(\)"),
    ],
)
def test_error_in_a_users_extension_is_named(options, message, tiny_masks, tmp_path):
    with pytest.raises(UserError, match=message):
        ms.run_search(tiny_masks, tmp_path, trials=8, final_epochs=1, **options)


def test_users_morphism_is_sampled_and_children_start_at_their_parents_score(tiny_masks, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class CustomWiden(Widen):
        name = "mine"

    options = {"trials": 3, "children": 1, "mutations": 1, "epochs": 2, "final_epochs": 1}
    ms.run_search(
        tiny_masks, tmp_path, strategy="hill_climb", genome=build_tiny_genome(), operators=[CustomWiden()], **options
    )
    (child,) = (trial for trial in read_trials(tmp_path) if trial["operators"])
    assert "mine" in child["operators"][0]
    assert child["start_score"] == pytest.approx(read_trials(tmp_path)[child["parent"]]["score"], abs=1e-3)


@pytest.mark.parametrize(("options", "message"), [({"trails": 3}, "trails"), ({"image_size": 8}, "Pass it to load")])
def test_invalid_options_raise_before_anything_is_written(options, message, tiny_masks, tmp_path):
    with pytest.raises(ms.UserError, match=message):
        ms.run_search(ms.load(tiny_masks), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_only_formulas_get_an_apostrophe():
    assert format_csv([["=a", " +b", "-c", "@d", "-1", "-0.5", "e=", -2]]) == "'=a,' +b,'-c,'@d,-1,-0.5,e=,-2\r\n"
