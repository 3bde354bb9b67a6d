"""Recurrent layers that carry their state from one batch to the next."""

import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.training.first_call import call_once
from tests.small import blamed, tensorflow_only

pytestmark = [pytest.mark.slow, tensorflow_only]

WAVE = np.sin(np.arange(4097, dtype="float32") / 10)
X, Y = WAVE[:-1].reshape(512, 8, 1), WAVE[8::8, None]


def network(*middle):
    model = keras.Sequential([keras.Input((8, 1), batch_size=32), *middle, layers.Dense(1, dtype="float32")])
    model.compile("adam", "mse")
    return model


def running_sum():
    starts = {"kernel_initializer": keras.initializers.Constant(200), "recurrent_initializer": "identity"}
    total = layers.SimpleRNN(4, None, use_bias=False, stateful=True, trainable=False, name="sum", **starts)
    return network(total, layers.Rescaling(1e-5, dtype="float32"))


def test_a_healthy_one_passes():
    def build():
        return network(layers.LSTM(16, stateful=True))

    report = mpexp.audit(build, (X, Y), "mixed_float16", epochs=3)
    assert report.passed, report
    assert not report.coverage.unexamined


def test_a_state_that_overflows_after_many_batches_is_replayed_as_it_was():
    # It grows by about 1,600 a batch, and an epoch has 16.
    report = mpexp.audit(running_sum, (X + 1, Y), "mixed_float16", epochs=3)
    assert blamed(report) == [("sum/simple_rnn_cell", "overflow")]


def test_a_state_that_stalls_is_not_mistaken_for_sampling():
    report = mpexp.scan(running_sum, np.full((2048, 8, 1), 0.05, "float32"), "mixed_bfloat16")
    # The replay of a row starts without the state, so no experiment shows the operation.
    assert blamed(report) == [("sum/simple_rnn_cell", "cause not found")]


def test_the_first_call_leaves_no_state_behind():
    model = running_sum()
    call_once(model, (X[:32] + 1, Y[:32]), None)
    assert not model.get_layer("sum").states[0].numpy().any()
