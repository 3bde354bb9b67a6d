"""Attention that learns to pick one token. Its scores grow without end, and the softmax hides them."""

import keras
import numpy as np
from keras import layers


def _model(constraint):
    inputs = keras.Input((6, 8))
    tokens = layers.Dense(16, kernel_constraint=constraint, name="embed")(inputs)
    attend = layers.MultiHeadAttention(2, 8, dropout=0.1, kernel_constraint=constraint, name="attention")
    mixed = layers.LayerNormalization(name="norm")(attend(tokens, tokens))
    outputs = layers.Dense(2, dtype="float32", name="head")(layers.GlobalAveragePooling1D(name="pool")(mixed))
    model = keras.Model(inputs, outputs, name="model")
    model.compile(keras.optimizers.Lion(0.03), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build():
    return _model(None)


def build_fixed():
    return _model(keras.constraints.MaxNorm(1.0))


def data(seed=0):
    x = np.random.default_rng(seed).normal(size=(512, 6, 8)).astype("float32")
    return x, (x[np.arange(512), x[..., 0].argmax(axis=1), 1] > 0).astype("int32")
