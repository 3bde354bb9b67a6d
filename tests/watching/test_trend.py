import numpy as np
import pytest

from mpexp.watching.trend import Trend

LIMIT, RUNS = 65504.0, 20


def first_warnings(magnitudes, noise):
    """For each of `RUNS` noisy copies: the step of the warning, the step that it expects, and that of the overflow."""
    levels = np.log2(magnitudes / LIMIT)[:, None] + np.random.default_rng(0).normal(0, noise, (len(magnitudes), RUNS))
    warned, expected, trend = np.full(RUNS, np.inf), np.full(RUNS, np.inf), Trend()
    for step, row in enumerate(levels):
        if (left := trend.add(row)) is not None:
            new = (left < np.inf) & (warned == np.inf)
            warned[new], expected[new] = step, step + left[new]
    return warned, expected, np.where((levels >= 0).any(axis=0), (levels >= 0).argmax(axis=0), np.inf)


def steps(count):
    return np.arange(1.0, count + 1)


GROWING = {
    "a quarter of a bit a step": 2 ** (steps(70) / 4),
    "a bit in 100 steps": 2 ** (steps(1700) / 100),
    "linear": 100 * steps(700),
    "linear and slow": 20 * steps(3400),
    "quadratic": steps(300) ** 2,
    "after a long plateau": 50 * 2 ** ((steps(1300) - 1000).clip(0) / 25),
}
HEALTHY = {
    "steady and close": np.full(2000, 40_000.0),
    "levels off": 16_000 * np.tanh(steps(2000) / 300),
    "stops at once": np.minimum(30 * steps(1000), 4000),
    "a square root": 300 * np.sqrt(steps(3000)),
    "sorted data": 20_000 * 2 ** (-np.minimum(-steps(3000) % 500, 500) / 500),
    "one jump": np.where(steps(1000) < 500, 100.0, 30_000.0),
    "falling": 50_000 * 2 ** (-steps(500) / 100),
}


@pytest.mark.parametrize("noise", [0.0, 0.05])
@pytest.mark.parametrize("name", GROWING)
def test_growth_is_foreseen_20_steps_ahead_and_dated(name, noise):
    warned, expected, overflow = first_warnings(GROWING[name], noise)
    assert (warned <= overflow - 20).all()
    # Noise makes a slow climb touch the limit early, by chance.
    assert expected == pytest.approx(overflow, rel=0.15 if noise else 0.06)


@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_run_that_stays_under_the_limit_is_quiet(name, noise):
    warned, _, overflow = first_warnings(HEALTHY[name], noise)
    assert np.isinf(overflow).all()
    assert np.isinf(warned).all()


def test_steps_without_a_value_neither_warn_nor_blind_it():
    magnitudes = 2 ** (steps(900) / 50)
    magnitudes[100:110] = np.nan
    warned, _, overflow = first_warnings(magnitudes, 0.0)
    assert ((warned > 400) & (warned <= overflow - 20)).all()
