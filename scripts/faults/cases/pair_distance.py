"""Similarity of two items by Euclidean distance, where some pairs are identical."""

import keras
import numpy as np
from keras import layers, ops


class Distance(layers.Layer):
    def call(self, pair):
        return ops.sqrt(ops.sum(ops.square(pair[0] - pair[1]), axis=-1, keepdims=True) + 1e-9)


def _model(measure):
    left, right, tower = keras.Input((6,)), keras.Input((6,)), layers.Dense(8, name="tower")
    distance = measure([tower(left), tower(right)])
    model = keras.Model([left, right], layers.Dense(1, dtype="float32", name="head")(distance))
    model.compile(keras.optimizers.Adam(2e-2), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def build():
    return _model(Distance(name="distance"))


def build_fixed():
    return _model(Distance(name="distance", dtype="float32"))


def data(seed=0):
    rng = np.random.default_rng(seed)
    left, same = rng.normal(size=(384, 6)), rng.random((384, 1)) < 0.5
    right = np.where(same, left + rng.normal(0, 0.2, left.shape), rng.normal(size=left.shape))
    right[[150, 290]] = left[[150, 290]]
    return (left.astype("float32"), right.astype("float32")), same.astype("float32")
