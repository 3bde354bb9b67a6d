import keras
import numpy as np
import pytest

from mpexp.auditing.procedure import run_audit
from mpexp.backend import select_device
from mpexp.checks import FiniteLoss, LossCurve
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Silent
from mpexp.errors import ModelError
from mpexp.settings import Policy, Training
from mpexp.subject.keras_subject import KerasSubject

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
HELD_OUT = X[:32], -Y[:32]


def build(*middle):
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8), *middle, keras.layers.Dense(1, dtype="float32")]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"])
    return model


def audit(callbacks, make=build):
    trainer = KerasSubject(
        make, Dataset((X, Y), HELD_OUT), Training(0, 8, 16), select_device("cpu"), callbacks=callbacks
    )
    return run_audit(trainer, Policy("mixed_bfloat16"), [FiniteLoss(), LossCurve()], False, Silent()).evidence


def plateau():
    return [
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
        keras.callbacks.EarlyStopping(patience=4, min_delta=10, restore_best_weights=True),
    ]


@pytest.mark.slow
def test_callbacks_act_on_the_baseline_as_in_a_plain_fit():
    baseline = audit(plateau).baseline
    keras.utils.set_random_seed(0)
    model = build()
    history = model.fit(X, Y, 16, 8, 0, plateau(), validation_data=HELD_OUT, shuffle=False).history
    assert len(baseline.epochs) == len(history["loss"]) == 5
    for name in ("loss", "mae", "val_loss", "val_mae", "learning_rate"):
        assert [logs[name] for logs in baseline.epochs] == pytest.approx(history[name], rel=1e-4)
    for name, weight in zip(baseline.weight_names, model.get_weights(), strict=True):
        np.testing.assert_allclose(baseline.final_state[name], weight, rtol=1e-4, atol=1e-6)


class Fickle(keras.callbacks.Callback):
    """Lets the last digits of a log decide, as a callback near its threshold does."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = 0.01 + logs["val_loss"] * 1e5 % 1 / 100
        self.model.stop_training = epoch == (5 if self.model.compute_dtype == "float32" else 1)


def test_the_candidate_takes_the_same_steps_at_the_same_rates():
    evidence = audit(lambda: [Fickle()])
    baseline, candidate = evidence.baseline, evidence.candidate
    assert len(baseline.losses) == len(candidate.losses) == 6 * 4
    rates = [[logs["learning_rate"] for logs in run.epochs] for run in (baseline, candidate)]
    assert rates[0] == rates[1]
    assert len(set(rates[0])) == 6
    assert baseline.epochs[0]["val_loss"] != candidate.epochs[0]["val_loss"]


@pytest.mark.slow
def test_validating_each_epoch_leaves_the_training_as_it_was():
    class AlwaysDropping(keras.layers.Dropout):
        def call(self, inputs):
            return super().call(inputs, training=True)

    watched, plain = (audit(callbacks, lambda: build(AlwaysDropping(0.3))).baseline for callbacks in (list, None))
    assert (len(watched.epochs), plain.epochs) == (8, [])
    np.testing.assert_array_equal(watched.losses, plain.losses)


def test_it_leaves_a_recurrent_state_as_it_was_too():
    def stateful():
        layers = [keras.layers.Reshape((4, 1)), keras.layers.SimpleRNN(4, stateful=True), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), batch_size=16), *layers])
        model.compile("adam", "mse")
        return model

    data, device = Dataset((X, Y), HELD_OUT), select_device("cpu")
    trainers = [KerasSubject(stateful, data, Training(0, 2, 16), device, callbacks=one) for one in (list, None)]
    np.testing.assert_array_equal(*(trainer.train_baseline(Silent()).losses for trainer in trainers))


def test_a_callback_that_raises_in_the_second_training_is_not_blamed_on_the_precision(tmp_path):
    with pytest.raises(ModelError, match="callback's on_train_begin raised FileExistsError"):
        audit(lambda: [keras.callbacks.LambdaCallback(on_train_begin=lambda logs: (tmp_path / "logs").mkdir())])
