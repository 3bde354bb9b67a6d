import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from mpexp import MpexpError
from mpexp.testing import assert_close


def passes(*sides, **tolerance):
    try:
        assert_close(*sides, **tolerance)
    except AssertionError:
        return False
    return True


def message(*sides, **tolerance):
    with pytest.raises(AssertionError) as caught:
        assert_close(*sides, **tolerance)
    return str(caught.value)


def test_it_agrees_with_numpy_on_finite_values():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        reference, noise = rng.normal(size=(2, 4))
        rtol, atol = 10 ** rng.uniform(-3, -1, 2) * rng.integers(0, 2, 2)
        verdicts.append(passes(reference + 0.01 * noise, reference, rtol=rtol, atol=atol))
        assert verdicts[-1] == np.allclose(reference + 0.01 * noise, reference, rtol, atol)
    assert 30 < sum(verdicts) < 270


@pytest.mark.parametrize(("wrong", "etol", "expected"), [(29, 0.29, True), (30, 0.29, False), (1, 0.009, False)])
def test_etol_forgives_exactly_its_share(wrong, etol, expected):
    assert passes(np.arange(100) < wrong, np.zeros(100), rtol=0, atol=0.5, etol=etol) == expected


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (np.inf, 1), (1, np.inf), (-np.inf, np.inf)],
)
def test_no_tolerance_forgives_a_nan_or_an_unmatched_infinity(candidate, reference):
    assert "no tolerance forgives" in message([candidate, *[0] * 9], [reference, *[0] * 9], rtol=9, atol=9, etol=0.9)


def test_equal_values_pass_the_tightest_tolerance():
    assert passes([0, np.inf, 1.5], np.array([0, np.inf, 1.5], ml_dtypes.bfloat16), rtol=0, atol=0)
    assert passes(2.0, 2, rtol=0, atol=0) and not passes(2.5, 2, rtol=0, atol=0)


def test_the_difference_is_taken_in_float64():
    assert passes(np.float16([6e4]), np.float16([-6e4]), rtol=2, atol=0)
    assert not passes(np.uint8([0]), np.uint8([255]), rtol=0, atol=2)


@pytest.mark.parametrize("axis", [1, 3])
def test_the_report_lists_the_ten_worst_and_their_channel(axis):
    reference = np.zeros((3, 5, 4, 6))
    candidate = reference.copy()
    channel = np.moveaxis(candidate, axis, 0)[2]
    channel += np.arange(channel.size).reshape(channel.shape)
    _, cluster, _, *rows = message(candidate, reference, rtol=0, atol=0.5).splitlines()
    assert cluster == f"{channel.size - 1} of them are in channel 2 of axis {axis}."
    assert [float(row.split()[-2]) for row in rows] == list(range(channel.size - 1, channel.size - 11, -1))
    assert rows[0].strip().startswith(str([2, 2, 3, 5] if axis == 1 else [2, 4, 3, 2]))


def test_scattered_or_few_mismatches_name_no_channel():
    noise = np.random.default_rng(0).normal(size=(50, 2))
    assert "channel" not in message(noise, 0 * noise, rtol=0, atol=1)
    assert "channel" not in message([[0, 1], [0, 1]], np.zeros((2, 2)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("candidate", "reference", "words"),
    [
        (np.ones((3, 1)), np.ones(3), "has shape (3, 1)"),
        ([], [], "nothing was compared"),
        ({"a": 1}, {"b": 1}, "the members ['a']"),
        ([np.ones(2)], [np.ones(2), np.ones(3)], "the members [0]"),
        ({"a": [np.ones(2), np.ones(3)]}, {"a": [np.ones(2), np.zeros(3)]}, "candidate['a'][1]: 3 of 3"),
        (np.array([1j]), np.array([2j]), "real numbers"),
        (None, None, "real numbers"),
    ],
)
def test_what_cannot_be_compared_fails(candidate, reference, words):
    assert words in message(candidate, reference, rtol=0.1, atol=0.1)


@pytest.mark.parametrize("bad", [{"rtol": np.nan}, {"atol": np.inf}, {"etol": 1}, {"channel_axis": 2}])
def test_a_tolerance_that_nothing_could_fail_is_refused(bad):
    with pytest.raises(MpexpError, match=next(iter(bad))):
        assert_close(np.ones((2, 2)), np.ones((2, 2)), **{"rtol": 0, "atol": 0, **bad})


def test_importing_it_loads_no_framework():
    heavy = {"keras", "tensorflow", "jax", "torch", "hydra", "omegaconf", "mlflow"}
    code = f"import sys, mpexp.testing; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
