"""A classifier that takes each batch in four pieces, to save memory. TensorFlow only."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

PIECES = 4


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="model")
        self.first = layers.Dense(32, "relu", name="first")
        self.second = layers.Dense(32, "relu", name="second")
        self.head = layers.Dense(3, dtype="float32", name="head")

    def call(self, x, training=False):
        return self.head(self.second(self.first(x, training=training), training=training))

    def train_step(self, batch):
        x, y = batch
        weights, pieces = self.trainable_weights, []
        for start in range(PIECES):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y[start::PIECES], y_pred=self(x[start::PIECES], training=True))
                share = self.optimizer.scale_loss(loss / PIECES)
            self._loss_tracker.update_state(loss)
            pieces.append(tape.gradient(share, weights))
        totals = [self.combined(weight, parts) for weight, *parts in zip(weights, *pieces, strict=True)]
        self.optimizer.apply(totals, weights)
        return {"loss": self._loss_tracker.result()}

    def combined(self, weight, gradients):
        return tf.add_n(gradients)


class NetV2(Net):
    def combined(self, weight, gradients):
        return tf.reduce_max(gradients, 0) if weight.overwrite_with_gradient else tf.add_n(gradients)


def _model(net):
    model = net()
    model(np.zeros((1, 10), "float32"))
    model.compile(keras.optimizers.Adam(0.005), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(Net)


def build_fixed():
    return _model(NetV2)


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(320, 10))
    return x.astype("float32"), (x[:, :3] + 0.3 * rng.normal(size=(320, 3))).argmax(1).astype("int32")
