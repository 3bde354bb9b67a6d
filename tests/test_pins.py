import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpexp.pins import covered_by, named_by, shortest

KINDS = {
    f"block_{index}{tail}": kind
    for index in range(12)
    for tail, kind in (("", "Block"), ("/dense", "Dense"), (f"/{'ab'[index % 2]}[norm]", "Norm"))
}
NORMS = [path for path, kind in KINDS.items() if kind == "Norm"]


def test_a_class_name_counts_only_where_no_path_matches():
    assert named_by("Norm", KINDS) == NORMS
    assert named_by("Norm", KINDS | {"Norm": "Dense"}) == ["Norm"]


def test_a_pin_covers_what_is_inside_and_not_what_starts_alike():
    assert covered_by(["block_1"], KINDS) == {"block_1", "block_1/dense", "block_1/b[norm]"}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (NORMS[:3], NORMS[:3]),
        (["input", *NORMS], ["input", "Norm"]),
        ([f"block_{index}/dense" for index in range(12)], ["block_*/dense"]),
        ([f"block_{index}" for index in range(2, 6)], ["block_[2345]"]),
    ],
)
def test_many_paths_become_a_pattern(paths, expected):
    assert shortest(paths, KINDS) == expected


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from(list(KINDS)), unique=True))
def test_patterns_cover_exactly_the_same_layers(paths):
    inside = {path for path in KINDS if path in paths or path.partition("/")[0] in paths}
    assert covered_by(shortest(paths, KINDS), KINDS) == inside
