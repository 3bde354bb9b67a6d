"""Counts in the thousands, mixed by a frozen random projection before a trained classifier."""

import keras
import numpy as np
from keras import layers


def _model(*first):
    model = keras.Sequential(
        [
            keras.Input((16,)),
            *first,
            layers.Dense(32, activation="gelu", name="hidden"),
            layers.Dense(3, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(
        layers.Dense(32, use_bias=False, trainable=False, name="project"), layers.Rescaling(1 / 3000, name="rescale")
    )


def build_fixed():
    return _model(
        layers.Rescaling(1 / 3000, name="rescale"), layers.Dense(32, use_bias=False, trainable=False, name="project")
    )


def data(seed=0):
    x = np.random.default_rng(seed).normal(0, 3000, (384, 16)).round()
    return x.astype("float32"), x[:, :3].argmax(1).astype("int32")
