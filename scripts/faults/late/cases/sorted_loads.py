"""Rows sorted by size, so that the values climb to two thirds of float16's range in each epoch, and start again."""

import keras
import numpy as np
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Rescaling(1 / 40_000, name="scale"),
            layers.Dense(16, activation="relu", name="hidden"),
            layers.Dense(1, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile("adam", "mse")
    return model


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = (np.linspace(0.3, 1, 3200)[:, None] * rng.uniform(0, 43_000, (3200, 8))).astype("float32")
    return x, x[:, :1] / 40_000
