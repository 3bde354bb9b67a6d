import json
import os
import random
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.errors import DataError, ModelError
from mpexp.settings import Execution, Training
from tests.small import blamed, compiled, data, stack, statuses, tensorflow_only


def noisy():
    return stack(layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3), layers.GaussianNoise(0.3))


@pytest.fixture(scope="module")
def healthy():
    return mpexp.audit(noisy, data(), "mixed_bfloat16", validation_data=data(48))


def test_a_healthy_model_passes_with_every_stage_replayed(healthy):
    assert healthy.passed, healthy
    assert set(statuses(healthy).values()) == {"pass", "skip"}
    stages = ["input", "hidden", "batch_normalization", "dropout", "gaussian_noise", "head", "loss"]
    assert [replay.where for replay in healthy.evidence.replays] == stages
    assert 0 < max(replay.output_error for replay in healthy.evidence.replays) < 3
    assert healthy.evidence.unexamined == ()


def test_both_sides_see_the_same_weights_batches_and_draws(healthy):
    np.testing.assert_allclose(healthy.evidence.candidate.losses, healthy.evidence.baseline.losses, rtol=0.03)


def test_the_report_is_strict_json_with_the_documented_keys(healthy):
    found = json.loads(json.dumps(healthy.to_dict(), allow_nan=False))
    assert {"schema_version", "verdict", "policy", "seed", "device", "run_id", "findings", "culprits"} <= set(found)
    assert {"final_loss", "val_loss", "val_accuracy"} <= set(found["metrics"]["candidate"])
    assert found["repair"] is None


def test_the_baseline_is_plain_keras_training():
    report = mpexp.audit(stack, data(100), "float32", seed=5, epochs=3)
    keras.utils.set_random_seed(5)
    plain = stack().fit(*data(100), epochs=3, shuffle=False, verbose=0).history["loss"]
    assert report.metrics["baseline"]["final_loss"] == pytest.approx(plain[-1], rel=1e-5)
    assert report.passed and statuses(report)["loss_curve"] == "skip"


def test_nothing_of_the_callers_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = data()
    np.random.seed(11)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        report = mpexp.audit(stack, (x, y), epochs=1, checks="smoke")
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert report.passed and len(report.findings) == 7
    assert np.random.random() == np.random.RandomState(11).random()
    np.testing.assert_array_equal(x, data()[0])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_api_needs_neither_hydra_nor_mlflow():
    code = "import sys, mpexp; mpexp.audit; sys.exit(bool({'hydra', 'mlflow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_model_that_ignores_the_policy_fails(tmp_path):
    stack().save(tmp_path / "model.keras")
    report = mpexp.audit(lambda: keras.models.load_model(tmp_path / "model.keras"), data(), epochs=1)
    assert statuses(report)["dtypes"] == "fail"
    assert "No layer ran in float16" in repr(report)


def test_an_uncompiled_model_takes_the_given_loss_and_a_copy_of_the_optimizer():
    optimizer = keras.optimizers.SGD(0.1)
    frozen = {"trainable": False, "name": "frozen"}

    def build():
        return keras.Sequential([layers.Dense(8, **frozen), layers.Dense(3, "softmax", dtype="float32", name="head")])

    x, y = data()
    weights = np.linspace(0, 2, len(x))
    report = mpexp.audit(build, (x, y, weights), loss="sparse_categorical_crossentropy", optimizer=optimizer)
    assert report.passed, report
    assert report.evidence.baseline.weight_names == ("head/kernel", "head/bias")
    assert not optimizer.built


def test_a_loss_that_is_nan_in_float32_is_not_blamed_on_the_policy():
    report = mpexp.audit(lambda: stack(layers.Lambda(ops.log)), data(), epochs=1)
    assert (report.verdict, report.culprits) == ("error", ())
    assert "not finite in float32 either" in report.error


def test_no_checks_is_no_pass():
    assert mpexp.audit(stack, data(), "float32", epochs=1, checks=[]).verdict == "error"


@tensorflow_only
def test_a_model_that_xla_cannot_compile_trains_in_graph_mode():
    import tensorflow as tf

    def through_python(x):
        return x + tf.ensure_shape(tf.numpy_function(lambda v: 0 * v, [tf.stop_gradient(x)], x.dtype), x.shape)

    report = mpexp.audit(lambda: stack(layers.Lambda(through_python, output_shape=(8,))), data(), epochs=2)
    assert report.passed, report
    assert report.execution == "graph"


