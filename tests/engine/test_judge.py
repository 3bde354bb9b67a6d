"""The judge and the floor, on plain numbers."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

from mpexp.engine import floor
from mpexp.engine.accounting import unaccounted, why_no_pass
from mpexp.engine.judge import GRADES, Limit, judge
from mpexp.engine.subject import Outline
from mpexp.evidence import Unexamined, Work
from mpexp.formats.finiteness import spoilt_weights
from mpexp.formats.floats import format_of
from mpexp.observations import Doubt, Kind, Place, Quantity
from tests.checks.evidence import evidence, run, seen

LIMIT = Limit(warn=0.01, fail=0.02, gross=0.5)
ERRORS = (0.0, 0.005, 0.015, 0.1, 0.7, math.inf)
FLOORS = (None, 0.0, 0.01, 0.3)


def grade(error, limit=LIMIT, **changes):
    return GRADES.index(judge(seen(Quantity.OUTPUT, error, **changes), limit).status)


@pytest.mark.parametrize(
    ("error", "changes", "status"),
    [
        (0.1, {"floor": 0.001}, "fail"),
        (0.1, {"floor": 0.1}, "warn"),
        (0.7, {"floor": 0.7}, "fail"),
        (0.7, {"unstable": True}, "pass"),
        (0.1, {"floor": None}, "fail"),
        (math.inf, {"floor": math.inf, "unstable": True}, "fail"),
        (math.nan, {}, "fail"),
        (math.inf, {"matters": False}, "pass"),
        (math.inf, {"doubt": Doubt.UNSETTLED}, "warn"),
    ],
)
def test_the_three_rules(error, changes, status):
    assert GRADES[grade(error, **changes)] == status


@pytest.mark.parametrize("floor_", FLOORS)
def test_a_larger_error_is_never_judged_more_mildly(floor_):
    grades = [grade(error, floor=floor_) for error in ERRORS]
    assert grades == sorted(grades) and (grades[0], grades[-1]) == (0, 2)


def test_a_tighter_limit_is_never_judged_more_mildly():
    tighter = Limit(0.001, 0.002, 0.05, floor_factor=2)
    changes = [grade(e, tighter, floor=f) - grade(e, floor=f) for e, f in itertools.product(ERRORS, FLOORS)]
    assert min(changes) == 0 < max(changes)


def test_jitters_stop_once_every_error_is_explained():
    drawn = []

    def draw(index, open_):
        drawn.append(open_.tolist())
        return np.array([0.1 * index, 1.0, 0.0])

    floors = floor.floors(np.array([0.7, 1.0, np.inf]), np.ones(3, bool), draw, most=12)
    assert floors == pytest.approx([0.2, 1.0, 0.0])
    assert drawn == [[True, True, False], [True, False, False], [True, False, False]]


def test_a_floor_that_was_not_measured_is_none_and_never_zero():
    assert floor.floors(np.array([0.1]), np.array([False]), pytest.fail, most=12) == [None]


def test_only_an_error_that_a_shake_moves_half_as_far_is_unstable():
    errors, moves = np.array([1.0, 1.0, np.inf]), np.array([0.5, 0.4, np.inf])
    assert floor.unstable(errors, np.ones(3, bool), lambda *_: moves, most=3).tolist() == [True, False, False]


def test_a_shake_leaves_flags_and_codes_as_they_are():
    values = np.array([0.5, 9999.0, 0.3], np.float32)
    shaken = floor.jittered_data({"x": values}, 4, format_of("float16"), 0)["x"]
    assert (shaken == values).tolist() == [True, True, False]


def test_an_infinity_is_spoilt_unless_it_is_meant_and_a_nan_always_is():
    weights = {"mask": np.array([-np.inf]), "sum": np.array([np.inf]), "best": np.array([np.nan]), "fine": np.ones(1)}
    assert spoilt_weights(weights, {"mask", "best"}) == ["sum", "best"]


def test_each_part_needs_an_observation_or_a_reason():
    outline = Outline("model", ("hidden", "spare"), ("hidden", "spare"), metrics=("auc", "recall"))
    baseline = run(final_state=run().final_state | {"hidden/mean": np.ones(1), "hidden/count": np.ones(1)})
    assert unaccounted(evidence(baseline=baseline), outline) == ["spare", "hidden/count", "metric/recall"]
    reasons = tuple(Unexamined(where, "Because.") for where in ("spare", "hidden/count", "metric/recall"))
    assert unaccounted(evidence(baseline=baseline, unexamined=reasons), outline) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"measurements": ()}, "No layer could be replayed"),
        ({"work": Work(100, 0, {}, is_unreached=True)}, "None of the model's work ran in float16"),
        ({"candidate": run(skipped=np.ones(40, bool))}, "skipped every step"),
    ],
)
def test_evidence_that_cannot_support_a_pass(changes, words):
    assert why_no_pass(evidence()) is None
    assert words in why_no_pass(evidence(**changes))


def test_the_engine_imports_no_keras():
    code = "import sys, mpexp.auditing.procedure; sys.exit('keras' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_metric_of_one_of_several_outputs_is_accounted_for_under_its_longer_name():
    metric = seen(Quantity.METRIC, 0.0, place=Place(Kind.METRIC, "metric/second_mae"))
    assert unaccounted(evidence(metric), Outline("model", ("hidden",), ("hidden",), metrics=("mae",))) == []
