"""Runs are pooled when they agree in the keys that both have, and neither overrode a key that the other lacks."""

import pytest

from mpexp.sweeps.groups import group
from mpexp.sweeps.matching import Stored, differing_keys
from tests.sweeps.samples import outcome

CURVE = {"checks.loss_curve._target_": "mpexp.checks.LossCurve"}
MARGIN = "checks.execution_modes.margin"


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        (Stored({}, []), Stored({"new": "1"}, []), []),
        (Stored({}, None), Stored({"new": "1"}, []), []),
        (Stored({}, None), Stored({"new": "2"}, ["new"]), ["new"]),
        (Stored({}, None), Stored({}, ["new"]), []),
        (Stored({"old": "1"}, []), Stored({"old": "2"}, []), ["old"]),
        (Stored({"old": "2"}, ["old"]), Stored({"old": "2"}, []), []),
        (Stored({"old": "1"}, []), Stored({}, ["old"]), ["old"]),
        (Stored({}, ["old"]), Stored({"old": "1"}, []), ["old"]),
        (Stored({"old": "1"}, None), Stored({}, None), ["old"]),
        (Stored({}, None), Stored(CURVE, []), [*CURVE]),
        (Stored({MARGIN: "0.25"}, None), Stored({MARGIN: "null"}, []), []),
        (Stored({MARGIN: "0.25"}, None), Stored({MARGIN: "0.25"}, [MARGIN]), []),
        (Stored({MARGIN: "0.1"}, None), Stored({MARGIN: "null"}, []), [MARGIN]),
        (Stored({MARGIN: "0.25"}, [MARGIN]), Stored({MARGIN: "null"}, []), [MARGIN]),
    ],
    ids=[
        "new key",
        "new since version 1",
        "new key changed",
        "new key removed",
        "default changed",
        "default moved to the value",
        "removed later",
        "removed earlier",
        "version 1 is exact",
        "check removed in version 1",
        "null margin",
        "margin spelt out",
        "own margin",
        "margins after version 1",
    ],
)
def test_the_keys_in_which_two_runs_differ(earlier, later, expected):
    assert differing_keys(earlier, later) == differing_keys(later, earlier) == expected


def rows(*outcomes):
    return {one.overrides: [member.report.seed for member in one.outcomes] for one in group(outcomes)}


def test_an_old_run_joins_the_default_and_not_the_run_that_removed_a_new_key():
    runs = [outcome(0), outcome(1, overridden=["a.new"]), outcome(2, settings={"a.new": "1"}, overridden=[])]
    assert rows(*runs) == rows(*reversed(runs)) == {(): [1], ("a.new=1",): [0, 2]}


def test_a_row_is_not_named_by_a_key_that_another_row_predates():
    longer = outcome(1, settings={"train.epochs": "9", "a.new": "1"}, overridden=["train.epochs"])
    assert rows(outcome(0), longer) == {("train.epochs=8",): [0], ("train.epochs=9",): [1]}


def test_the_default_of_another_option_does_not_pool_an_old_run_with_a_changed_one():
    old = outcome(0, settings={"checks": "standard"})
    changed = outcome(1, settings={"checks": "standard", "checks.a.strict": "true"}, overridden=["checks.a.strict"])
    smoke = outcome(2, settings={"checks": "smoke", "checks.a.strict": "true"}, overridden=["checks"])
    assert sorted(rows(old, changed, smoke).values()) == [[0], [1], [2]]
