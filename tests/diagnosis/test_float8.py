"""policy=float8. The faults of scripts/faults have their own gate."""

import warnings

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.engine.observers.quantized import within_range
from mpexp.errors import ModelError
from mpexp.formats.floats import format_of
from mpexp.keras_support.quantization import quantized_layers, without_scales
from mpexp.testing import calibrate
from tests.small import blamed, compiled, data, stack, statuses

pytestmark = pytest.mark.slow


def normed():
    return stack(layers.LayerNormalization(name="norm"), layers.Dense(16, "gelu", name="second"))


def with_outlier():
    x, y = data()
    x[70, 5] = 1e6
    return x, y


def quantizing():
    model = keras.Sequential([keras.Input((6,)), *normed().layers], name="model")
    with warnings.catch_warnings(action="ignore"):
        model.quantize("float8")
    return compiled(model)


@pytest.fixture(scope="module")
def healthy():
    return mpexp.audit(normed, data(), "float8", validation_data=data(64))


def test_a_healthy_model_passes_with_every_layer_replayed(healthy):
    assert healthy.passed and "warn" not in statuses(healthy).values() and not healthy.coverage.unexamined, healthy
    assert [layer.compute for layer in healthy.evidence.dtypes] == ["float8", "bfloat16", "float8", "float32"]
    assert healthy.coverage.work_share == pytest.approx((48 + 128) / (48 + 128 + 48))
    assert "of the work in float8" in str(healthy)


def test_scales_are_no_gradients_and_follow_the_data(healthy):
    run = healthy.evidence.candidate
    assert run.weight_names == healthy.evidence.baseline.weight_names
    assert run.final_state["hidden/inputs_scale"] == pytest.approx(np.abs(data()[0]).max() / 448, rel=0.01)


def test_a_users_weight_with_the_name_of_a_scale_is_no_scale(healthy):
    state = healthy.evidence.candidate.final_state | {"gain/kernel_scale": np.ones(8)}
    assert set(without_scales(state)) == {*healthy.evidence.baseline.final_state, "gain/kernel_scale"}


def test_an_outlier_that_flushes_the_rest_is_repaired_in_bfloat16():
    report = mpexp.audit(normed, with_outlier(), "float8", epochs=4, repair=True)
    assert blamed(report) == [("hidden", "flushed to zero")]
    repair = report.to_dict()["repair"]
    assert (repair["keep_bfloat16"], repair["keep_float32"], repair["verified"]) == (["hidden"], [], True)
    assert repair["override"] == "policy.keep_bfloat16=['hidden']" and "keep hidden in bfloat16" in repr(report)
    assert list(quantized_layers(mpexp.build_model(normed, "float8", keep_bfloat16=["hidden"]))) == ["second"]


def test_a_repair_that_leaves_nothing_in_float8_is_the_policy_under_it():
    report = mpexp.audit(lambda: stack(layers.LayerNormalization()), with_outlier(), "float8", epochs=4, repair=True)
    repair = report.repair
    assert (repair.verified, repair.override, repair.keep_bfloat16) == (True, "policy=mixed_bfloat16", ("hidden",))


def test_that_policy_gets_the_pins_that_it_needs_itself():
    class NeverQuantized(layers.Dense):
        pass

    def build():
        centre, mix = (
            layers.Rescaling(1.0, -1000.0, name="centre"),
            layers.Dense(6, name="mix", kernel_initializer="identity"),
        )
        mix.trainable = False
        return compiled(
            keras.Sequential([keras.Input((6,)), mix, centre, NeverQuantized(8), layers.Dense(3, dtype="float32")])
        )

    x, y = data()
    report = mpexp.audit(build, (1000 + x, y), "float8", epochs=4, repair=True)
    repair = report.repair
    assert repair.verified and repair.override.startswith("policy=mixed_bfloat16 policy.keep_float32="), report
    assert "mixed_bfloat16" in repr(report)
    assert mpexp.audit(build, (1000 + x, y), "mixed_bfloat16", epochs=4, keep_float32=repair.keep_float32).passed


def test_a_layer_whose_scale_was_learnt_behind_a_fault_is_neither_blamed_nor_pinned():
    def build():
        frozen, after = layers.Dense(8, trainable=False, name="frozen"), layers.Dense(8, "gelu", name="after")
        parts = [layers.Rescaling(3000), frozen, layers.Rescaling(1 / 3000), after, layers.Dense(3, dtype="float32")]
        return compiled(keras.Sequential([keras.Input((6,)), *parts]))

    report = mpexp.audit(build, data(), "float8", epochs=4, repair=True)
    assert (blamed(report), report.repair.keep_bfloat16) == ([("frozen", "saturation")], ("frozen",))


def test_a_scan_takes_the_scales_that_training_would_learn():
    assert blamed(mpexp.scan(normed, with_outlier(), "float8")) == [("hidden", "flushed to zero")]
    # At Keras's first scale of 1, these would be clipped at 448.
    assert mpexp.scan(normed, 5000 * data()[0], "float8").passed


