"""The user's own model, from a function or a saved file."""

from pathlib import Path

import keras

from mpexp.data.dataset import Dataset
from mpexp.errors import ModelError
from mpexp.models.saved import load_retyped
from mpexp.parts.sources import load_function, load_module


def custom(
    dataset: Dataset, optimizer: keras.Optimizer, *, source: str, loss: str | None = None, module: str | None = None
) -> keras.Model:
    """`loss` (a Keras name or `file.py:function`) and `optimizer` apply only to a model that is not compiled.

    `module` defines the custom layers of a `.keras` file.
    """
    if source.lower().endswith(".keras"):
        model = load_retyped(Path(source).expanduser(), load_module(module) if module else None)
    else:
        model = load_function(source)()
    if not isinstance(model, keras.Model):
        raise ModelError(f"{source} returned {type(model).__name__}, not a Keras model. End it with `return model`.")
    if not model.compiled:
        if loss is None:
            raise ModelError(
                f"The model from {source} is not compiled. Compile it there, or name its loss, "
                "as in model.loss=sparse_categorical_crossentropy or model.loss=file.py:function."
            )
        model.compile(optimizer, load_function(loss) if ":" in loss else _named_loss(loss))
    return model


def _named_loss(name: str) -> object:
    try:
        return keras.losses.get(name)
    except ValueError:
        names = [key for key in dir(keras.losses) if key.islower() and "_" in key.strip("_")]
        raise ModelError(f"model.loss={name} is not a Keras loss. Choose from: {', '.join(names)}.") from None
