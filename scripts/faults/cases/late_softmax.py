"""Attention pooling with a softmax written by hand, in a layer that only exists after the first call."""

import keras
import numpy as np
from keras import layers, ops


class Weigh(layers.Layer):
    def shift(self, scores):
        return scores

    def call(self, scores):
        raised = ops.exp(self.shift(scores))
        return raised / ops.sum(raised, axis=1, keepdims=True)


class WeighV2(Weigh):
    def shift(self, scores):
        return scores - ops.max(scores, axis=1, keepdims=True)


class Pool(layers.Layer):
    def __init__(self, weigh, **kwargs):
        super().__init__(**kwargs)
        self.kind = weigh

    def build(self, shape):
        self.score, self.weigh = layers.Dense(1, name="score"), self.kind(name="weigh")
        self.score.build(shape)

    def call(self, x):
        return ops.sum(x * ops.cast(self.weigh(3 * self.score(x)), x.dtype), axis=1)


class Net(keras.Model):
    def __init__(self, weigh):
        super().__init__(name="model")
        self.pool, self.head = Pool(weigh, name="pool"), layers.Dense(1, dtype="float32", name="head")

    def call(self, x):
        return self.head(self.pool(x))


def _model(weigh):
    model = Net(weigh)
    model.compile(keras.optimizers.Adam(5e-2), "mse")
    return model


def build():
    return _model(Weigh)


def build_fixed():
    return _model(WeighV2)


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(384, 6, 3)).astype("float32")
    return x, np.take_along_axis(x[..., 1], x[..., 0].argmax(1)[:, None], 1)
