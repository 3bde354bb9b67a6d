"""A hand-written training step: its use of the loss scaler, its own arithmetic, and its state."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.keras_support.logs import logged_loss
from tests.small import blamed, data, line_of, statuses, tensorflow_only

pytestmark = pytest.mark.slow

X = data()[0]
DATA = X, X[:, :1] - X[:, 1:2]


class Sound(keras.Model):
    def __init__(self):
        super().__init__(name="model")
        self.hidden, self.head = layers.Dense(8, "tanh", name="hidden"), layers.Dense(1, name="head")
        self.call(ops.zeros((1, 6)))
        self.kept = [
            self.add_weight(shape=w.shape, initializer="zeros", trainable=False, autocast=False, name=f"kept_{index}")
            for index, w in enumerate(self.trainable_weights)
        ]
        self.seen = self.add_weight(shape=(), dtype="int32", initializer="zeros", trainable=False)
        self.compile(keras.optimizers.SGD(0.05), "mse")
        self.optimizer.build(self.trainable_weights)

    def call(self, x):
        return self.head(self.hidden(x))

    def loss_of(self, y, predicted):
        return ops.mean(ops.square(y - ops.cast(predicted, "float32")))

    def objective(self, loss):
        return self.optimizer.scale_loss(loss)

    def update(self, gradients):
        self.optimizer.apply(gradients, self.trainable_weights)

    def train_step(self, batch):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.loss_of(batch[1], self(batch[0]))
            objective = self.objective(loss)
        self.update(tape.gradient(objective, self.trainable_weights))
        return {"loss": loss}


class LatePenalty(Sound):
    def objective(self, loss):
        return super().objective(loss) + 0.01 * ops.sum(ops.square(self.hidden.kernel))


class Clips(Sound):
    def update(self, gradients):
        super().update([ops.clip(gradient, -1, 1) for gradient in gradients])


class Accumulates(Sound):
    def emptied(self, total):
        return ops.zeros_like(total)

    def update(self, gradients):
        def flush():
            Sound.update(self, [total / 3 for total in self.kept])
            for total in self.kept:
                total.assign(self.emptied(total))

        for total, gradient in zip(self.kept, gradients, strict=True):
            total.assign_add(gradient)
        self.seen.assign_add(1)
        ops.cond(self.seen % 3 == 0, flush, lambda: None)


class NeverRecovers(Accumulates):
    def emptied(self, total):
        return total * 0


class Cancels(Sound):
    def loss_of(self, y, predicted):
        error = (predicted + 500) - (ops.cast(y, predicted.dtype) + 500)
        return ops.mean(ops.square(ops.cast(error, "float32")))


class Averages(Sound):
    def __init__(self):
        super().__init__()
        for average, weight in zip(self.kept, self.trainable_weights, strict=True):
            average.assign(weight)

    def averaging_dtype(self):
        return "float32"

    def update(self, gradients):
        super().update(gradients)
        for average, weight in zip(self.kept, self.trainable_weights, strict=True):
            old, new = (ops.cast(value, self.averaging_dtype()) for value in (average, weight))
            average.assign(ops.cast(old + 0.002 * (new - old), "float32"))


class AveragesInHalf(Averages):
    def averaging_dtype(self):
        return self.compute_dtype


def audit(build, policy="mixed_float16", **options):
    return mpexp.audit(build, DATA, policy, **{"epochs": 6, "execution": "graph", **options})


@tensorflow_only
@pytest.mark.parametrize(
    ("build", "policy"), [(Sound, "mixed_float16"), (Accumulates, "mixed_float16"), (Averages, "mixed_bfloat16")]
)
def test_a_sound_step_passes(build, policy):
    report = audit(build, policy)
    assert report.passed, report
    assert statuses(report)["step_error"] == "pass"
    assert policy != "mixed_float16" or report.evidence.observed("scaling")[0].error == 0


@tensorflow_only
def test_a_penalty_after_the_scaling_fails_although_the_loss_does_not_suffer():
    report = audit(LatePenalty)
    assert blamed(report) == [("train_step", "loss scaling")]
    assert statuses(report)["loss_curve"] == "pass"


@tensorflow_only
def test_a_step_that_clips_scaled_gradients_is_not_told_that_it_forgot_to_scale():
    (culprit,) = audit(Clips).culprits
    assert "scale" in culprit.message and "never calls" not in culprit.message


@tensorflow_only
def test_state_that_an_overflow_poisons_is_found_by_forcing_one():
    report = audit(NeverRecovers, loss_scale=8, repair=True)
    assert not report.evidence.candidate.skipped.any()
    assert blamed(report) == [("train_step", "skipped step")]
    assert "leave no trace" in report.repair.advice[0]


@tensorflow_only
def test_half_precision_arithmetic_in_the_step_is_named_with_its_line():
    report = audit(Cancels, "mixed_bfloat16")
    assert blamed(report) == [("train_step", "cancellation")]
    assert report.culprits[0].source == line_of("error = (predicted + 500)", __file__)


@tensorflow_only
def test_an_average_that_stalls_fails_although_no_loss_reads_it():
    report = audit(AveragesInHalf, "mixed_bfloat16", epochs=40)
    assert [check for check, status in statuses(report).items() if status == "fail"] == ["state_drift"]
    assert report.culprits[0].where == "train_step"


def test_adams_epsilon_is_told_from_a_stall():
    def build():
        hidden = layers.Dense(24, "tanh"), layers.Dense(24, "tanh")
        model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(1)])
        model.compile(keras.optimizers.Adam(1e-3), "mse")
        return model

    rng = np.random.default_rng(0)
    x = rng.normal(size=(384, 6))
    report = mpexp.audit(build, (x, np.tanh(x[:, :1] - x[:, 1:2]) + 0.2 * rng.normal(size=(384, 1))), "float16")
    assert statuses(report)["step_error"] == "warn"
    assert blamed(report) == [("optimizer", "underflow")]
    assert "underflow" in report.culprits[0].message


def test_weights_at_a_stationary_point_pass():
    x, y = X[:32], X[:32, :1] + np.random.default_rng(1).normal(size=(32, 1))
    best = np.linalg.lstsq(np.c_[x, np.ones(32)], y, rcond=None)[0]

    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(1)])
        model.set_weights([best[:-1], best[-1]])
        model.compile("sgd", "mse")
        return model

    report = mpexp.audit(build, (x, y), execution="graph")
    assert report.passed, report
    assert (
        np.linalg.norm(report.evidence.candidate.gradient_norms[0])
        > 16 * report.evidence.baseline.gradient_norms[0].sum()
    )


def test_a_run_without_one_update_is_never_a_pass():
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(8), layers.Dense(1, dtype="float32")])
        model.compile("adam", "mse")
        return model

    report = mpexp.audit(build, (X, X[:, :1] * 1e6 + 5e6), epochs=1, execution="graph")
    assert report.verdict == "error"
    assert "Train for longer" in report.error


def test_the_loss_scale_is_not_a_loss():
    assert logged_loss({"d_loss": 1.0, "multiscale_loss": 2.0, "loss_scale": 32768.0, "scaled_loss": 9e4}) == 3.0
