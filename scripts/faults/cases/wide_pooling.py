"""Healthy: a convolutional network with noise, normalisation and an average over 1,024 positions."""

import keras
import numpy as np
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((64, 64, 1)),
            layers.GaussianNoise(0.1),
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(8, 3, padding="same"),
            layers.GroupNormalization(2),
            layers.Activation("relu"),
            layers.SpatialDropout2D(0.1),
            layers.AveragePooling2D(32),
            layers.Flatten(),
            layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(2e-2), "sparse_categorical_crossentropy")
    return model


def data(seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, 96)
    stripes = np.sin(np.arange(64) * 1.5)[:, None] * np.ones(64)
    x = np.where(y[:, None, None], stripes, stripes.T) + rng.normal(size=(96, 64, 64))
    return x[..., None].astype("float32"), y.astype("int32")
