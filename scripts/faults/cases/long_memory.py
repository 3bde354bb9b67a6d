"""Healthy: bidirectional LSTM and GRU layers with dropout over masked text, ending in a half-precision sigmoid."""

import keras
import numpy as np
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((40,), dtype="int32"),
            layers.Embedding(30, 16, mask_zero=True),
            layers.Bidirectional(layers.LSTM(12, dropout=0.1, return_sequences=True)),
            layers.GRU(12, recurrent_dropout=0.1),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-2), "binary_crossentropy")
    return model


def data(seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 30, (256, 40))
    ids[np.arange(40) >= rng.integers(20, 41, (256, 1))] = 0
    return ids.astype("int32"), (ids == 7).any(axis=1, keepdims=True).astype("float32")
