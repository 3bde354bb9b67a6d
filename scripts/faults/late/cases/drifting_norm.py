"""A normalisation written by hand, behind weights that nothing holds back. Its output stays near 1 throughout."""

import keras
import numpy as np
from keras import layers, ops


class RootMeanSquare(keras.Layer):
    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-4)


def _model(dtype):
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(32, activation="relu", name="first"),
            layers.Dense(32, activation="relu", name="second"),
            layers.Dense(32, name="third"),
            RootMeanSquare(dtype=dtype, name="norm"),
            layers.Dense(4, dtype="float32", name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.Lion(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(512, 8)).astype("float32")
    return x, x[:, :4].argmax(axis=1)
