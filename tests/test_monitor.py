import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax

import mpexp
from tests.small import compiled, data, stack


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
