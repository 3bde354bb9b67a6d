"""An ordinary training script. In float16 it learns nothing, and never gives a NaN."""

import keras
import numpy as np
from keras import layers, ops


class RmsNorm(layers.Layer):
    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-5)


x = np.random.default_rng(0).normal(0, 300, (640, 8))
y = x[:, :3].argmax(axis=1)

inputs = keras.Input((8,))
hidden = layers.Dense(32, "gelu")(RmsNorm()(inputs))
model = keras.Model(inputs, layers.Dense(3)(hidden))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
model.fit(x, y, epochs=20, validation_split=0.2)
model.save("model.keras")
