"""Recipes as data, from a name, a dict or a file."""

import pytest

from mpexp.errors import MpexpError
from mpexp.formats.recipes import Recipe, Rounding
from mpexp.parts.recipe_files import built_in_names
from mpexp.settings import Policy

PLAIN = {"elements": "e2m1", "block": 32, "scale": "ceil"}


def test_an_operand_takes_what_it_leaves_out_from_the_top_level():
    recipe = Recipe.from_dict(PLAIN | {"gradients": {"elements": "e5m2", "block": None}})
    assert recipe.inputs == recipe.weights == Rounding("e2m1", 32, "ceil")
    assert (recipe.gradients, recipe.bits) == (Rounding("e5m2", 32, "ceil"), 16)


@pytest.mark.parametrize("name", built_in_names())
def test_a_policy_comes_back_from_what_is_stored_and_from_what_is_printed(name):
    built_in, changed = Policy(name), Policy.of({"defaults": [name], "block": 8})
    assert (built_in.source, changed.recipe.inputs.block) == (name, 8)
    for policy in built_in, changed:
        assert Policy.from_dict(policy.to_dict()) == Policy.of(policy.source) == policy


def test_a_file_starts_from_another_and_has_its_own_name(tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [nvfp4]\nhadamard: 0\n")
    (tmp_path / "mine.yaml").write_text("defaults: [base, _self_]\ngradients:\n  elements: e4m3\n", "utf-16")
    policy = Policy.of(tmp_path / "mine.yaml")
    assert (policy.name, policy.recipe.hadamard, policy.recipe.weights.square) == ("mine", 0, True)
    assert policy.recipe.gradients == Rounding("e4m3", 16, "e4m3", "stochastic")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"elements": "fp4"}, "policy.elements='fp4' is not valid. Choose from: e4m3"),
        ({"block": 0}, "policy.block=0 is not valid"),
        ({"block": True}, "policy.block=True is not valid"),
        ({"scale": None}, "gives its inputs no scale"),
        ({"hadamard": 12}, "a power of two"),
        ({"blocks": 16}, "policy.blocks is not a key"),
        ({"weights": "e4m3"}, "policy.weights='e4m3' is not valid"),
        ({"gradients": {"rounding": "up"}}, "policy.gradients.rounding='up'"),
        ({"name": "float8"}, "cannot have the name 'float8'"),
        ({"keep_float32": ["head"]}, "Pass it as keep_float32="),
        ({"defaults": ["absent"]}, "absent.yaml cannot be read"),
    ],
)
def test_a_mistake_is_named(change, words):
    with pytest.raises(MpexpError, match=words):
        Policy.of(PLAIN | change)


def test_a_file_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "loop.yaml").write_text("defaults: [loop]\n")
    with pytest.raises(MpexpError, match="is no recipe"):
        Policy.of(tmp_path / "loop.yaml")
