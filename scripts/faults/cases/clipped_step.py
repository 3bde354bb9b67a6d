"""A classifier whose hand-written training step limits the size of each update."""

import keras
import numpy as np
from keras import layers, ops

LIMIT = 1.0


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="model")
        self.hidden = layers.Dense(16, activation="relu", name="hidden")
        self.head = layers.Dense(3, dtype="float32", name="head")

    def call(self, x):
        return self.head(self.hidden(x))

    def objective(self, weights, x, y):
        logits, _ = self.stateless_call(weights, self.non_trainable_variables, x)
        return self.optimizer.scale_loss(self.loss(y, logits))

    def limit(self):
        return LIMIT

    def train_step(self, batch):
        x, y = batch
        self.metrics[0].update_state(self.loss(y, self(x)))
        grads = ops.grad(self.objective)(self.trainable_variables, x, y)
        norm = ops.sqrt(sum(ops.sum(ops.square(g)) for g in grads))
        grads = [g * ops.minimum(1.0, self.limit() / norm) for g in grads]
        self.optimizer.apply(grads, self.trainable_variables)
        return {"loss": self.metrics[0].result()}


class NetV2(Net):
    def limit(self):
        return self.optimizer.scale_loss(LIMIT)


def _model(net):
    model = net()
    model.compile(
        keras.optimizers.SGD(0.05, momentum=0.8), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    return model


def build():
    return _model(Net)


def build_fixed():
    return _model(NetV2)


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(384, 8))
    return x.astype("float32"), x[:, :3].argmax(1).astype("int32")
