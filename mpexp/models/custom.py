"""The user's own model, from a function, a saved file or a preset."""

from typing import Any

import keras

from mpexp.data.dataset import Dataset
from mpexp.errors import ModelError
from mpexp.keras_support.building import require_model
from mpexp.keras_support.loading import load_retyped
from mpexp.models.presets import preset
from mpexp.parts.sources import is_preset, load_function, with_arguments


def custom(
    dataset: Dataset,
    optimizer: keras.Optimizer,
    *,
    source: str,
    loss: str | None = None,
    module: str | None = None,
    args: dict[str, Any] | None = None,
    task: str | None = None,
) -> keras.Model:
    """`loss` (a Keras name or `file.py:function`) and `optimizer` apply only to a model that is not compiled.

    `args` go to a function or to `from_preset`. `module` defines the custom layers of a `.keras` file, and `task` names
    a preset's class.
    """
    if source.lower().endswith(".keras"):
        model = load_retyped(source, module)
    elif is_preset(source):
        model = preset(source, dataset, task, args or {})
    else:
        model = with_arguments("model.args", source, args)()
    require_model(model, source)
    if not model.compiled and loss is not None:
        model.compile(optimizer, load_function(loss) if ":" in loss else _named_loss(loss))
    return model


def _named_loss(name: str) -> object:
    try:
        return keras.losses.get(name)
    except ValueError:
        names = [key for key in dir(keras.losses) if key.islower() and "_" in key.strip("_")]
        raise ModelError(f"model.loss={name} is not a Keras loss. Choose from: {', '.join(names)}.") from None
