import math

import numpy as np
import pytest
from scipy import stats

from mpexp.sweeps.statistics import estimate, log_ratios, seeds_needed

MARGIN = 0.05
AT_MARGIN = math.log1p(MARGIN)


def share(verdict, mean, spread, seeds, trials):
    draws = np.random.default_rng(0).normal(mean, spread, (trials, seeds))
    return np.mean([estimate(row, MARGIN).verdict == verdict for row in draws])


@pytest.mark.parametrize("seeds", [2, 3, 10, 40])
def test_the_interval_is_scipys(seeds):
    values = np.random.default_rng(seeds).normal(0.02, 0.05, seeds)
    result = estimate(values, MARGIN)
    assert result.interval == pytest.approx(np.exp(stats.ttest_1samp(values, 0).confidence_interval(0.9)), rel=1e-12)
    assert result.ratio == pytest.approx(stats.gmean(np.exp(values)), rel=1e-12)


def test_the_verdict_is_scipys_pair_of_one_sided_tests():
    seen = set()
    for values in np.random.default_rng(1).normal(AT_MARGIN, 0.05, (300, 4)):
        below, above = (stats.ttest_1samp(values, AT_MARGIN, alternative=side).pvalue for side in ("less", "greater"))
        expected = "pass" if below < 0.05 else "fail" if above < 0.05 else "inconclusive"
        assert estimate(values, MARGIN).verdict == expected
        seen.add(expected)
    assert len(seen) == 3


@pytest.mark.parametrize("verdict", ["pass", "fail"])
@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_a_policy_exactly_at_the_margin_gets_either_verdict_one_time_in_twenty(seeds, verdict):
    # Three standard errors of a 5% share over 5,000 trials.
    assert share(verdict, AT_MARGIN, 0.03, seeds, 5000) == pytest.approx(0.05, abs=0.0093)


@pytest.mark.parametrize(("distance", "pairs"), [(0.5, 27), (1, 8), (2, 4)])
def test_the_seeds_needed_do_settle_it_four_times_in_five(distance, pairs):
    assert seeds_needed(distance, 1) == pairs
    assert share("pass", 0, AT_MARGIN / distance, pairs, 2000) > 0.78


def test_inconclusive_asks_for_more_seeds_than_it_has():
    result = estimate([0.0, 0.06, 0.03], MARGIN)
    assert result.verdict == "inconclusive"
    assert result.seeds_needed > 3


def test_no_number_of_seeds_settles_an_estimate_on_the_margin():
    assert estimate([AT_MARGIN - 0.01, AT_MARGIN + 0.01], MARGIN).seeds_needed is None


def test_one_seed_never_passes():
    assert estimate([0.0], MARGIN).verdict == "inconclusive"


@pytest.mark.parametrize("loss", [math.nan, math.inf, -math.inf])
def test_a_non_finite_loss_fails_and_is_not_dropped(loss):
    assert estimate(log_ratios([1] * 4, [1, 1, 1, loss], [2] * 4), MARGIN).verdict == "fail"


def test_losses_that_both_reached_zero_are_equal():
    assert log_ratios([0, 1e-9], [1e-6, 0], [2.3, 2.3]).tolist() == [0, 0]


@pytest.mark.parametrize(("initial", "final"), [(1e-7, 1e-9), (1e9, 0.01)])
def test_the_floor_hides_no_difference_at_any_scale(initial, final):
    assert log_ratios([final], [3 * final], [initial]) == pytest.approx([math.log(3)])


def test_a_negative_loss_is_worse_when_higher():
    worse, better = log_ratios([-2, -2], [-1, -2.5], [0, 0])
    assert worse == pytest.approx(math.log(1.5))
    assert better < 0


def test_a_loss_that_crosses_zero_is_measured_against_its_fall():
    assert np.abs(log_ratios([1e-3, -1e-3], [-1e-3, 1e-3], [2, 2])).max() < 0.002
