"""Scores candidate spans on a shelf, and in predict keeps the best of those that overlap."""

import keras
import numpy as np
from keras import layers, ops

SPANS, KINDS = 8, 12


class Prune(keras.Layer):
    def call(self, spans, kinds, scores):
        shelf = ops.cast(ops.arange(ops.shape(spans)[0]), spans.dtype)[:, None]
        apart = ops.reshape(spans + 2 * (shelf * KINDS + kinds)[..., None], (-1, 2))
        left, right, flat = apart[:, 0], apart[:, 1], ops.reshape(scores, (-1,))
        shared = ops.minimum(right[:, None], right) - ops.maximum(left[:, None], left)
        beaten = ops.logical_and(shared > 0.5 * (right - left), flat[:, None] < flat)
        return ops.where(ops.reshape(ops.any(beaten, axis=1), (-1, SPANS)), 0.0, scores)


class Finder(keras.Model):
    def __init__(self, dtype):
        super().__init__(name="model")
        self.hidden = layers.Dense(16, "relu", name="hidden")
        self.head = layers.Dense(1, "sigmoid", dtype="float32", name="head")
        self.prune = Prune(dtype=dtype, name="prune")

    def call(self, x):
        return self.head(self.hidden(x[..., 3:]))[..., 0]

    def predict_step(self, batch):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        return self.prune(x[..., :2], x[..., 2], self(x))


def _model(dtype):
    model = Finder(dtype)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    rng = np.random.default_rng(seed)
    left = np.repeat(rng.uniform(0, 0.3, (256, 2)) + np.array([0, 0.5]), SPANS // 2, axis=1) + rng.uniform(
        0, 0.01, (256, SPANS)
    )
    kinds = np.repeat(rng.integers(0, KINDS, (256, 2)), SPANS // 2, axis=1)
    looks = rng.normal(size=(256, SPANS, 4))
    x = np.concatenate([np.stack([left, left + 0.1, kinds], -1), looks], -1)
    y = 1 / (1 + np.exp(-looks[..., 0] - 0.3 * rng.normal(size=(256, SPANS))))
    return x.astype("float32"), y.astype("float32")
