"""A regression on totals in the tens of thousands, whose output creeps up to them over many epochs."""

import keras
import numpy as np
from keras import layers


def _model(dtype):
    inputs = keras.Input((8,))
    hidden = layers.Dense(64, activation="tanh", trainable=False, name="features")(inputs)
    model = keras.Model(inputs, layers.Dense(1, dtype=dtype, name="total")(hidden), name="model")
    model.compile(keras.optimizers.Adam(2.0), "mae")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    x = np.random.default_rng(seed).normal(1, 1, (512, 8)).astype("float32")
    return x, 90_000 + 2_000 * x[:, :1]
