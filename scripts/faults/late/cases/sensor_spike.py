"""Readings of which one, late in the data, is thousands of times too large. Nothing leads up to it."""

import keras
import numpy as np
from keras import layers, ops


def _model(dtype):
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Lambda(lambda x: ops.log1p(ops.square(x)), dtype=dtype, name="energy"),
            layers.Dense(16, name="hidden"),
            layers.BatchNormalization(name="norm"),
            layers.Dense(1, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(1e-2), "mse")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(4096, 8)).astype("float32")
    y = np.abs(x[:, :1])
    x[3210, 5] = 3000
    return x, y
