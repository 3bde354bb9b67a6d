"""A classifier that takes each batch in four pieces, to save memory. TensorFlow only."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

PIECES = 4


class Net(keras.Model):
    def __init__(self, careful):
        super().__init__(name="model")
        self.careful = careful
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
        kept = [self.careful and weight.overwrite_with_gradient for weight in weights]
        totals = [
            tf.reduce_max(one, 0) if keep else tf.add_n(one)
            for keep, one in zip(kept, zip(*pieces, strict=True), strict=True)
        ]
        self.optimizer.apply(totals, weights)
        return {"loss": self._loss_tracker.result()}


def _model(careful):
    model = Net(careful)
    model(np.zeros((1, 10), "float32"))
    model.compile(keras.optimizers.Adam(0.005), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(False)


def build_fixed():
    return _model(True)


def data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(320, 10))
    return x.astype("float32"), (x[:, :3] + 0.3 * rng.normal(size=(320, 3))).argmax(1).astype("int32")
