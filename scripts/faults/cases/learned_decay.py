"""A leaky sum whose decay, stored as a float32 weight, is rounded when the layer reads it."""

import keras
import numpy as np
from keras import layers, ops


class Leak(layers.Layer):
    def build(self, shape):
        self.decay = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.9985), trainable=False)

    def call(self, x):
        age = ops.arange(x.shape[1] - 1, -1, -1, dtype="float32")
        weights = ops.power(ops.cast(self.decay, "float32"), 20 * age)
        return ops.sum(x * ops.cast(weights, x.dtype)[:, None], axis=1)


def _model(dtype):
    model = keras.Sequential(
        [
            keras.Input((64, 1)),
            Leak(dtype=dtype, name="leak"),
            layers.Dense(4),
            layers.Dense(1, dtype="float32", name="head"),
        ]
    )
    model.compile(keras.optimizers.Adam(5e-2), "mse")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(384, 64, 1))
    y = 0.3 * (x[..., 0] * 0.9985 ** (20 * np.arange(63, -1, -1))).sum(1, keepdims=True)
    return x.astype("float32"), (y + rng.normal(0, 0.1, y.shape)).astype("float32")
