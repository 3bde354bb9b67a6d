"""Kiln output from process settings, trained with a second, slowly moving copy of the weights."""

import keras
import numpy as np
from keras import layers, ops

PERIOD, PULL = 4, 0.5


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="model")
        plain = {"use_bias": False, "kernel_initializer": "orthogonal"}
        self.stack = [layers.Dense(16, name=f"hidden_{i}", **plain) for i in range(5)]
        self.head = layers.Dense(1, dtype="float32", name="head", **plain)

    def build(self, shape):
        self.call(ops.zeros((1, shape[-1])))
        self.seen = self.add_weight(shape=(), dtype="int32", initializer="zeros", trainable=False, name="seen")
        self.copies = [
            self.add_weight(shape=w.shape, initializer="zeros", trainable=False, autocast=False, name=f"copy_{i}")
            for i, w in enumerate(self.trainable_weights)
        ]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return self.head(x)

    def opening(self, applied):
        return ops.logical_and(applied, ops.equal(self.seen, 0))

    def train_step(self, batch):
        before = [ops.copy(w) for w in self.trainable_weights]
        count = ops.copy(self.optimizer.iterations)
        logs = super().train_step(batch)
        opening = self.opening(ops.greater(self.optimizer.iterations, count))
        self.seen.assign_add(1)
        due = ops.equal(ops.mod(self.seen, PERIOD), 0)
        for weight, old, copy in zip(self.trainable_weights, before, self.copies, strict=True):
            anchor = ops.where(opening, old, copy)
            blend = anchor + PULL * (weight - anchor)
            copy.assign(ops.where(due, blend, anchor))
            weight.assign(ops.where(due, blend, weight))
        return logs


class NetV2(Net):
    def opening(self, applied):
        return ops.equal(self.seen, 0)


def _model(net):
    model = net()
    model.build((None, 8))
    model.compile(keras.optimizers.SGD(0.002), "mse")
    return model


def build():
    return _model(Net)


def build_fixed():
    return _model(NetV2)


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(384, 8))
    y = 4 * x[:, :3].sum(1, keepdims=True) + 0.7 * rng.normal(size=(384, 1))
    return x.astype("float32"), y.astype("float32")
