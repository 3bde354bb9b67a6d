import time

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax

import mpexp
from tests.small import compiled, data, stack, tensorflow_only


def fit(model, x, y, monitor, **options):
    steps = []
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(dict(logs)))
    history = model.fit(x, y, shuffle=False, verbose=0, callbacks=[monitor, reader], **options).history
    return steps, history


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_norms_are_unscaled_and_add_up_repeated_sparse_rows(policy):
    def build():
        table = layers.Embedding(50, 3, name="table")
        return compiled(keras.Sequential([keras.Input((), dtype="int32"), table, layers.Identity(dtype="float32")]))

    ids, labels = np.array([7, 7, 7, 2]), np.array([0, 0, 1, 2])
    model = mpexp.build_model(build, policy)
    expected = np.zeros((50, 3))
    np.add.at(expected, ids, (softmax(model.get_weights()[0][ids], axis=1) - np.eye(3)[labels]) / 4)
    (step,), _ = fit(model, ids, labels, mpexp.PrecisionMonitor(per_weight=True))
    assert step["grad_norm/table/embeddings"] == step["grad_norm"] == pytest.approx(np.linalg.norm(expected), rel=2e-3)
    assert step["loss_scale"] == (2**15 if policy == "mixed_float16" else 1)


def test_it_changes_nothing_and_works_after_and_before_a_plain_fit():
    weights = []
    for callbacks in ([], [mpexp.PrecisionMonitor()]):
        keras.utils.set_random_seed(0)
        model = mpexp.build_model(stack)
        histories = [model.fit(*data(), shuffle=False, verbose=0, callbacks=c).history for c in ([], callbacks, [])]
        weights.append(model.get_weights()[0])
    np.testing.assert_array_equal(*weights)
    assert ["grad_norm" in history for history in histories] == [False, True, False]
    assert not {"apply", "stateless_apply"} & set(vars(model.optimizer))


class AsyncReader(keras.callbacks.Callback):
    """Lets Keras call it from other threads, and has every other batch overtaken there."""

    async_safe = True

    def __init__(self):
        super().__init__()
        self.logs = {}

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.logs[self.epoch, batch] = dict(logs)
        time.sleep(0.02 * (batch % 2))


@pytest.mark.parametrize("options", [{}, {"per_layer": True}], ids=["plain", "headroom"])
def test_steps_that_are_read_late_and_out_of_order_log_what_they_do_when_waited_for(options):
    def logged(*others):
        keras.utils.set_random_seed(0)
        reader, monitor = AsyncReader(), mpexp.PrecisionMonitor(**options)
        callbacks = [AsyncReader(), monitor, reader, *others]
        run = mpexp.build_model(stack).fit(*data(), 8, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return reader.logs, run.history

    waiting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    late, waited_for = logged(), logged(waiting)
    assert late == waited_for
    assert len({step["grad_norm"] for step in late[0].values()}) > 4


def test_keras_need_not_wait_for_a_step_unless_an_incident_or_a_subclass_does(tmp_path):
    class Stopping(mpexp.PrecisionMonitor):
        def on_train_batch_end(self, batch, logs=None):
            super().on_train_batch_end(batch, logs)

    monitors = mpexp.PrecisionMonitor(headroom=True), mpexp.PrecisionMonitor(incident_dir=tmp_path), Stopping()
    assert [monitor.async_safe for monitor in monitors] == [True, False, False]


@pytest.mark.slow
def test_a_model_that_fit_builds_is_watched_from_its_first_step():
    logged = []
    for first in ([keras.Input((6,))], []):
        keras.utils.set_random_seed(0)
        model = compiled(keras.Sequential([*first, layers.Dense(8, name="hidden"), layers.Dense(3, name="head")]))
        logged.append(fit(model, *data(), mpexp.PrecisionMonitor(per_weight=True))[0])
    for built, unbuilt in zip(*logged, strict=True):
        assert unbuilt == pytest.approx(built)
        assert unbuilt["grad_norm/hidden/kernel"] > 0


@tensorflow_only
@pytest.mark.parametrize("mode", [{"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}])
def test_a_layer_that_is_built_between_two_updates_is_watched_too(mode):
    import tensorflow as tf

    class Two(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Dense(1, use_bias=False, name=name) for name in "ab"]
            self.other = keras.optimizers.SGD()

        def train_step(self, x):
            for part, optimizer, factor in zip(self.parts, (self.optimizer, self.other), (3, 4), strict=True):
                with tf.GradientTape() as tape:
                    loss = factor * ops.mean(part(x))
                optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
            return {"loss": loss}

    model = Two()
    model.compile("sgd", **mode)
    steps, _ = fit(model, np.ones((64, 1), "float32"), None, mpexp.PrecisionMonitor(per_weight=True))
    names = ("grad_norm/a/kernel", "grad_norm/b/kernel", "grad_norm")
    assert [[step[name] for name in names] for step in steps] == [pytest.approx([3, 4, 5])] * 2


def test_a_collapse_is_counted_and_warned_of_once():
    model = mpexp.build_model(lambda: stack(layers.Lambda(lambda x: ops.exp(x + 20))))
    with pytest.warns(RuntimeWarning, match="collapsed") as caught:
        _, history = fit(model, *data(), mpexp.PrecisionMonitor(), epochs=6)
    assert sum("collapsed" in str(warning.message) for warning in caught) == 1
    assert history["skipped_steps"] == [4, 8, 12, 16, 20, 24]
    assert history["loss_scale"][-1] == 2.0 ** (15 - 23)


def test_skips_are_counted_inside_a_group_of_steps():
    model = mpexp.build_model(lambda: stack(layers.Lambda(lambda x: ops.exp(x + 20))))
    model.steps_per_execution = 3
    _, history = fit(model, *data(), mpexp.PrecisionMonitor(), epochs=2)
    assert history["skipped_steps"] == [4, 8]


def test_it_recovers_from_a_fit_that_raised():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model = mpexp.build_model(stack)
    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data(), verbose=0, callbacks=[mpexp.PrecisionMonitor(), stopper])
    logs, _ = fit(model, *data(), mpexp.PrecisionMonitor())
    assert all(step["grad_norm"] > 0 for step in logs)
    assert not {"apply", "stateless_apply"} & set(vars(model.optimizer))
