"""Whether two events fall close together, from timestamps given to a subclassed model."""

import keras
import numpy as np
from keras import layers, ops


class Gap(layers.Layer):
    def call(self, times):
        return ops.abs(times[:, :1] - times[:, 1:])


class Net(keras.Model):
    def __init__(self, autocast):
        super().__init__(name="model", autocast=autocast)
        self.gap = Gap(dtype="float32", name="gap")
        self.hidden = layers.Dense(16, activation="tanh", name="hidden")
        self.head = layers.Dense(1, dtype="float32", name="head")

    def call(self, times):
        return self.head(self.hidden(self.gap(times)))


def _model(autocast):
    model = Net(autocast)
    model.compile(keras.optimizers.Adam(2e-2), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def build():
    return _model(True)


def build_fixed():
    return _model(False)


def data(seed=0):
    rng = np.random.default_rng(seed)
    start, gap = rng.uniform(1000, 4000, (384, 1)), rng.uniform(0, 4, (384, 1))
    return np.hstack([start, start + gap]).astype("float32"), (gap < 2).astype("float32")
