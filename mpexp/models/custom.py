"""The user's own model, from a function or a saved file."""

from typing import Any

import keras

from mpexp.data.dataset import Dataset
from mpexp.errors import ModelError
from mpexp.keras_support.loading import load_retyped
from mpexp.parts.sources import load_function, with_arguments


def custom(
    dataset: Dataset,
    optimizer: keras.Optimizer,
    *,
    source: str,
    loss: str | None = None,
    module: str | None = None,
    args: dict[str, Any] | None = None,
) -> keras.Model:
    """`loss` (a Keras name or `file.py:function`) and `optimizer` apply only to a model that is not compiled.

    `args` go to a function, and `module` defines the custom layers of a `.keras` file.
    """
    if source.lower().endswith(".keras"):
        model = load_retyped(source, module)
    else:
        model = with_arguments("model.args", source, args)()
    if not isinstance(model, keras.Model):
        raise ModelError(f"{source} returned {type(model).__name__}, not a Keras model. End it with `return model`.")
    if not model.compiled and loss is not None:
        model.compile(optimizer, load_function(loss) if ":" in loss else _named_loss(loss))
    return model


def _named_loss(name: str) -> object:
    try:
        return keras.losses.get(name)
    except ValueError:
        names = [key for key in dir(keras.losses) if key.islower() and "_" in key.strip("_")]
        raise ModelError(f"model.loss={name} is not a Keras loss. Choose from: {', '.join(names)}.") from None
