"""Pressures near 1,000 that vary by a few percent, centred only after the first layer."""

import keras
import numpy as np
from keras import layers


def _model(offset):
    model = keras.Sequential(
        [
            keras.Input((16,)),
            layers.Rescaling(1.0, offset, name="shift"),
            layers.Dense(32, use_bias=False, name="mix"),
            layers.BatchNormalization(momentum=0.5, name="norm"),
            layers.Dense(32, activation="gelu", name="hidden"),
            layers.Dense(3, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(0.0)


def build_fixed():
    return _model(-1000.0)


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(384, 16))
    return (1000 + 30 * x).astype("float32"), x[:, :3].argmax(1).astype("int32")
