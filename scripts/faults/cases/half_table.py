"""A bias table created in the compute dtype, where small updates round away."""

import keras
import numpy as np
from keras import layers, ops


class Table(layers.Layer):
    def stored_as(self):
        return self.compute_dtype

    def build(self, shape):
        self.rows = self.add_weight(shape=(8, 1), initializer="ones", dtype=self.stored_as(), name="rows")

    def call(self, ids):
        return ops.take(self.rows, ids, axis=0)


class TableV2(Table):
    def stored_as(self):
        return self.variable_dtype


def _model(table):
    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, layers.Identity(dtype="float32", name="head")(layers.ReLU()(table(name="table")(ids))))
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    return model


def build():
    return _model(Table)


def build_fixed():
    return _model(TableV2)


def data(seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 8, 384)
    return ids.astype("int32"), (1.25 + rng.normal(0, 0.05, (384, 1))).astype("float32")