def test_rows_beyond_anything_in_training_saturate():
    x, y = data(64)
    x[40] *= 100
    report = mpexp.audit(stack, data(), "float8", validation_data=(x, (y + 1) % 3), epochs=2)
    assert blamed(report) == [("hidden", "saturation")]


def test_gradients_that_the_first_scale_flushes_are_no_fault():
    def faint():
        model = normed()
        model.compile(keras.optimizers.Adam(1e-2, epsilon=1e-12), model.loss, loss_weights=1e-5)
        return model

    report = mpexp.audit(faint, data(512), "float8")
    assert report.passed and report.evidence.candidate.gradient_norms[0, 0] == 0, report


def test_a_builder_that_quantizes_itself_is_compared_with_float32():
    report = mpexp.audit(quantizing, with_outlier(), "mixed_bfloat16", epochs=2)
    assert blamed(report) == [("hidden", "flushed to zero")]
    assert not quantized_layers(mpexp.build_model(quantizing, "float32"))


def test_layers_that_are_built_at_the_first_call_are_quantized_unless_kept():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.attend, self.head = layers.MultiHeadAttention(1, 4, name="attend"), layers.Dense(3, name="head")

        def call(self, x, training=False):
            return self.head(self.attend(x[:, None], x[:, None])[:, 0])

    keras.utils.set_random_seed(0)
    model = mpexp.build_model(lambda: compiled(Net()), "float8", ["head"], keep_bfloat16=["attend/key"])
    model.fit(*data(), verbose=0)
    assert set(quantized_layers(model)) == {"attend/query", "attend/value", "attend/attention_output"}
    assert float(model.attend.value_dense.inputs_scale) == pytest.approx(np.abs(data()[0]).max() / 448, rel=0.3)


def test_a_model_that_never_tells_its_layers_that_they_train_is_told_so():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = layers.Dense(8, name="hidden"), layers.Dense(3, dtype="float32")

        def call(self, x):
            return self.head(self.hidden(x * 5000) / 5000)

    (culprit,) = mpexp.audit(lambda: compiled(Net()), data(), "float8", epochs=2).culprits
    assert culprit.where == "hidden" and "a training argument" in culprit.message


def test_a_shared_layer_whose_scales_add_up_is_told_so():
    def build():
        x, shared = keras.Input((6,)), layers.Dense(6, "tanh", name="shared")
        return compiled(keras.Model(x, layers.Dense(3, dtype="float32")(shared(shared(x)))))

    (culprit,) = mpexp.audit(build, data(), "float8").culprits
    assert culprit.where == "shared" and "adds up the scales" in culprit.message


def test_an_incident_is_replayed_with_the_scales_of_its_run(tmp_path):
    def build():
        return stack(layers.Lambda(lambda x: keras.ops.log(keras.ops.abs(x) + 0 * x), name="log"), optimizer="sgd")

    x, y = data(256)
    x[70, 5] = 1e8
    keras.utils.set_random_seed(0)  # With some weights an earlier output is exactly 0, which is another incident.
    model, monitor = mpexp.build_model(build, "float8"), mpexp.PrecisionMonitor(incident_dir=tmp_path)
    model.layers[0].bias.trainable = False
    with pytest.warns(RuntimeWarning, match="non-finite"):
        model.fit(x, y, verbose=0, shuffle=False, callbacks=[monitor])
    assert blamed(mpexp.diagnose(build, monitor.incident, repair=False))[0] == ("hidden", "flushed to zero")


@pytest.mark.parametrize("scale", [1e-3, 1.0, 77.0])
def test_the_range_is_that_of_e4m3(scale):
    values = scale * np.r_[np.geomspace(1e-5, 1e4, 500), -np.geomspace(1e-5, 1e4, 500)]
    exact = np.clip(values / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float) * scale
    outside = (np.abs(values / scale) < 2**-6) | (np.abs(values / scale) > 448)
    np.testing.assert_allclose(
        within_range(values, scale, format_of("float8_e4m3fn")), np.where(outside, exact, values)
    )


def test_what_float8_cannot_do_is_refused_before_training():
    def convolving():
        parts = [layers.Reshape((6, 1)), layers.Conv1D(4, 3), layers.Flatten(), layers.Dense(3, dtype="float32")]
        return compiled(keras.Sequential([keras.Input((6,)), *parts]))

    with pytest.raises(ModelError, match="no layer that float8 reaches"):
        mpexp.audit(convolving, data(), "float8")
    with pytest.raises(mpexp.MpexpError, match="keep_bfloat16 belongs to the policy float8"):
        mpexp.audit(stack, data(), keep_bfloat16=["hidden"])
    with pytest.raises(mpexp.MpexpError, match="keep_bfloat16 names 'hiden'"):
        mpexp.audit(stack, data(), "float8", keep_bfloat16=["hiden"])
    with pytest.raises(mpexp.MpexpError, match="no tolerance holds"):
        calibrate("dense", "float8")
