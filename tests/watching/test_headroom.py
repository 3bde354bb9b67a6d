import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from tests.small import compiled, data, stack
from tests.watching.runs import squaring, watch

LARGEST = {"mixed_float16": 65504.0, "mixed_bfloat16": 3.3895e38}


def frozen(*middle, **options):
    model = stack(*middle)
    model.compile(keras.optimizers.SGD(0.0), model.loss, **options)
    return model


def hidden_outputs(model, x):
    kernel, bias = model.get_layer("hidden").get_weights()
    return (x.astype(np.float64) @ kernel + bias).reshape(-1, 32 * 8)


@pytest.mark.parametrize(
    ("policy", "options"), [("mixed_float16", {}), ("mixed_bfloat16", {}), ("mixed_float16", {"run_eagerly": True})]
)
def test_headroom_is_the_bits_left_above_each_batchs_largest_value(policy, options):
    x, y = data()
    run = watch(lambda: frozen(layers.Rescaling(100.0, name="gain"), **options), (x, y), policy, per_layer=True)
    bits = np.log2(LARGEST[policy] / np.abs(100 * hidden_outputs(run.model, x)).max(axis=1))
    for name in ("headroom", "headroom/gain"):
        assert [step[name] for step in run.steps] == pytest.approx(bits, abs=0.03)
    assert run.history["headroom"] == pytest.approx([bits.min()], abs=0.03)
    assert "headroom/head" not in run.steps[0]


def test_a_value_inside_a_layer_counts_although_its_output_is_small():
    x, y = data()
    energy = {"function": lambda x: ops.log1p(ops.square(x)), "name": "energy"}
    run = watch(lambda: frozen(layers.Lambda(**energy)), (20 * x, y), headroom=True)
    bits = np.log2(65504 / np.square(hidden_outputs(run.model, 20 * x)).max(axis=1))
    assert [step["headroom"] for step in run.steps] == pytest.approx(bits, abs=0.01)
    assert not any("/" in name for name in run.steps[0])


def test_underflow_is_the_share_of_the_scaled_gradient_that_is_subnormal():
    def build():
        model = keras.Sequential([keras.Input((8,)), layers.Dense(1, use_bias=False, name="only")])
        model.compile(keras.optimizers.SGD(0.0), lambda y, out: ops.sum(out, axis=-1), auto_scale_loss=False)
        return model

    # For one row, the gradient is the row. float16's normal numbers start at 6.1e-5.
    x = np.array([[1, 1, 1e-3, 1e-4, 1e-5, 1e-6, 0, 0]], "float32")
    (step,) = watch(build, (x, x[:, :1]), per_layer=True).steps
    assert step["underflow"] == step["underflow/only"] == pytest.approx(2 / 6)


@pytest.mark.slow
@pytest.mark.parametrize("group", [1, 3])
def test_with_everything_on_the_weights_end_as_without_a_monitor(group, tmp_path):
    watched = watch(squaring, data(), epochs=3, group=group, per_layer=True, per_weight=True, incident_dir=tmp_path)
    keras.utils.set_random_seed(0)
    plain = mpexp.build_model(squaring)
    plain.steps_per_execution = group
    history = plain.fit(*data(), epochs=3, shuffle=False, verbose=0).history
    np.testing.assert_equal(watched.model.get_weights(), plain.get_weights())
    assert watched.history["loss"] == history["loss"]
    assert (watched.warned, watched.monitor.incident, list(tmp_path.iterdir())) == ([], None, [])
    assert "headroom" not in watched.model.fit(*data(), verbose=0).history


@pytest.mark.slow
def test_it_warns_once_with_the_layer_the_step_and_the_pin():
    x, y = data(1)
    gains = 2 ** (np.arange(200, dtype="float32") / 20)
    run = watch(
        lambda: frozen(layers.Rescaling(1000.0, name="gain"), layers.Activation("tanh")),
        (x * gains[:, None], y.repeat(200)),
        batch_size=1,
        headroom=True,
    )
    largest = 1000 * np.abs(x @ run.model.get_layer("hidden").get_weights()[0]).max()
    overflow = np.argmax(largest * gains > 65504)
    (warning,) = run.warnings(mpexp.HeadroomWarning)
    assert (warning.where, warning.step <= overflow - 20) == ("gain", True)
    assert warning.expected_step == pytest.approx(overflow, abs=3)
    assert "keep_float32=['gain']" in str(warning)
    assert run.steps[overflow]["headroom"] == 0
    assert vars(pickle.loads(pickle.dumps(warning))) == vars(warning)


def test_a_masks_infinity_is_no_lack_of_headroom():
    masking = {"function": lambda x: ops.where(ops.arange(8) > 5, -np.inf, x)}
    run = watch(lambda: stack(layers.Lambda(**masking), layers.Softmax()), data(), headroom=True)
    assert run.history["headroom"][0] > 10


def test_a_model_that_fit_builds_is_followed_and_one_in_float32_has_no_headroom():
    def fit(dtype):
        model = compiled(keras.Sequential([layers.Dense(3, dtype=dtype, name="only")]))
        return model.fit(*data(), verbose=0, callbacks=[mpexp.PrecisionMonitor(per_layer=True)]).history

    assert 10 < fit("mixed_float16")["headroom/only"][0] < 16
    assert "headroom" not in fit("float32")
