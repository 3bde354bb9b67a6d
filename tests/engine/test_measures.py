import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpexp.engine import measures
from mpexp.formats.closeness import relative_error
from mpexp.formats.floats import HALF, format_of

FLOAT16 = format_of("float16")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(1e-3, 6e4), min_size=1), st.sampled_from(HALF))
def test_one_rounding_is_within_one_roundoff(values, name):
    values = np.array(values)
    assert relative_error(values, format_of(name).round(values)) <= format_of(name).roundoff


def test_only_the_candidates_own_non_finite_values_count():
    assert relative_error(np.array([1.0, 2]), np.array([1, np.nan])) == math.inf
    assert relative_error(np.array([2, np.inf]), np.array([3, np.nan])) == 0.5
    assert relative_error(np.zeros(2), np.ones(2)) == 1


def test_lost_share_agrees_with_a_real_cast():
    gradient = np.random.default_rng(0).lognormal(-21, 1, 1000)
    expected = gradient[(gradient * 16).astype(np.float16) == 0].sum() / gradient.sum()
    assert 0.1 < expected == pytest.approx(measures.lost_share(gradient, 16, FLOAT16))


def test_the_worst_channel():
    reference = np.ones((4, 5))
    assert measures.worst_channel(reference, reference + 0.25 * np.eye(5)[3]) == (3, 0.25)
