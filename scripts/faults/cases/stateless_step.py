"""A classifier with its own training step, written for JAX."""

import jax
import keras
import numpy as np
from keras import layers


class Net(keras.Model):
    def __init__(self, scales):
        super().__init__(name="model")
        self.scales = scales
        self.hidden = layers.Dense(16, activation="relu", name="hidden")
        self.head = layers.Dense(3, dtype="float32", name="head")

    def call(self, x):
        return self.head(self.hidden(x))

    def train_step(self, state, batch):
        weights, frozen, slots, metrics = state

        def objective(weights):
            loss = self.loss(batch[1], self.stateless_call(weights, frozen, batch[0])[0])
            with keras.StatelessScope(list(zip(self.optimizer.variables, slots, strict=True))):
                return self.optimizer.scale_loss(loss) if self.scales else loss, loss

        gradients, loss = jax.grad(objective, has_aux=True)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return {"loss": loss}, (weights, frozen, slots, metrics)


def _model(scales):
    model = Net(scales)
    model.compile(keras.optimizers.SGD(0.2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(scales=False)


def build_fixed():
    return _model(scales=True)


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(384, 8))
    return x.astype("float32"), x[:, :3].argmax(1).astype("int32")
