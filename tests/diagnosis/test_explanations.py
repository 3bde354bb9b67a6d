"""Whole audits whose explanation, place or printed repair is the point."""

import runpy

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.reports.audit.composer import audit_document
from mpexp.reports.messages import ProgressBar
from mpexp.reports.writers.html import page
from tests.small import blamed, compiled, data, line_of, stack, tensorflow_only

pytestmark = pytest.mark.slow

SOURCE = """\
import keras
from keras import layers, ops

class Unit(layers.Layer):
    def call(self, x):
        return 300 * x * ops.rsqrt(ops.mean(ops.square(300 * x), axis=-1, keepdims=True))

class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.größe, self.unit = layers.Dense(8), Unit()

    def call(self, x):
        return self.unit(self.größe(x))

def build():
    model = keras.Sequential([keras.Input((6,)), Block(), Block(), layers.Dense(3, dtype="float32")])
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
"""


class Unit(layers.Layer):
    def call(self, x):
        return 300 * x * ops.rsqrt(ops.mean(ops.square(300 * x), axis=-1, keepdims=True))


def stepper(loss_of, scales=True):
    import tensorflow as tf

    class Stepper(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = loss_of(self, *batch)
                target = self.optimizer.scale_loss(loss) if scales else loss
            self.optimizer.apply(tape.gradient(target, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    return Stepper


def regression():
    x = data()[0]
    return x, x[:, :1] - x[:, 1:2]


def trained(kind, *parts):
    model = kind([keras.Input((6,)), *parts])
    model.compile(keras.optimizers.Adam(1e-2))
    return model


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    file = tmp_path_factory.mktemp("source") / "net.py"
    file.write_text(SOURCE, encoding="utf-8")
    return file, mpexp.audit(runpy.run_path(str(file))["build"], data(), epochs=2, repair=True)


def test_an_unnamed_culprit_has_the_line_that_made_it(edited):
    file, report = edited
    assert (report.culprits[0].source, report.culprits[0].created_at) == (f"{file}:6", f"{file}:11")
    assert "net.py:6, created in line 11" in "".join(str(report).split("\n"))


def test_the_printed_edit_passes_when_it_is_made(edited, tmp_path):
    file, report = edited
    place, old, new = report.repair.advice
    assert (place, new.strip("+ ")) == (f"{file}:11", 'self.größe, self.unit = layers.Dense(8), Unit(dtype="float32")')
    (tmp_path / "copy.py").write_text(SOURCE.replace(old[2:], new[2:]), encoding="utf-8")
    assert mpexp.audit(runpy.run_path(str(tmp_path / "copy.py"))["build"], data(), epochs=2).passed


def test_a_repair_shows_how_the_repaired_model_did(edited):
    _, report = edited
    exact, repaired = report.metrics["baseline"]["final_loss"], report.repair.metrics["final_loss"]
    assert repaired == pytest.approx(exact, rel=0.02)
    assert len(report.repair.losses) == len(report.evidence.baseline.losses)
    assert "repaired" in str(report)
    assert page(audit_document(report)).count(">repaired<") == 2  # In the table, and in the chart's legend.


def test_an_edit_that_would_not_reach_a_blocks_layers_is_not_printed():
    class Library(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = layers.Dense.from_config({"units": 8})

        def call(self, x):
            return Unit.call(self, self.inner(x) + x)

    repair = mpexp.scan(lambda: stack(Library(name="library")), data()[0], repair=True).repair
    assert (repair.keep_float32, repair.advice[0].startswith("# Paste")) == (("library",), True)
    assert "predict" in repair.predictions


def test_a_saved_model_is_repaired_by_loading_its_file(tmp_path):
    from mpexp.keras_support.loading import load_retyped

    file = str(tmp_path / "net.keras")
    stack(layers.Rescaling(1e5, name="up"), layers.Rescaling(1e-5, name="down")).save(file)
    repair = mpexp.scan(lambda: load_retyped(file, None), data()[0], repair=True).repair
    namespace = {"mpexp": mpexp}
    exec("\n".join(repair.advice), namespace)
    dtypes = [layer.compute_dtype for layer in namespace["model"].layers]
    assert dtypes == ["float16", "float32", "float32", "float16"]


def test_an_input_is_named_with_its_column():
    def build():
        inputs = {name: keras.Input((2,), name=name) for name in ("height", "pay")}
        return compiled(keras.Model(inputs, layers.Dense(3)(layers.concatenate(list(inputs.values())))))

    x = data()[0]
    report = mpexp.scan(build, {"height": x[:, :2], "pay": x[:, 2:4] * np.float32([1, 1e5])})
    assert blamed(report) == [("input", "overflow")]
    assert "column 1 of the input `pay`" in report.culprits[0].message


def test_a_layer_inside_a_metric_is_blamed_and_pinned():
    class Distance(keras.metrics.Mean):
        def __init__(self):
            super().__init__(name="distance")
            self.encoder = Unit(name="encoder")

        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.abs(ops.cast(self.encoder(4 * y_pred), "float32")))

    def build():
        model = stack()
        model.compile(keras.optimizers.Adam(1e-2), model.loss, metrics=[Distance()])
        return model

    report = mpexp.audit(build, data(), epochs=2, repair=True)
    assert blamed(report) == [("metric/distance/encoder", "overflow")]
    assert (report.repair.keep_float32, report.repair.verified) == (("metric/distance/encoder",), True)


def test_the_verdict_is_told_before_the_search_and_one_confirmation_needs_no_time(monkeypatch):
    told = []
    monkeypatch.setattr(ProgressBar, "tell", lambda _, verdict: told.append(verdict))
    repair = mpexp.scan(lambda: stack(Unit(name="unit")), data()[0], repair=True, search_seconds=0).repair
    assert told[0].startswith("mixed_float16 fails at unit (")
    assert (repair.keep_float32, repair.verified) == (("unit",), True)


@tensorflow_only
def test_a_softmax_that_runs_twice_is_no_loss_of_digits():
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(16, "relu"), layers.Dense(3, "softmax", name="head")])
        return compiled(model, keras.optimizers.Adam(0.05))

    with pytest.warns(UserWarning, match="from_logits"):
        report = mpexp.audit(build, data(256))
    assert blamed(report) == [("head", "hidden logits")]
    assert "from_logits=False" in report.culprits[0].remedy


@tensorflow_only
@pytest.mark.parametrize("noise_in_float32", [False, True])
def test_a_step_without_scale_loss_is_found_behind_noise_and_behind_a_crash(noise_in_float32):
    import tensorflow as tf

    class Shake(layers.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x), stddev=3.0, dtype="float32" if noise_in_float32 else x.dtype)

    kind = stepper(lambda model, x, y: ops.mean((model(x) - y) ** 2), scales=False)

    def build():
        return trained(kind, layers.Dense(8), Shake(name="shake"), layers.Dense(1, dtype="float32"))

    report = mpexp.audit(build, regression(), epochs=2, repair=True)
    assert blamed(report) == [("shake", "dtype mismatch")] * noise_in_float32 + [("optimizer", "loss scaling")]
    assert "never calls scale_loss" in report.culprits[-1].message
    assert report.culprits[-1].source == line_of("self.optimizer.apply(tape", __file__)
    assert not any(word in str(report) for word in ("constant", "ops.cast"))


