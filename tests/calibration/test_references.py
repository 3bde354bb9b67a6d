"""The float64 references, against oracles that share no code with them or with Keras."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from scipy import ndimage, signal

from mpexp.calibration.differences import sampled_gradients
from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.trials import TrialBatch
from mpexp.formats.closeness import relative_error
from mpexp.formats.floats import format_of

VARIANTS = [
    *((name, {}) for name in OPERATORS if name != "custom"),
    ("gru", {"reset_after": False}),
    ("batch_norm", {"axis": 1, "shape": [3, 5, 4, 2]}),
    ("batch_norm", {"training": False}),
    ("masked_batch_norm", {"training": False}),
    ("layer_norm", {"shape": [2, 3, 8]}),
    ("dense", {"shape": [2, 3, 5]}),
    ("conv", {"strides": 2, "size": 4, "shape": [1, 7, 6, 2]}),
    ("conv", {"size": 1}),
    ("average_pool", {"padding": "valid"}),
    ("upsampling_conv", {"side": 5, "cells": 10}),
]
every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def trials_of(name, options, seeds=(0, 1)):
    return TrialBatch(OPERATORS[name](**options), format_of("float32"), seeds)


@every_variant
def test_each_gradient_is_the_slope_of_the_output(name, options):
    operator, trials, rng = OPERATORS[name](**options), trials_of(name, options), np.random.default_rng(0)
    gradients = {key.removeprefix("gradient/"): value for key, value in trials.reference.items() if key != "output"}
    assert set(gradients) == {key for key in operator.shapes() if not key.startswith("moving")}
    for key, gradient in gradients.items():
        # The ground row of a sparse input is zero, and stays so.
        direction = rng.normal(size=gradient.shape) * (trials.arrays[key] != 0)
        up, down = (
            operator.evaluate({**trials.arrays, key: trials.arrays[key] + h * direction})[0] for h in (1e-6, -1e-6)
        )
        assert np.vdot(up - down, trials.incoming) / 2e-6 == pytest.approx(np.vdot(gradient, direction), rel=1e-6)


@every_variant
def test_each_planted_bug_shows_where_it_is_planted(name, options):
    trials = trials_of(name, options)
    in_output, in_gradient = OPERATORS[name](**options).mutant_names()
    assert in_output and in_gradient
    for mutant in (*in_output, *in_gradient):
        wrong = trials.mutated(mutant, mutant in in_gradient)
        assert max(relative_error(np.asarray(trials.reference[key]), wrong[key]) for key in wrong) > 1e-5, mutant
    for mutant in in_gradient:
        assert relative_error(trials.reference["output"], trials.mutated(mutant, False)["output"]) < 1e-7


@every_variant
def test_a_trial_is_the_same_alone_and_among_others(name, options):
    alone, together = trials_of(name, options, [7]), trials_of(name, options, [5, 7, 9])
    for key, values in alone.reference.items():
        np.testing.assert_allclose(values[0], together.reference[key][1], rtol=1e-12, atol=1e-14)


def onnx_outputs(kind, feeds, **attributes):
    names = ["X", "W", "R", "B", "", *(key for key in feeds if key.startswith("initial"))]
    inputs = [helper.make_tensor_value_info(key, TensorProto.DOUBLE, None) for key in feeds]
    output = helper.make_tensor_value_info("Y", TensorProto.DOUBLE, None)
    graph = helper.make_graph([helper.make_node(kind, names, ["Y"], **attributes)], kind, inputs, [output])
    return ReferenceEvaluator(helper.make_model(graph)).run(None, feeds)[0][:, 0].swapaxes(0, 1)


@pytest.mark.parametrize(("name", "options"), [("gru", {}), ("gru", {"reset_after": False}), ("lstm", {})], ids=str)
def test_the_recurrent_references_match_onnx(name, options):
    trials = trials_of(name, {**options, "shape": [3, 6, 5], "units": 4}, range(5))
    # ONNX orders an LSTM's gates input, output, forget, candidate.
    columns = np.arange(16).reshape(4, 4)[[0, 3, 1, 2]].ravel() if name == "lstm" else np.arange(12)
    attributes = {"linear_before_reset": int(options.get("reset_after", True))} if name == "gru" else {}
    for index, ours in enumerate(trials.reference["output"]):
        one = {key: values[index] for key, values in trials.arrays.items()}
        biases = one["bias"] if one["bias"].ndim == 2 else np.stack([one["bias"], 0 * one["bias"]])
        feeds = {
            "X": one["x"].swapaxes(0, 1),
            "W": one["kernel"][:, columns].T[None],
            "R": one["recurrent_kernel"][:, columns].T[None],
            "B": biases[:, columns].reshape(1, -1),
            "initial_h": one["state"][None],
            **({"initial_c": one["cell"][None]} if name == "lstm" else {}),
        }
        np.testing.assert_allclose(ours, onnx_outputs(name.upper(), feeds, hidden_size=4, **attributes), atol=1e-13)


def test_the_convolution_matches_scipy():
    trials = trials_of("conv", {"filters": 1, "padding": "valid", "strides": 2})
    x, kernel, bias = (trials.arrays[key][1] for key in ("x", "kernel", "bias"))
    expected = signal.correlate(x, kernel[None, ..., 0], "valid", "direct")[:, ::2, ::2] + bias
    np.testing.assert_allclose(trials.reference["output"][1], expected, atol=1e-13)


def test_the_submanifold_convolution_matches_a_dense_one():
    trials = trials_of("submanifold_conv", {"channels": 1, "filters": 1})
    cells, grid = tuple(trials.arrays["cells"][1].T), np.zeros((6, 6, 6))
    grid[cells] = trials.arrays["x"][1, 1:, 0]
    expected = ndimage.correlate(grid, trials.arrays["kernel"][1].reshape(3, 3, 3), mode="constant")[cells]
    np.testing.assert_allclose(trials.reference["output"][1, :, 0], [0, *expected], atol=1e-13)


def test_a_tie_for_the_maximum_leaves_only_those_gradients_open():
    operator = OPERATORS["max_pool"](shape=[1, 2, 4, 1], size=2)
    output, pullback = operator.evaluate({"x": np.array([[3.0, 1, 5, 2], [0, 3, 2, 4]]).reshape(1, 1, 2, 4, 1)})
    assert pullback(np.ones_like(output))["x"].ravel().tolist() == [None, 0, 1, 0, 0, None, 0, 0]


def test_differences_are_exact_where_smooth_and_masked_at_kinks_or_in_float32():
    def slopes(function, x):
        arrays, rng = {"x": np.array(x)}, np.random.default_rng(0)
        return sampled_gradients(lambda one: function(one["x"]), arrays, ["x"], np.ones(len(x)), rng)["x"]

    assert slopes(np.sin, [0.0, 1.0, -2.0]).tolist() == pytest.approx(np.cos([0, 1, -2]), rel=1e-9)
    assert slopes(np.abs, [0.0, 1e-7, -2.0]).tolist() == [None, None, pytest.approx(-1)]
    assert slopes(lambda x: np.sin(x).astype("float32").astype(float), [0.31, 1.1, -2.3]).count() == 0
