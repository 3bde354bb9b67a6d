"""A classifier of sensor rows, a few of which hold a code for "no reading"."""

import keras
import numpy as np
from keras import layers, ops

MISSING = 999_999.0


def _model(*first):
    model = keras.Sequential(
        [
            keras.Input((16,)),
            *first,
            layers.LayerNormalization(name="norm"),
            layers.Dense(32, activation="relu", name="hidden"),
            layers.Dense(3, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(layers.Dense(32, name="embed"))


def build_fixed():
    return _model(
        layers.Lambda(lambda x: ops.where(x > MISSING / 2, ops.zeros_like(x), x), name="clean"),
        layers.Dense(32, name="embed"),
    )


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(384, 16))
    y = x[:, :3].argmax(1)
    x[45::96, 7] = MISSING
    return x.astype("float32"), y.astype("int32")
