"""A model that float16 quietly ruins: its hand-written norm squares readings of several hundred.

python examples/rms_norm.py
"""

import keras
import numpy as np
from keras import layers, ops

import mpexp


class RmsNorm(layers.Layer):
    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-5)


def build():
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(24, name="project"),
            RmsNorm(name="norm"),
            layers.Dense(24, activation="gelu", name="hidden"),
            layers.Dense(3, activation="softmax", dtype="float32", name="head"),
        ]
    )
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    return model


def data():
    rng = np.random.default_rng(0)
    shape = rng.normal(size=(384, 8))
    size = rng.choice([20, 500], (384, 1), p=[0.7, 0.3])
    return shape * size, shape[:, :3].argmax(axis=1)


if __name__ == "__main__":
    report = mpexp.audit(build, data(), policy="mixed_float16", repair=True)
    print(report)

    repaired = mpexp.build_model(build, policy="mixed_float16", keep_float32=report.repair.keep_float32)
    repaired.fit(*data(), epochs=3, verbose=2, callbacks=[mpexp.PrecisionMonitor()])
