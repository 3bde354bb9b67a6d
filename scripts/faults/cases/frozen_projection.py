"""Counts in the thousands, mixed by a frozen random projection before a trained classifier."""

import keras
import numpy as np
from keras import layers


def _model(before, after):
    model = keras.Sequential(
        [
            keras.Input((16,)),
            layers.Rescaling(before, name="before"),
            layers.Dense(32, use_bias=False, trainable=False, name="project"),
            layers.Rescaling(after, name="after"),
            layers.Dense(32, activation="gelu", name="hidden"),
            layers.Dense(3, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(1.0, 1 / 3000)


def build_fixed():
    return _model(1 / 3000, 1.0)


def data(seed=0):
    x = np.random.default_rng(seed).normal(0, 3000, (384, 16)).round()
    return x.astype("float32"), x[:, :3].argmax(1).astype("int32")
