"""A value network that bootstraps from itself with a discount above 1, so that its values grow by a factor a step."""

import keras
import numpy as np
from keras import layers, ops


def _model(discount):
    def loss(reward, value):
        target = ops.stop_gradient(reward + discount * value)
        return ops.mean(ops.square(value - target), axis=-1) / 64

    inputs = keras.Input((8,))
    hidden = layers.Dense(16, activation="sigmoid", trainable=False, name="features")(inputs)
    model = keras.Model(inputs, layers.Dense(1, name="value")(hidden), name="model")
    model.compile(keras.optimizers.SGD(3.0), loss)
    return model


def build():
    return _model(1.25)


def build_fixed():
    return _model(0.999)


def data(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(512, 8)).astype("float32"), rng.uniform(1, 3, (512, 1)).astype("float32")
