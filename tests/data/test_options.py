import dataclasses
import json

import pytest

from medsearch_jax.data import DataOptions
from medsearch_jax.errors import UserError


def test_options_survive_json():
    options = DataOptions(spacing="0.5,0.5,3", classes="a,b=c|d", mask_pattern="x=*_x.png", background=255.0)
    assert (options.spacing, options.background) == ((0.5, 0.5, 3.0), "255")
    assert options.parse_classes() == {"a": ("a",), "b": ("c", "d")}
    assert DataOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spacing": "1"}, "2 or 3 positive numbers"),
        ({"spacing": "1,nan"}, "2 or 3 positive numbers"),
        ({"background": "white"}, "a number or a colour"),
        ({"background": 0, "ignore_value": "0"}, "must differ"),
        ({"classes": "a,b=a"}, "one name to two classes"),
        ({"mask_pattern": "liver=*.png,*.tif"}, "malformed"),
        ({"patient_pattern": r"\d+"}, "has no group"),
        ({"patient_pattern": "("}, "not a regular expression"),
        ({"patient_pattern": "(a)", "patient_column": "b"}, "Pass one of them"),
        ({"image_column": ""}, "is empty"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        DataOptions(**options)