@tensorflow_only
def test_a_crash_that_float32_shares_outside_the_compiled_step_is_not_the_policys():
    import tensorflow as tf

    class GraphOnly(layers.Layer):
        def call(self, x, training=False):
            if training and tf.executing_eagerly():
                raise RuntimeError("needs a graph")
            return x

    with pytest.raises(mpexp.MpexpError, match=r"even in float32.*needs a graph"):
        mpexp.audit(lambda: stack(GraphOnly()), data(), epochs=1)


@tensorflow_only
def test_a_model_that_reads_text():
    words = np.array(["red", "green", "blue"])
    labels = data()[1]

    def build():
        lookup = layers.TextVectorization(vocabulary=list(words), output_sequence_length=2)
        stages = [lookup, layers.Embedding(5, 4), layers.Flatten(), layers.Dense(3, dtype="float32")]
        return compiled(keras.Sequential([keras.Input((1,), dtype="string"), *stages]))

    report = mpexp.audit(build, (words[labels][:, None].astype(object), labels), epochs=2)
    assert report.passed, report


@pytest.mark.slow
@tensorflow_only
def test_a_model_that_exists_only_as_its_train_step():
    import tensorflow as tf

    class Pair(keras.Model):
        def __init__(self, middle):
            super().__init__()
            self.encoder = keras.Sequential([keras.Input((6,)), layers.Dense(4), middle], name="encoder")
            self.decoder = keras.Sequential([keras.Input((4,)), layers.Dense(6, dtype="float32")], name="decoder")

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = ops.mean(ops.square(self.decoder(self.encoder(batch[0])) - batch[0]))
                scaled = self.optimizer.scale_loss(loss)
            self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
            return {"reconstruction_loss": loss}

    def audit(offset):
        def build():
            model = Pair(layers.Lambda(lambda x: x + offset - offset, name="shift"))
            model.compile(keras.optimizers.Adam(1e-2))
            return model

        return mpexp.audit(build, data()[:1], epochs=2)

    assert audit(0).passed
    assert blamed(audit(2000)) == [("encoder/shift", "cancellation")]


def reused_layer(shared=layers.Dense(3, name="old")):  # noqa: B008
    return compiled(keras.Sequential([shared]))


@pytest.mark.parametrize(
    ("build", "given", "error", "message"),
    [
        (lambda: None, data(), ModelError, "returned NoneType"),
        (lambda: 1 / 0, data(), ModelError, "even in float32. ZeroDivisionError"),
        (layers.Dense(1), data(), ModelError, "Expected a function"),
        (lambda: keras.Sequential([layers.Dense(1)]), data(), ModelError, "not compiled"),
        (reused_layer, data(), ModelError, "reuses the layer old"),
        (stack, (data()[0], np.r_[data()[1][:-1], 3]), DataError, "label 3 is out of range"),
        (stack, (data()[0], data()[1] - 1), DataError, "label -1 is out of range"),
    ],
)
def test_what_cannot_run_in_float32_raises(build, given, error, message):
    with pytest.raises(error, match=message):
        mpexp.audit(build, given)


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "fp16"},
        {"epochs": 0},
        {"seed": -1},
        {"checks": "all"},
        {"execution": "unfused"},
        {"keep_float32": ["absent"]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(mpexp.MpexpError, match=next(iter(options))):
        mpexp.audit(stack, data(), **options)


@pytest.mark.slow
def test_an_audit_leaves_the_process_as_it_found_it():
    tf = pytest.importorskip("tensorflow")

    def observed(work):
        keras.backend.clear_session()
        keras.utils.set_random_seed(7)
        work()
        draws = random.random(), np.random.random(), float(tf.random.uniform(())), float(keras.random.normal(()))
        names = layers.Dense(1).name, keras.optimizers.Adam().name, keras.random.SeedGenerator(0).name
        switches = np.geterr(), list(warnings.filters), keras.config.is_traceback_filtering_enabled(), dict(os.environ)
        return draws, names, switches, tf.config.experimental.tensor_float_32_execution_enabled(), tf.get_logger().level

    def failing():
        with pytest.raises(ModelError):
            mpexp.audit(lambda: 1 / 0, data())

    audited = observed(lambda: mpexp.audit(noisy, data(), epochs=1, seed=3))
    assert audited == observed(failing) == observed(lambda: None)


def test_an_execution_mode_is_a_type_that_equals_its_string(healthy):
    assert healthy.execution is Execution.XLA is Training(execution="xla").execution
    assert (healthy.execution, f"{healthy.execution}", repr(healthy.execution)) == ("xla", "xla", "'xla'")
    assert Execution.EAGER == "eager" and "eager" in [one.place.part for one in healthy.evidence.observed("mode")]
    assert type(healthy.to_dict()["execution"]) is str
