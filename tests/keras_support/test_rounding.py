import gfloat
import numpy as np
import pytest
from keras import ops

from mpexp.formats.closeness import relative_error
from mpexp.formats.floats import format_of
from mpexp.formats.recipes import ELEMENTS, Rounding
from mpexp.keras_support.rounding import rounded, to_elements
from tests.keras_support.blocks import ORACLES, awkward, by_gfloat, ours

NVFP4 = Rounding("e2m1", 16, "e4m3")


@pytest.mark.parametrize("scale", ["floor", "ceil"])
@pytest.mark.parametrize("elements", ELEMENTS)
def test_blocks_equal_gfloats_bit_for_bit(elements, scale):
    rounding, values = Rounding(elements, 32, scale), awkward()
    np.testing.assert_array_equal(ours(values, rounding), by_gfloat(values, rounding))


@pytest.mark.parametrize(("columns", "block"), [(1, 32), (31, 32), (33, 32), (50, 16), (50, "axis"), (7, 1)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_ragged_sizes_along_either_axis(columns, block, axis):
    rounding, values = Rounding("e2m1", block, "floor"), awkward(columns)
    np.testing.assert_array_equal(ours(values, rounding, axis), by_gfloat(values, rounding, axis))


@pytest.mark.parametrize("elements", ELEMENTS)
def test_every_tie_goes_to_even_and_the_ends_saturate(elements):
    oracle = ORACLES[elements]
    held = np.unique([gfloat.decode_float(oracle, code).fval for code in range(2**oracle.k)])
    held = held[np.isfinite(held)]
    values = np.r_[held, (held[1:] + held[:-1]) / 2, 2 * held[-1], np.inf, -np.inf].astype(np.float32)
    found = ops.convert_to_numpy(to_elements(ops.convert_to_tensor(values), format_of(ELEMENTS[elements])))
    np.testing.assert_array_equal(found, gfloat.round_ndarray(oracle, values.astype(np.float64), sat=True))


def test_the_ocp_rule_clips_the_top_of_a_binade_and_rounding_up_does_not():
    values = np.linspace(0.88, 0.99, 32, dtype=np.float32)[None]
    assert set(ours(values, Rounding("e4m3", 32, "floor")).ravel()) == {0.875}
    assert ours(values, Rounding("e4m3", 32, "ceil")).max() == 1


@pytest.mark.parametrize("scale", ["floor", "ceil", "float32", "e4m3"])
@pytest.mark.parametrize("elements", ["e4m3", "e2m1"])
@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_never_hidden(broken, elements, scale):
    values = np.ones((2, 64), np.float32)
    values[0, 3] = broken
    found = ours(values, Rounding(elements, 32, scale))
    assert not np.isfinite(found[0, 3])
    assert np.isnan(found[0, :32]).all() or not np.isnan(broken)
    assert np.isfinite(found[1]).all() or scale == "e4m3"


@pytest.mark.parametrize("scale", ["floor", "ceil", "float32", "e4m3"])
def test_zeros_stay_zeros(scale):
    assert not ours(np.zeros((3, 40), np.float32), Rounding("e2m1", 16, scale)).any()


def test_nvfp4_equals_its_two_scales_in_gfloat():
    values = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    blocks = values.astype(np.float64).reshape(-1, 16)
    of_tensor = np.abs(blocks).max() / 2688
    scales = of_tensor * gfloat.round_ndarray(
        ORACLES["e4m3"], np.abs(blocks).max(1, keepdims=True) / 6 / of_tensor, sat=True
    )
    expected = scales * gfloat.round_ndarray(ORACLES["e2m1"], blocks / scales, sat=True)
    np.testing.assert_allclose(ours(values, NVFP4), expected.reshape(values.shape), rtol=1e-6)


@pytest.mark.parametrize(
    ("rounding", "error"),
    [(Rounding("e4m3", 32, "ceil"), 0.0265), (Rounding("e2m1", 32, "floor"), 0.115), (NVFP4, 0.095)],
)
def test_the_error_on_a_normal_tensor_is_the_known_one(rounding, error):
    values = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    assert relative_error(values, ours(values, rounding)) == pytest.approx(error, rel=0.02)


def test_square_blocks_commute_with_a_transpose():
    square, values = Rounding("e2m1", 16, "e4m3", square=True), awkward(40)[9:16]
    np.testing.assert_array_equal(ours(values, square, -1), ours(values.T.copy(), square, -1).T)
    assert not np.array_equal(ours(values, NVFP4, -1), ours(values.T.copy(), NVFP4, -1).T)


def test_stochastic_rounding_equals_gfloats_on_the_same_bits():
    rng = np.random.default_rng(0)
    values, bits = rng.integers(0, 6 * 1024, 4096) / 1024, rng.integers(0, 256, 4096)
    tensors = (ops.convert_to_tensor(one.astype(np.float32)) for one in (values, bits / 256))
    found = to_elements(next(tensors), format_of(ELEMENTS["e2m1"]), next(tensors))
    mode = gfloat.RoundMode.StochasticFastest
    expected = gfloat.round_ndarray(ORACLES["e2m1"], values, mode, sat=True, srbits=bits, srnumbits=8)
    np.testing.assert_array_equal(ops.convert_to_numpy(found), expected)


def test_stochastic_rounding_has_no_bias_and_its_draws_are_independent():
    row = np.r_[6, -0.1, 0.1, 2.3, -4.5, np.linspace(-5, 5, 27)].astype(np.float32)
    values, rounding = ops.convert_to_tensor(np.tile(row, (4096, 1))), Rounding("e2m1", 32, "floor", "stochastic")
    first, second = (ops.convert_to_numpy(rounded(values, rounding, -1, salt)) - row for salt in (0, 12345))
    # An error is at most a step of 2, so its deviation is at most 1, and that of the mean is 1/64.
    assert np.abs(first.mean(axis=0)).max() < 4 / 64
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
    assert abs(np.corrcoef(first[1:].ravel(), first[:-1].ravel())[0, 1]) < 0.02
    assert np.abs(ours(row[None], Rounding("e2m1", 32, "floor")) - row).max() >= 0.5
