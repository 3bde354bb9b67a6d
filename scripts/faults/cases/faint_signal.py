"""Regression on targets of about 0.0001, in a model whose own dtype is float32."""

import keras
import numpy as np
from keras import layers


class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(name="model", **kwargs)
        self.hidden = layers.Dense(32, activation="tanh", name="hidden")
        self.out = layers.Dense(1, name="out")
        self.units = layers.Rescaling(1e-4, dtype="float32", name="units")

    def call(self, x):
        return self.units(self.out(self.hidden(x)))


def _model(dtype):
    model = Net(dtype=dtype)
    model.compile(keras.optimizers.Adam(1e-2, epsilon=1e-14), "mse")
    return model


def build():
    return _model("float32")


def build_fixed():
    return _model(None)


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(384, 6))
    return x.astype("float32"), (1e-4 * (np.sin(x[:, :1]) + rng.normal(0, 0.1, (384, 1)))).astype("float32")
