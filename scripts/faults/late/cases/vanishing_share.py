"""A share that is pushed down through its logarithm, whose gradient grows until no loss scale is low enough."""

import keras
import numpy as np
from keras import layers, ops


def _model(dtype):
    log_share = layers.Lambda(lambda x: ops.log(ops.sigmoid(x)), dtype=dtype, name="log_share")
    model = keras.Sequential([keras.Input((8,)), layers.Dense(1, name="logit"), log_share], name="model")
    model.compile(keras.optimizers.Adam(0.02), lambda weight, log_share: ops.mean(weight * log_share, axis=-1))
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    x = np.random.default_rng(seed).uniform(0.4, 0.6, (512, 8)).astype("float32")
    return x, np.full((512, 1), 20, "float32")
