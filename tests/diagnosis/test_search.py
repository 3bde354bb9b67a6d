"""The search, against trials whose truth is known."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpexp.diagnosis.repair import find_repair
from mpexp.diagnosis.search import fewest, locate_by_pins
from mpexp.diagnosis.trials import Diagnosis, SearchEnded
from mpexp.evidence import LayerDtypes, Replay
from mpexp.pins import covered_by
from mpexp.report import Culprit, Finding
from tests.checks.evidence import evidence

PATHS = ("a", "block", "block/b", "block/c", "d", "e", "f")
COSTS = {"block/c": 3.0, "e": 2.0}
SUBJECT = SimpleNamespace(read_by_crash=lambda policy: [])


class Trials:
    """It fails until the `needed` layers are pinned, and blames the first of those that is also `blamed`."""

    def __init__(self, needed, blamed=(), can_screen=True, allowed=1000):
        self.needed, self.blamed, self.can_screen, self.allowed = needed, blamed, can_screen, allowed
        self.audits = set()

    def first(self):
        return self._diagnosis(evidence().policy, False)

    def screen(self, policy):
        self._spend()
        return self._diagnosis(policy, True)

    def audit(self, policy):
        return self.screen(policy) if not self.screen(policy).harmless else self.confirm(policy)

    def confirm(self, policy):
        self.audits.add(policy)
        return self._diagnosis(policy, False)

    def _spend(self):
        self.allowed -= 1
        if self.allowed < 0:
            raise SearchEnded("Time is up.")

    def _diagnosis(self, policy, is_screening):
        wide = covered_by(policy.keep_float32, dict.fromkeys(PATHS, "Layer"))
        dtypes = [
            LayerDtypes(path, "Layer", "float32" if path in wide else "float16", None, "float16", path != "block")
            for path in PATHS
        ]
        replays = tuple(Replay(path, 1, None, None, 1, 1, 0, cost=COSTS.get(path, 0.0)) for path in PATHS)
        seen = replace(
            evidence(), policy=policy, paths=PATHS, dtypes=tuple(dtypes), replays=replays, measurements=replays
        )
        missing = [path for path in self.needed if path not in wide and (self.can_screen or not is_screening)]
        culprits = [Culprit(path, "overflow", "It overflows.") for path in missing if path in self.blamed]
        findings = (Finding("loss_curve", "fail" if missing else "pass", ""),)
        fallback = [Culprit("train_step", "underflow", "It fades.")] if missing else []
        return Diagnosis(seen, findings, tuple(culprits[:1] or fallback), is_screening=is_screening)


def outcome_of(trials):
    return find_repair(trials.first(), trials, SUBJECT)


@given(st.lists(st.integers(0, 19), min_size=1, max_size=5, unique=True))
@settings(derandomize=True, max_examples=50)
def test_fewest_keeps_exactly_what_is_needed(numbers):
    needed = {str(number) for number in numbers}
    assert set(fewest(list(map(str, range(20))), lambda pins: needed <= set(pins))) == needed


@pytest.mark.parametrize("can_screen", [True, False])
@pytest.mark.parametrize("needed", [["block/c"], ["a", "f"], ["block/b", "e"], ["block"]])
def test_the_pins_are_the_smallest_wherever_they_lie(needed, can_screen):
    repair = outcome_of(Trials(needed, can_screen=can_screen)).repair
    assert (sorted(repair.keep_float32), repair.verified) == (needed, True)


@pytest.mark.parametrize("trials", [Trials(["a", "f"]), Trials(["block/c"], can_screen=False)])
def test_one_audit_is_enough_where_screenings_or_the_ranking_find_the_pins(trials):
    assert outcome_of(trials).repair.verified
    assert len(trials.audits) == 1


def test_a_fault_behind_another_is_reported_with_its_reason():
    outcome = outcome_of(Trials(["a", "e"], blamed=["a", "e"]))
    (second,) = outcome.further_culprits
    assert (second.where, second.message) == ("e", "This shows once the pins cover a. It overflows.")


def test_harm_that_no_replay_shows_is_placed_by_pinning_and_given_no_cause():
    trials = Trials(["e"])
    (culprit,) = locate_by_pins(trials.first(), trials, SUBJECT).culprits
    assert (culprit.where, culprit.cause) == ("e", "cause not found")


def test_a_harm_that_no_pin_removes_is_said_to_be_so():
    repair = outcome_of(Trials(["elsewhere"])).repair
    assert (repair.verified, repair.advice[0]) == (False, "The audit also fails with every layer pinned.")


def test_one_confirmation_is_allowed_without_any_time():
    repair = outcome_of(Trials(["d"], blamed=["d"], allowed=0)).repair
    assert (repair.keep_float32, repair.verified, repair.advice[-1]) == (("d",), True, "# Time is up.")


def test_a_search_that_is_cut_short_reports_what_it_has():
    outcome = outcome_of(Trials(["a", "e", "f"], blamed=["a", "e", "f"], allowed=1))
    assert [culprit.where for culprit in outcome.further_culprits] == ["e", "f"]
    assert outcome.repair.advice[:2] == ("# Time is up.", "With a, e in float32 the audit still fails.")


def test_dear_trials_stop_early_where_the_harm_is_spread_out():
    tried = []
    pins = fewest(list(map(str, range(64))), lambda pins: tried.append(pins) or len(pins) >= 56, is_dear=True)
    assert (len(pins), len(tried)) == (64, 6)
