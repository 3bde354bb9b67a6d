"""A multilayer perceptron."""

from collections.abc import Sequence

import keras
from keras import layers

from mpexp.data.dataset import Dataset
from mpexp.models.head import finish, row_shape


def mlp(dataset: Dataset, optimizer: keras.Optimizer, *, hidden: Sequence[int] = (64, 32)) -> keras.Model:
    inputs = keras.Input(row_shape(dataset, "mlp", (0, 1, 2, 3, 4), "(rows, ...)"), name="features")
    h = inputs if inputs.ndim == 2 else layers.Flatten(name="flatten")(inputs)
    for index, units in enumerate(hidden, 1):
        h = layers.Dense(units, activation="relu", name=f"hidden_{index}")(h)
    return finish(inputs, h, dataset, optimizer, "mlp")
