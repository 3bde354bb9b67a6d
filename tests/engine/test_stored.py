"""The judge and blame, on the stored observations of every fault case and of its healthy twin."""

import linecache
import random
from dataclasses import replace

import pytest

from mpexp import checks
from mpexp.auditing.attempts import Rules
from mpexp.checks.check import apply_checks
from tests.engine.stored import CASES, ROOT, builders, key, stored

FAULTY = [case for case in CASES if case["kind"] not in ("healthy", "unreached")]
HEALTHY = [key(case, builders(case)[-1]) for case in CASES]
EVERY = [key(case, builder) for case in CASES for builder in builders(case)]


def diagnosis(name, chosen=checks.STANDARD):
    return Rules(chosen).diagnose(stored()[name])


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case["name"])
def test_a_fault_fails_and_its_place_is_blamed_first(case):
    found = diagnosis(key(case, "build"))
    assert found.failed
    culprit = found.culprits[0]
    if "at" in case:
        file, _, line = culprit.source.rpartition(":")
        assert case["at"] in linecache.getline(str(ROOT / file), int(line))
    else:
        kind, _, name = culprit.where.rpartition("/")
        assert (kind if kind == "metric" else name) in (case["culprit"], *case["also_accept"])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes_and_nothing_is_blamed(name):
    found = diagnosis(name)
    assert (found.passed, found.culprits) == (True, ())


def test_removing_a_check_changes_no_other_finding():
    rng = random.Random(0)
    for name in EVERY:
        evidence, removed = stored()[name], rng.choice(checks.STANDARD)
        others = [check for check in checks.STANDARD if check is not removed]
        # A finding may hold NaN, which equals nothing, so their texts are compared.
        every, fewer = (set(map(repr, apply_checks(chosen, evidence))) for chosen in (checks.STANDARD, others))
        assert every - set(map(repr, removed(evidence))) == fewer, name


def test_blame_names_a_stage_also_without_the_check_that_judges_stages():
    others = [check for check in checks.STANDARD if not isinstance(check, checks.LayerError)]
    assert diagnosis("loan_table mixed_float16 build", others).culprits[0].where == "input"


@pytest.mark.parametrize(
    ("check", "tight"),
    [
        (checks.LayerError, {"limit": 0.01, "fail_limit": 0.02}),
        (checks.Predictions, {"limit": 1e-7}),
        (checks.Predictions, {"gross": 1e-7}),
        (checks.GradientScale, {"factor": 0.5}),
    ],
)
def test_a_tightened_limit_fails_what_the_default_passes(check, tight):
    evidence = stored()["two_heads mixed_bfloat16 build"]
    assert [one(evidence)[0].status for one in (check(), replace(check(), **tight))] == ["pass", "fail"]
