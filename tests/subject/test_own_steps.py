"""Any step that `fit` runs gets a verdict, and the layers are observed as that step calls them."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from tests.small import blamed, data, statuses, tensorflow_only

X = data()[0]
Y = X[:, :1] - X[:, 1:2]


class Stepping(keras.Model):
    """A correct step for the active backend, around `losses`, which gives the objective and the logs."""

    scales = True

    def __init__(self, *middle):
        super().__init__(name="model")
        hidden, head = layers.Dense(8, name="hidden"), layers.Dense(1, dtype="float32", name="head")
        self.net = keras.Sequential([keras.Input((6,)), hidden, *middle, head], name="net")
        self.built = True
        self.compile(keras.optimizers.SGD(0.05))

    def losses_of(self, batch):
        loss = ops.mean(ops.square(self.net(batch[0]) - batch[1]))
        return loss, {"loss": loss}

    def scaled(self, batch):
        loss, logs = self.losses_of(batch)
        return self.optimizer.scale_loss(loss) if self.scales else loss, logs

    def train_step(self, *arguments):
        return getattr(self, f"_{keras.backend.backend()}_step")(*arguments)

    def _tensorflow_step(self, batch):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            scaled, logs = self.scaled(batch)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        return logs

    def _torch_step(self, batch):
        self.zero_grad()
        scaled, logs = self.scaled(batch)
        scaled.backward()
        self.optimizer.apply([weight.value.grad for weight in self.trainable_weights], self.trainable_weights)
        return {name: value.detach() for name, value in logs.items()}

    def _jax_step(self, state, batch):
        import jax

        weights, others, slots, metrics = state

        def scaled(weights):
            variables = [*self.trainable_variables, *self.optimizer.variables]
            with keras.StatelessScope(list(zip(variables, [*weights, *slots], strict=True))):
                return self.scaled(batch)

        (_, logs), gradients = jax.value_and_grad(scaled, has_aux=True)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return logs, (weights, others, slots, metrics)


class TakesADict(Stepping):
    def call(self, pair):
        return self.net(pair[0]) - self.net(pair[1])

    def losses_of(self, batch):
        loss = ops.mean(ops.square(self([batch["left"], batch["right"]]) - batch["gap"]))
        return loss, {"fit_loss": loss}


class LogsNoLoss(Stepping):
    def losses_of(self, batch):
        error = self.net(batch[0]) - batch[1]
        return ops.mean(ops.square(error)), {"mae": ops.mean(ops.abs(error))}


class ForgetsTheScale(LogsNoLoss):
    scales = False


class WatchesARival(Stepping):
    def losses_of(self, batch):
        loss, _ = super().losses_of(batch)
        return loss, {"fit_loss": loss, "rival_loss": ops.mean(ops.square(self.net(batch[0]) + batch[1]))}


class ScalesItsInput(Stepping):
    factor = 1.0

    def call(self, x):
        return self.net(x)

    def losses_of(self, batch):
        return super().losses_of((batch[0] * self.factor, batch[1]))


class Rms(layers.Layer):
    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-3)


def audit(build, given=(X, Y), policy="mixed_float16", **options):
    return mpexp.audit(build, given, policy, **{"epochs": 4, "execution": "graph", **options})


def test_a_step_that_reshapes_its_batch_for_call_passes_with_every_layer_and_gradient_replayed():
    report = audit(TakesADict, {"left": X, "right": X[::-1], "gap": Y - Y[::-1]})
    assert report.passed, report
    gradients = {one.where: one.gradient_error for one in report.evidence.replays}
    assert 0 < gradients["net/hidden"] < 8


@pytest.mark.slow
@pytest.mark.parametrize(("build", "culprits"), [(LogsNoLoss, []), (ForgetsTheScale, [("optimizer", "loss scaling")])])
def test_the_loss_of_a_step_that_logs_none_is_what_it_differentiates(build, culprits):
    report = audit(build)
    assert (report.passed, blamed(report)) == (not culprits, culprits), report
    first = [run.losses[0] for run in (report.evidence.baseline, report.evidence.candidate)]
    assert first == pytest.approx([audit(Stepping, epochs=1).evidence.baseline.losses[0]] * 2, rel=0.01)


@pytest.mark.slow
def test_a_loss_that_is_only_watched_is_left_out():
    watched, plain = (audit(build, policy="mixed_bfloat16") for build in (WatchesARival, Stepping))
    assert statuses(watched)["baseline_learns"] == "pass"
    np.testing.assert_allclose(watched.evidence.baseline.losses, plain.evidence.baseline.losses, rtol=1e-5)


@pytest.mark.slow
def test_a_fault_is_found_at_the_values_that_the_step_gives_the_layers():
    def build():
        model = ScalesItsInput(Rms(name="rms"))
        model.factor = 500.0
        model.compile(keras.optimizers.SGD(0.05), "mse")
        return model

    assert blamed(audit(build))[0] == ("net/rms", "overflow")


@pytest.mark.slow
@tensorflow_only
def test_a_test_step_gets_only_the_data_that_suits_it():
    class Tested(Stepping):
        def losses_of(self, batch):
            return super().losses_of((batch["x"], batch["y"]))

        def test_step(self, batch):
            return super().losses_of(batch)[1]

    report = audit(Tested, {"x": X, "y": Y}, validation_data=(X, Y))
    assert report.passed, report
    assert "val_loss" in report.metrics["candidate"] and "inference_loss" not in report.metrics["candidate"]


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("holder", ["closure", "layer"])
def test_an_optimizer_is_seen_behind_the_loss_scaler_and_inside_a_layer(holder):
    import tensorflow as tf

    def build():
        optimizer, first = keras.optimizers.SGD(0.1), layers.Dense(8, "tanh")
        if holder == "layer":
            first.optimizer = optimizer

        class Bare(keras.Sequential):
            def train_step(self, batch):
                with tf.GradientTape() as tape:
                    loss = self.compute_loss(*batch, self(batch[0]))
                optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
                return {"FinalLoss": loss}

        model = Bare([keras.Input((6,)), first, layers.Dense(3, "softmax", dtype="float32")])
        model.compile(optimizer if holder == "closure" else "sgd", "sparse_categorical_crossentropy")
        return model

    report = mpexp.audit(build, data(), epochs=2, execution="graph")
    assert report.passed, report
    assert report.evidence.candidate.gradient_norms.all()


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("method", ["train_step", "call"])
def test_layers_are_seen_inside_a_method_that_the_user_compiled(method):
    import tensorflow as tf

    class Loud(layers.Layer):
        def call(self, x):
            return x * 1e6 / 1e6

    class Net(keras.Model):
        def __init__(self, middle):
            super().__init__()
            self.first, self.middle, self.head = layers.Dense(8), middle, layers.Dense(1, dtype="float32")
            self.head(self.middle(self.first(X[:1])))
            self.built = True

        def call(self, x):
            return self.head(self.middle(self.first(x)))

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=batch[1], y_pred=self(2 * batch[0]))
                scaled = self.optimizer.scale_loss(loss)
            self.optimizer.apply(tape.gradient(scaled, self.trainable_variables), self.trainable_variables)
            return {"loss": loss}

    setattr(Net, method, tf.function(getattr(Net, method)))
    sound, faulty = (
        mpexp.audit(lambda kind=kind: Net(kind(name="middle")), (X, Y), loss="mse", epochs=2, execution="graph")
        for kind in (layers.Identity, Loud)
    )
    assert sound.passed, sound
    assert blamed(faulty)[0] == ("middle", "overflow")
