import numpy as np
import pytest

from mpexp.errors import DataError
from mpexp.training import learning_rates


def rates(schedule, steps):
    return np.array([float(schedule(step)) for step in range(steps)])


@pytest.mark.parametrize("steps", [40, 200])
def test_cosine_rises_to_the_peak_and_falls_to_its_floor_over_any_length(steps):
    rising = steps // 10
    falling = 0.02 + 0.18 * (1 + np.cos(np.pi * np.arange(steps - rising) / (steps - rising))) / 2
    expected = np.r_[0.2 * np.arange(1, rising + 1) / (rising + 1), falling]
    np.testing.assert_allclose(rates(learning_rates.cosine(0.2, steps, warmup=0.1, floor=0.1), steps), expected, 1e-5)


def test_a_run_too_short_to_warm_up_starts_at_the_peak():
    assert rates(learning_rates.cosine(0.2, 1, warmup=0.9), 1) == pytest.approx([0.2])


def test_step_drops_at_each_milestone():
    np.testing.assert_allclose(rates(learning_rates.step(1.0, 8), 8), [1] * 4 + [0.1] * 2 + [0.01] * 2, 1e-6)


def test_a_schedule_needs_the_length():
    with pytest.raises(DataError, match="steps_per_epoch"):
        learning_rates.cosine(0.1, None)
