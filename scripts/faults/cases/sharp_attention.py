"""Healthy: a subclassed causal language model with tied embeddings, trained until its attention is sharp."""

import keras
import numpy as np
from keras import layers, ops


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = layers.RMSNormalization(), layers.LayerNormalization()
        self.attention = layers.MultiHeadAttention(2, 16)
        self.feed = keras.Sequential([layers.Dense(64, activation="swish"), layers.Dense(32), layers.Dropout(0.1)])

    def call(self, x):
        h = self.first(x)
        x = x + self.attention(h, h, use_causal_mask=True)
        return x + self.feed(self.second(x))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(10, 32), layers.Embedding(12, 32)
        self.blocks = [Block(), Block()]

    def call(self, ids):
        x = self.tokens(ids) + self.positions(ops.arange(12))
        for block in self.blocks:
            x = block(x)
        return ops.cast(ops.matmul(x, ops.transpose(ops.cast(self.tokens.embeddings, x.dtype))), "float32")


def build():
    model = Net()
    model.compile(keras.optimizers.AdamW(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def data(seed=0):
    ids = np.random.default_rng(seed).integers(0, 10, (384, 12)).astype("int32")
    return ids, np.concatenate([ids[:, :2], ids[:, :-2]], axis=1)
