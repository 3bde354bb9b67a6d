"""Healthy: a vector-quantised autoencoder, whose nearest code flips under any rounding."""

import keras
import numpy as np
from keras import layers, ops


class Quantise(layers.Layer):
    def build(self, shape):
        self.codes = self.add_weight(shape=(16, shape[-1]), initializer=keras.initializers.RandomNormal(stddev=0.7))

    def call(self, x):
        chosen = ops.take(
            self.codes, ops.argmin(ops.sum(ops.square(x[:, None] - self.codes), axis=-1), axis=-1), axis=0
        )
        self.add_loss(0.25 * ops.mean(ops.square(ops.cast(chosen - x, "float32"))))
        return x + ops.stop_gradient(chosen - x)


def build():
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(4), Quantise(), layers.Dense(16, "gelu"), layers.Dense(8, dtype="float32")]
    )
    model.compile(keras.optimizers.Adam(1e-2), "mse")
    return model


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(6, 8))[rng.integers(0, 6, 384)] + rng.normal(0, 0.3, (384, 8))).astype("float32")
    return x, x
