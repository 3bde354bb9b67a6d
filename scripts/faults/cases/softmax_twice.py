"""A softmax head whose loss is told that it gets logits."""

import keras
import numpy as np
from keras import layers


def _model(head, from_logits):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(16, "relu", name="hidden"), head], name="model")
    model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits))
    return model


def build():
    return _model(layers.Dense(3, "softmax", name="head"), from_logits=True)


def build_fixed():
    return _model(layers.Dense(3, "softmax", name="head", dtype="float32"), from_logits=False)


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(256, 4)).astype("float32")
    return x, x[:, :3].argmax(1).astype("int32")
