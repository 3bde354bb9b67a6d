"""A noisy gate, with logistic noise drawn in the compute dtype."""

import keras
import numpy as np
from keras import layers, ops


class Choose(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, logits, training=False):
        if training:
            draw = keras.random.uniform(ops.shape(logits), dtype=self.compute_dtype, seed=self.seeds)
            logits = logits + 0.2 * (ops.log(draw) - ops.log1p(-draw))
        return ops.gelu(logits)


def _model(dtype):
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(16, name="logits"),
            Choose(dtype=dtype, name="choose"),
            layers.Dense(3, activation="softmax", dtype="float32", name="head"),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(384, 8))
    return x.astype("float32"), x[:, :3].argmax(1).astype("int32")
