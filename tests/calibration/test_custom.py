"""Users' own layers: healthy ones pass, and each planted fault is refused a tolerance."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import erf

from mpexp import MpexpError
from mpexp.calibration.operators.recurrent import Gru
from mpexp.testing import calibrate


def run(build, policy="float32", **options):
    return calibrate(build, policy, **{"trials": 20, "shape": [4, 6], **options})


def conditions(result):
    return {name: quantity.condition for name, quantity in result.quantities.items()}


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def test_a_layer_with_kinks_passes_against_a_numpy_reference_and_the_users_mutant_is_caught():
    def no_bias(x, kernel, bias):
        return np.maximum(x @ kernel, 0)

    result = run(
        lambda: layers.Dense(5, activation="relu"),
        reference=lambda x, kernel, bias: np.maximum(x @ kernel + bias, 0),
        mutants=[no_bias],
    )
    assert result.passed, result
    assert set(result.tolerances) == {"output", "gradient/x", "gradient/kernel", "gradient/bias"}
    assert all(tolerance.rtol < 1e-5 for tolerance in result.tolerances.values())
    assert result.mutants["no_bias"] == result.mutants["gradient_halved"] == 1


def test_without_a_reference_the_layer_is_judged_by_itself_in_float64():
    def build():
        return keras.Sequential([layers.Dense(5, name="first"), layers.BatchNormalization(name="norm")])

    result = run(build, training=True, shape=[16, 6], inputs={"first/kernel": ("uniform", -1, 1)})
    assert result.passed, result
    # A reference that was float32 in secret would show no error. The first bias has no gradient, only rounding.
    assert result.quantities["output"].error > 0.5
    assert "gradient/first/bias" in result.tolerances


def test_a_layer_that_names_its_own_half_precision_is_widened_for_the_control():
    result = run(lambda: layers.Dense(3, dtype="mixed_bfloat16"), "mixed_bfloat16", reference=lambda x, w, b: x @ w + b)
    assert set(conditions(result).values()) == {"calibrated"}


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_wrong_formula_is_refused_even_where_half_precision_would_hide_it(policy):
    result = run(lambda: layers.Lambda(lambda x: ops.gelu(x, approximate=True)), policy, reference=gelu, rtol=0.1)
    assert (result.passed, result.tolerance, result.given) == (False, None, None)
    assert (result.quantities["output"].condition, result.failures[0].dtype) == ("inaccurate", "float32")


@ops.custom_gradient
def square_with_half_its_gradient(x):
    return x * x, lambda *incoming, upstream=None: (incoming[0] if upstream is None else upstream) * x


def test_a_wrong_gradient_fails_against_a_reference_and_is_flagged_without_one():
    def build():
        return layers.Activation(square_with_half_its_gradient)

    assert conditions(run(build, reference=np.square)) == {"output": "calibrated", "gradient/x": "inaccurate"}
    assert "the gradient of x is not the slope" in repr(run(build))


def test_a_cancellation_inside_the_layer_is_the_layers_fault():
    result = run(
        lambda: layers.Activation(lambda x: ops.log(ops.exp(x / 256)) * 256), "mixed_bfloat16", gradients=False
    )
    assert conditions(result) == {"output": "inaccurate"}


@pytest.mark.exhaustive
def test_integer_and_several_inputs():
    def build():
        ids, x = keras.Input((), dtype="int32"), keras.Input((3,))
        return keras.Model([ids, x], layers.Multiply()([layers.Embedding(4, 3, name="table")(ids), x]))

    options = {"shape": [[9], [9, 3]], "inputs": {"x": ("integers", 0, 4)}}
    result = run(build, "mixed_float16", reference=lambda ids, x, table: table[ids] * x, **options)
    assert result.passed, result
    assert set(result.tolerances) == {"output", "gradient/x2", "gradient/table/embeddings"}


class Energy(layers.Layer):
    """A scalar weight, an integer weight and a scalar output."""

    def build(self, shape):
        self.gain = self.add_weight((), "ones", name="gain")
        self.picks = self.add_weight((2,), keras.initializers.Constant(299), "int32", trainable=False, name="picks")

    def call(self, x):
        return ops.sum(ops.square(ops.take(x, self.picks, axis=1))) * self.gain


@pytest.mark.parametrize("reference", [None, lambda x, gain, picks: np.sum(x[:, picks] ** 2) * gain])
@pytest.mark.exhaustive
def test_scalars_and_integer_weights(reference):
    result = run(Energy, "mixed_bfloat16", shape=[4, 300], reference=reference)
    assert result.passed, result
    assert set(result.tolerances) == {"output", "gradient/x", "gradient/gain"}


class Picky(layers.Layer):
    def __init__(self, dtypes):
        super().__init__()
        self.dtypes = dtypes

    def call(self, x):
        if self.compute_dtype not in self.dtypes:
            raise TypeError("no such kernel")
        return x


def test_a_crash_under_the_policy_fails_and_one_in_float32_cannot_run():
    result = run(lambda: Picky(["float32"]), "mixed_float16", reference=lambda x: x, gradients=False)
    assert result.verdict == "fail" and "no such kernel" in repr(result)
    with pytest.raises(MpexpError, match="even in float32"):
        run(lambda: Picky([]), "mixed_float16", reference=lambda x: x)


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (layers.ReLU(), {}, "but got a ReLU"),
        (lambda: None, {}, "not a Keras layer"),
        (
            lambda: layers.Dense(2),
            {"reference": np.tanh, "inputs": {"gain": ("normal", 0, 1)}},
            "from: kernel, bias, x",
        ),
        (lambda: layers.Dense(2), {"reference": lambda x: x}, r"\(x, kernel, bias\) raised TypeError"),
        (layers.ReLU, {"reference": lambda x: x[:1]}, r"returned shape \(1, 6\)"),
        (layers.ReLU, {"reference": lambda x: np.maximum(x, 0).astype("float32")}, "Keep it in float64"),
        (lambda: layers.Dropout(0.5), {"training": True}, "Two calls"),
        (lambda: layers.Activation(lambda x: ops.sin(ops.cast(x, "float32"))), {}, "cannot judge itself"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_the_way_out(build, options, words):
    with pytest.raises(MpexpError, match=words):
        run(build, **options)


class UnsquashedReset(layers.GRUCell):
    """TVM's bug, in a real layer."""

    def call(self, x, states, training=False):
        (state,), split = states, 2 * self.units
        projected = ops.matmul(x, self.kernel) + self.bias
        update, reset = ops.split(projected[:, :split] + ops.matmul(state, self.recurrent_kernel[:, :split]), 2, -1)
        candidate = ops.tanh(projected[:, split:] + ops.matmul(reset * state, self.recurrent_kernel[:, split:]))
        state = ops.sigmoid(update) * state + (1 - ops.sigmoid(update)) * candidate
        return state, [state]


@pytest.mark.exhaustive
def test_tvms_bug_in_a_real_layer_is_what_the_mutant_models():
    def reference(mutant):
        def evaluate(x, kernel, recurrent_kernel, bias):
            arrays = {"x": x, "kernel": kernel, "recurrent_kernel": recurrent_kernel, "bias": bias}
            arrays = {name: values[None] for name, values in {**arrays, "state": np.zeros((2, 8))}.items()}
            return Gru(reset_after=False).evaluate(arrays, mutant)[0][0]

        return evaluate

    def build():
        return layers.RNN(UnsquashedReset(8, reset_after=False), return_sequences=True)

    options = {"shape": [2, 3, 8], "gradients": False}
    assert conditions(run(build, reference=reference(None), **options)) == {"output": "inaccurate"}
    assert run(build, reference=reference("reset_without_sigmoid"), **options).passed
