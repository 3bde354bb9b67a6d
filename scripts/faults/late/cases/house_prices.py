"""A regression whose output grows to half of float16's range, and stays there."""

import keras
import numpy as np
from keras import layers


def build():
    hidden = [layers.Dense(32, activation="relu", name=name) for name in ("first", "second")]
    model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1, name="price")], name="model")
    model.compile(keras.optimizers.Adam(5e-3), "mae")
    return model


def data(seed=0):
    x = np.random.default_rng(seed).uniform(size=(512, 8)).astype("float32")
    return x, 20_000 + 12_000 * x[:, :1]
