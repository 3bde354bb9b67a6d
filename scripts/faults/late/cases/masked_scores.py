"""Scores masked with float16's most negative number, which is as near the limit as can be, and never moves."""

import keras
import numpy as np
from keras import layers, ops


def build():
    inputs = keras.Input((8,))
    scores = layers.Dense(8, name="scores")(inputs)
    masked = layers.Lambda(lambda pair: ops.where(pair[0] > -1, pair[1], -65504.0), name="mask")([inputs, scores])
    model = keras.Model(inputs, layers.Softmax(dtype="float32", name="choice")(masked), name="model")
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(512, 8)).astype("float32")
    return x, x.argmax(axis=1)
