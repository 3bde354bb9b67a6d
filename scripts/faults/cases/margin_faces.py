"""Identity from features, through distances to prototypes written as |x|^2 - 2 x.p + |p|^2."""

import keras
import numpy as np
from keras import layers, ops


class Prototypes(layers.Layer):
    def build(self, shape):
        start = keras.initializers.RandomNormal(mean=12.0, stddev=0.5)
        self.centres = self.add_weight(shape=(4, shape[-1]), initializer=start, name="centres")

    def call(self, x):
        own, theirs = ops.sum(x * x, axis=-1, keepdims=True), ops.sum(ops.square(self.centres), axis=-1)
        return -(own - 2 * ops.matmul(x, ops.transpose(self.centres)) + theirs)


def _model(dtype):
    model = keras.Sequential(
        [
            keras.Input((16,)),
            Prototypes(dtype=dtype, name="distances"),
            layers.Rescaling(0.25),
            layers.Softmax(dtype="float32"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-2), "sparse_categorical_crossentropy")
    return model


def build():
    return _model(None)


def build_fixed():
    return _model("float32")


def data(seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 4, 384)
    return (12 + rng.normal(0, 0.6, (4, 16))[y] + rng.normal(0, 0.6, (384, 16))).astype("float32"), y.astype("int32")
