"""A rate with a log link, which climbs towards counts in the hundreds of thousands."""

import keras
import numpy as np
from keras import layers, ops


def _model(dtype):
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(32, name="hidden"),
            layers.BatchNormalization(name="norm"),
            layers.Activation("sigmoid", name="squash"),
            layers.Dropout(0.05, name="drop"),
            layers.Dense(1, name="log_rate"),
            layers.Lambda(ops.exp, dtype=dtype, name="rate"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(3e-3), "msle")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(512, 8)).astype("float32")
    return x, np.exp(13 + 0.2 * x[:, :1])
