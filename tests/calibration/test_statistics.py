"""From errors to tolerances and judgements, without a framework."""

import numpy as np
import pytest
from scipy.stats import binomtest

from mpexp import MpexpError
from mpexp.calibration import findings
from mpexp.calibration.findings import recommend
from mpexp.calibration.result import Validation
from mpexp.calibration.tolerance import Tolerance, flake_rate_bound
from mpexp.calibration.trials import Plan
from mpexp.formats.floats import format_of


@pytest.mark.parametrize(("failures", "trials"), [(0, 1), (0, 3000), (11, 3000), (5, 5)])
def test_the_bound_is_clopper_pearson(failures, trials):
    expected = binomtest(failures, trials, alternative="less").proportion_ci(0.95, "exact").high
    assert flake_rate_bound(failures, trials) == pytest.approx(expected, rel=1e-6)


def test_one_in_a_thousand_takes_2995_clean_trials():
    assert flake_rate_bound(0, 2995) <= 1e-3 < flake_rate_bound(0, 2994)


def test_no_trial_both_sets_and_validates_nor_serves_two_seeds():
    plans = [Plan(3000, seed) for seed in (0, 1, 2**32 - 1)]
    seeds = [seed for plan in plans for seed in (*plan.setting_seeds(), *plan.validating_seeds())]
    assert len(seeds) == len(set(seeds)) == 3 * 4000


@pytest.mark.parametrize(
    "options", [{"trials": 0}, {"rtol": float("nan")}, {"atol": -1}, {"etol": 0.1}, {"replay": -1}]
)
def test_a_bad_plan_is_refused_by_its_key(options):
    with pytest.raises(MpexpError, match=f"^{next(iter(options))}="):
        Plan(**options)


@pytest.mark.parametrize(
    ("dtype", "errors", "sensitivities", "condition"),
    [
        ("bfloat16", [1, 2, 3], [3, 3, 3], "calibrated"),
        ("bfloat16", [1, 2, 170], [2, 3, 300], "ill-conditioned"),
        ("bfloat16", [200, 200, 200], [2, 3, 300], "inaccurate"),
        ("bfloat16", [9, 12, 20], [3, 4, 5], "calibrated"),
        ("bfloat16", [17, 18, 20], [3, 4, 5], "inaccurate"),
        ("bfloat16", [9, 12, 33], [3, 4, 5], "inaccurate"),
        ("float32", [900, 900, 2000], [3, 3, 3], "inaccurate"),
        ("float32", [1200, 1200, 2000], [900, 900, 900], "calibrated"),
        ("float16", [1, 1, np.inf], [1, 1, np.inf], "not finite"),
    ],
)
def test_only_an_explained_and_modest_error_gets_a_tolerance(dtype, errors, sensitivities, condition):
    quantity = recommend([10, 11, 12], np.array(errors, float), np.array(sensitivities, float), 0.5, format_of(dtype))
    assert quantity.condition == condition
    if condition == "calibrated":
        needed = 2 * max(errors) * format_of(dtype).roundoff
        assert needed <= quantity.tolerance.rtol <= 1.1 * needed
        assert needed / 2 <= quantity.tolerance.atol <= 1.1 * needed / 2
    else:
        assert quantity.tolerance is None


def test_a_longer_tail_gets_a_wider_margin():
    def roundoffs(errors):
        return recommend([0, 1, 2], np.array(errors), np.full(3, 6.0), 1.0, format_of("float32")).tolerance.rtol * 2**24

    margins = [roundoffs([0.0, median, 6.0]) / 6 for median in (6, 2, 0)]
    assert margins == pytest.approx([2, 3, 4], rel=0.1)


def validation(failed, caught, trials=3000):
    def excess(count):
        return np.where(np.arange(trials) < count, 2.0, 0.5)

    return Validation(
        np.arange(trials), {"output": excess(failed)}, {"gross": excess(trials), "subtle": excess(caught)}
    )


@pytest.mark.parametrize(
    ("given", "measured", "judgement"),
    [
        (validation(0, 3000), validation(0, 3000), "sound"),
        (validation(1, 3000), validation(0, 3000), "flaky"),
        (validation(0, 2000), validation(0, 3000), "too loose"),
        (validation(0, 0), validation(0, 0), "sound"),
        (validation(1, 30000, 30000), validation(0, 30000, 30000), "sound"),
    ],
)
def test_a_given_tolerance_is_judged_beside_the_measured_one(given, measured, judgement):
    assert findings.judge(Tolerance(1e-3, 1e-3), given, measured).judgement == judgement


def test_the_recommendation_fails_if_it_flakes_and_warns_if_too_few_trials_can_tell():
    cases = [validation(0, 0), validation(0, 0, trials=100), validation(1, 0)]
    assert [findings.flake_rate(case).status for case in cases] == ["pass", "warn", "fail"]


def test_a_share_is_never_rounded_up_to_every_trial():
    assert [findings.percent(share) for share in (1, 2999 / 3000, 1 / 3000, 0)] == ["100%", "99.9%", "0.0333%", "0%"]