@tensorflow_only
def test_a_crash_in_the_step_is_repaired_by_what_its_operation_reads_with_one_training(monkeypatch):
    from mpexp.subject.paired import PairedTrainer

    trainings, train = [], PairedTrainer.train
    monkeypatch.setattr(PairedTrainer, "train", lambda *args, **kwargs: trainings.append(0) or train(*args, **kwargs))
    kind = stepper(lambda model, x, y: ops.mean((model(x) - y) ** 2))

    def build():
        return trained(kind, *(layers.Dense(8, "tanh") for _ in range(3)), layers.Dense(1, name="last"))

    repair = mpexp.audit(build, regression(), epochs=2, repair=True).repair
    assert (repair.keep_float32, repair.verified, len(trainings)) == (("last",), True, 2)


@tensorflow_only
def test_two_pins_that_lie_apart():
    import tensorflow as tf

    class Gain(keras.Model):
        def __init__(self):
            super().__init__()
            parts = [layers.Dense(8, "tanh"), layers.Dense(6, name="last")]
            self.body = keras.Sequential([keras.Input((6,)), *parts], name="body")

        def call(self, x):
            return tf.multiply(x, self.body(x))

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.multiply(x, self.body(x)) - x) ** 2)
                scaled = self.optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"fit_loss": loss}

    def build():
        model = Gain()
        model.compile(keras.optimizers.Adam(0.02))
        return model

    report = mpexp.audit(build, data()[0], epochs=2, repair=True)
    assert (report.repair.keep_float32, report.repair.verified) == (("body/last", "input"), True)
    assert len(report.culprits) == 2
