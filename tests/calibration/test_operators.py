"""Keras's layers and mpexp's own, against the references."""

import keras
import pytest

from mpexp import MpexpError, backend
from mpexp.calibration.accumulation import accumulation_errors
from mpexp.calibration.operators import OPERATORS
from mpexp.testing import calibrate

BUILT_IN = [name for name in OPERATORS if name != "custom"]
QUICK = ("masked_batch_norm", "max_pool")


def checks(result, status):
    return {finding.check for finding in result.findings if finding.status == status}


def test_the_gru_gets_a_tight_tolerance_that_does_not_flake_and_catches_every_bug():
    result = calibrate("gru", "float32", trials=3000)
    assert result.passed, result
    assert len(result.tolerances) == 6
    assert all(max(tolerance.rtol, tolerance.atol) <= 1e-5 for tolerance in result.tolerances.values())
    assert result.flake_rate_bound <= 1e-3
    assert list(result.mutants.values()) == [1.0] * 7


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK)) for name in BUILT_IN]
)
def test_every_operator_calibrates_in_half_precision_after_its_float32_control(name):
    policy = "mixed_bfloat16" if BUILT_IN.index(name) % 2 else "mixed_float16"
    result = calibrate(name, policy, trials=150)
    assert result.passed, result
    assert result.tolerances.keys() == result.quantities.keys() > {"output"}
    assert sum(share == 1 for share in result.mutants.values()) >= 2
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.exhaustive
def test_the_long_tail_of_a_healthy_lstm_in_bfloat16_is_no_fault():
    result = calibrate("lstm", "mixed_bfloat16", trials=3000)
    assert result.passed, result
    assert len(result.tolerances) == 7 and result.flake_rate_bound <= 1e-3


def test_a_tolerance_is_flaky_then_sound_then_too_loose_as_it_grows():
    given = [
        calibrate("tanh", "float32", trials=20, rtol=size, atol=size, gradients=False) for size in (1e-9, 1e-5, 0.1)
    ]
    assert [(one.given.judgement, one.passed) for one in given] == [
        ("flaky", False),
        ("sound", True),
        ("too loose", False),
    ]
    assert given[2].given.missed == ("rational_approximation",)
    (failure,) = given[0].failures
    again = calibrate("tanh", "float32", trials=20, rtol=1e-9, atol=1e-9, gradients=False, replay=failure.seed)
    assert (again.trials, again.failures, len(failure.mismatch.worst)) == (1, (failure,), 10)
    worst = failure.mismatch.worst[0]
    assert again.replayed["candidate/output"][worst.index] == worst.candidate


@pytest.mark.parametrize("rounded", [True, False])
def test_a_large_mean_makes_a_normalisation_ill_conditioned(rounded):
    options = {"inputs": {"x": ("normal", 1000, 1)}, "round_inputs": rounded, "gradients": False}
    result = calibrate("layer_norm", "mixed_float16", trials=20, **options)
    assert "conditioning" in checks(result, "warn" if rounded else "fail"), result
    assert (result.tolerance is None) == (not rounded)


def test_an_overflow_fails_and_gets_no_tolerance():
    result = calibrate("square", "float16", trials=20, inputs={"x": ("normal", 0, 200)})
    assert (result.verdict, result.tolerance, result.quantities["output"].condition) == ("fail", None, "not finite")
    assert result.failures[0].mismatch.not_finite > 0


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("grue", {}, "Choose from: abs, add"),
        ("gru", {"unit": 3}, "unit is not an option of gru"),
        ("gru", {"shape": [2, 3]}, r"Give \[batch, steps, features\]"),
        ("gru", {"inputs": {"y": ("normal", 0, 1)}}, "operator.inputs.y is not an input"),
        ("gru", {"inputs": {"x": ("uniform", 1, 0)}}, r"\[uniform, low, high\]"),
        ("gru", {"reference": abs}, "has its own reference"),
        ("sqrt", {"inputs": {"x": ("normal", 0, 1)}}, "Even in float64, the output is not finite"),
        ("max_pool", {"inputs": {"x": ("uniform", 1, 1)}}, "leave the gradient/x undefined"),
        ("abs", {"inputs": {"x": ("normal", 0, 1e6)}}, "float16 ends at 65504"),
    ],
)
def test_bad_options_name_the_way_out(name, options, words):
    with pytest.raises(MpexpError, match=words):
        calibrate(name, trials=1, **options)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX runs XLA's kernels in every mode")
@pytest.mark.parametrize("execution", ["graph", pytest.param("eager", marks=pytest.mark.exhaustive)])
def test_a_long_sum_in_half_precision_is_refused_a_tolerance(execution):
    result = calibrate(
        "dense", "mixed_bfloat16", trials=20, shape=[4096, 2], units=4, execution=execution, device="cpu"
    )
    assert result.execution == execution
    assert result.quantities.keys() - result.tolerances.keys() == {"gradient/bias"}, result


def test_the_table_finds_the_half_precision_accumulators_of_a_cpu():
    errors = accumulation_errors("bfloat16", backend.select_device("cpu"))
    assert None not in [error for modes in errors.values() for error in modes.values()]
    assert all(error < 2 for error in errors["matmul"].values())
    assert all((error > 100) == (keras.backend.backend() != "torch") for error in errors["segment_sum"].values())
    if keras.backend.backend() == "tensorflow":
        assert errors["bias_gradient"]["xla"] < 2 < 100 < errors["bias_gradient"]["graph"]
