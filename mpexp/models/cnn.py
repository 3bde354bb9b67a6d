"""A small convolutional network."""

from collections.abc import Sequence

import keras
from keras import layers

from mpexp.data.dataset import Dataset
from mpexp.models.head import finish, row_shape


def cnn(
    dataset: Dataset,
    optimizer: keras.Optimizer,
    *,
    filters: Sequence[int] = (16, 32),
    kernel_size: int = 3,
    hidden: Sequence[int] = (64,),
) -> keras.Model:
    shape = row_shape(dataset, "cnn", (2, 3), "(rows, height, width) or (rows, height, width, channels)")
    inputs = keras.Input(shape, name="image")
    h = inputs if len(shape) == 3 else layers.Reshape((*shape, 1), name="channel")(inputs)
    for index, count in enumerate(filters, 1):
        h = layers.Conv2D(count, kernel_size, padding="same", activation="relu", name=f"conv_{index}")(h)
        h = layers.MaxPooling2D(padding="same", name=f"pool_{index}")(h)
    h = layers.Flatten(name="flatten")(h)
    for index, units in enumerate(hidden, 1):
        h = layers.Dense(units, activation="relu", name=f"hidden_{index}")(h)
    return finish(inputs, h, dataset, optimizer, "cnn")
