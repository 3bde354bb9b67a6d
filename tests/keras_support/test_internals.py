"""What mpexp assumes of Keras's private parts."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import layers, ops

from mpexp import backend
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Silent
from mpexp.keras_support import internals
from mpexp.settings import Training
from mpexp.subject.draws import paired_draws
from mpexp.subject.runner import Habits, Runner
from mpexp.training.feed import Feed
from tests.small import compiled, data, stack


def test_calls_are_intercepted_before_the_cast_and_with_their_context():
    seen, inner = [], layers.Dropout(0.5, dtype="mixed_float16")
    outer = keras.Sequential([keras.Input((2,)), inner])

    def intercept(layer, call, args, kwargs):
        seen.append((layer, keras.backend.standardize_dtype(args[0].dtype), internals.call_context()))
        return call(*args, **kwargs)

    with internals.intercepting_calls(intercept):
        outer(ops.ones((1, 2)), training=True)
    outer(ops.ones((1, 2)))
    assert seen == [(outer, "float32", {}), (inner, "float32", {"training": True})]


def test_a_layer_called_alone_gets_training_from_the_context():
    with internals.inside_call({"training": True}):
        dropped = layers.Dropout(0.5)(ops.ones((1, 64)))
    assert set(np.unique(dropped)) == {0, 2}
    assert internals.call_context() == {}


def test_construction_is_seen_and_leaves_configs_whole():
    class Plain(layers.Layer):
        pass

    made = []
    with internals.on_construction(made.append):
        objects = [Plain(name="plain"), keras.losses.Huber(), keras.optimizers.SGD()]
    layers.Dense(1)
    assert made == objects
    assert Plain.from_config(objects[0].get_config()).name == "plain"


def test_a_direct_feed_trains_as_arrays_do():
    arrays = (*data(80), np.linspace(0, 2, 80))
    ours, plain = (compiled(keras.Sequential([keras.Input((6,)), layers.Dense(3)])) for _ in range(2))
    plain.set_weights(ours.get_weights())
    feed = Feed(Dataset(arrays), Training(epochs=2))
    Runner(ours, feed, nullcontext, Habits()).train(feed.schedule, {}, backend.active().executions[0], Silent())
    plain.fit(arrays[0], arrays[1], sample_weight=arrays[2], epochs=2, shuffle=False, verbose=0)
    assert not internals.has_strategy(ours)
    for got, expected in zip(ours.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_own_variables_add_up_to_the_models():
    model = stack(layers.BatchNormalization(), layers.Dropout(0.1))
    own = [v for layer in internals.sublayers(model) for v in internals.own_variables(layer)]
    assert list(map(id, own)) == list(map(id, model.variables))


def test_compiled_losses_are_listed_once_computed():
    model = stack()
    internals.compute_loss(model, None, ops.zeros((1,)), ops.zeros((1, 3)), None, False)
    assert internals.compiled_losses(model) == [((), model.loss)]


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("kind", [layers.Dropout, layers.GaussianNoise, layers.SpatialDropout1D, layers.AlphaDropout])
def test_half_precision_draws_what_float32_draws(kind, dtype):
    with paired_draws():
        full, half = (kind(0.5, seed=1, dtype=d)(ops.ones((8, 4, 16)), training=True) for d in ("float32", dtype))
    np.testing.assert_allclose(ops.cast(half, "float32"), full, atol=0.03)


def test_a_paired_uniform_draw_keeps_the_formats_exact_zeros():
    with paired_draws():
        draw = np.asarray(ops.cast(keras.random.uniform((4096,), dtype="bfloat16", seed=0), "float32"))
    assert (draw.min(), draw.max()) == (0, 1 - 2**-7)
