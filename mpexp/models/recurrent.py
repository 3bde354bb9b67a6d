"""One recurrent layer over a sequence of vectors."""

import keras
from keras import layers

from mpexp.data.dataset import Dataset
from mpexp.models.head import finish, row_shape


def gru(dataset: Dataset, optimizer: keras.Optimizer, *, units: int = 32) -> keras.Model:
    return _around(layers.GRU(units, name="gru"), dataset, optimizer)


def lstm(dataset: Dataset, optimizer: keras.Optimizer, *, units: int = 32) -> keras.Model:
    if keras.backend.backend() == "jax":
        # JAX has cuDNN's LSTM only in float32, and crashes in half precision. Keras would not save `use_cudnn=False`.
        return _around(layers.RNN(layers.LSTMCell(units, name="lstm_cell"), name="lstm"), dataset, optimizer)
    return _around(layers.LSTM(units, name="lstm"), dataset, optimizer)


def _around(layer: layers.RNN, dataset: Dataset, optimizer: keras.Optimizer) -> keras.Model:
    inputs = keras.Input(row_shape(dataset, layer.name, (2,), "(rows, steps, features)"), name="sequence")
    return finish(inputs, layer(inputs), dataset, optimizer, f"{layer.name}_network")
