"""The three networks of Apache SINGA's half-precision comparison. Their heads follow the policy, as SINGA's do."""

import keras
from keras import layers

from mpexp.data.dataset import Dataset
from mpexp.data.singa import toy_draws


def toy(dataset: Dataset, optimizer: keras.Optimizer) -> keras.Model:
    """Builds SINGA's network of 2, 3 and 2 units, from the published first weights."""
    kernels = iter(toy_draws()[2])
    hidden, head = (
        layers.Dense(units, activation, kernel_initializer=keras.initializers.Constant(next(kernels)), name=name)
        for units, activation, name in ((3, "relu", "hidden"), (2, None, "head"))
    )
    return _compiled([keras.Input((2,)), hidden, head], optimizer)


def mlp(dataset: Dataset, optimizer: keras.Optimizer) -> keras.Model:
    stack = [layers.Flatten(name="flatten"), layers.Dense(100, "relu", **_options("hidden"))]
    return _compiled([keras.Input((28, 28, 1)), *stack, layers.Dense(10, **_options("head"))], optimizer)


def cnn(dataset: Dataset, optimizer: keras.Optimizer) -> keras.Model:
    stack = [
        _convolution(1, 20, "conv_1"),
        layers.MaxPooling2D(name="pool_1"),
        _convolution(20, 50, "conv_2"),
        layers.MaxPooling2D(name="pool_2"),
        layers.Flatten(name="flatten"),
        layers.Dense(500, "relu", **_options("hidden")),
    ]
    return _compiled([keras.Input((28, 28, 1)), *stack, layers.Dense(10, **_options("head"))], optimizer)


def _convolution(channels: int, filters: int, name: str) -> keras.Layer:
    """SINGA's Glorot counts the window in the fan-in only. Keras's counts it in both, and starts up to 3.4x smaller."""
    initializer = keras.initializers.RandomNormal(stddev=(2 / (5 * 5 * channels + filters)) ** 0.5)
    return layers.Conv2D(filters, 5, activation="relu", kernel_initializer=initializer, name=name)


def _options(name: str) -> dict[str, object]:
    return {"kernel_initializer": "glorot_normal", "name": name}


def _compiled(stack: list[keras.Layer], optimizer: keras.Optimizer) -> keras.Model:
    model = keras.Sequential(stack, name="singa")
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model
