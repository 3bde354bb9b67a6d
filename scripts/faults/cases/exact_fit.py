"""Healthy: noise-free targets in the hundreds, so the loss falls by orders of magnitude and the scale must drop."""

import keras
import numpy as np
from keras import layers


def build():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(32, activation="relu"), layers.Dense(32), layers.Dense(1, dtype="float32")]
    )
    model.compile(keras.optimizers.Adam(5e-2), "mse")
    return model


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(384, 4))
    return x.astype("float32"), (100 * x.sum(axis=1, keepdims=True)).astype("float32")
