"""Recordings of which every sixth batch is far louder, and a layer that remembers few steps for its scales."""

import keras
import numpy as np
from keras import layers


def _model(history):
    policy = keras.dtype_policies.QuantizedFloat8DTypePolicy("float8", "mixed_bfloat16", history)
    model = keras.Sequential(
        [
            keras.Input((16,)),
            layers.Dense(32, use_bias=False, dtype=policy, name="filters"),
            layers.UnitNormalization(name="level"),
            layers.Dense(32, activation="gelu", name="hidden"),
            layers.Dense(3, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Adam(2e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(2)


def build_fixed():
    return _model(1024)


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(384, 16))
    loud = np.arange(384) // 32 % 6 == 0
    return (x * np.where(loud, 100, 1)[:, None]).astype("float32"), x[:, :3].argmax(1).astype("int32")
