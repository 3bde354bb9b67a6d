"""Calls a method of a model that a scan examines in the place of `predict`."""

from typing import Any

import keras
import numpy as np

from mpexp.errors import ModelError
from mpexp.keras_support.tensors import as_tensors, dtype_of, is_tensor


def call_method(model: keras.Model, method: str, x: Any) -> Any:
    """It gets tensors, and text as a list of strings."""
    function = getattr(model, method, None)
    if not callable(function):
        raise ModelError(
            f"The model has no method {method!r}. Name one that takes a batch of inputs, such as generate."
        )
    return function(x.tolist() if _is_text(x) and isinstance(x, np.ndarray) else as_tensors(x))


def writes_text(outputs: Any) -> bool:
    return any(map(_is_text, keras.tree.flatten(outputs)))


def added_words(x: Any, outputs: Any) -> list[list[str]]:
    """Gives the words of each text, without the prompt that it repeats."""
    texts = _strings(outputs)
    prompts = _strings(x)
    if len(prompts) == len(texts):
        texts = [text.removeprefix(prompt) for text, prompt in zip(texts, prompts, strict=True)]
    return [text.split() for text in texts]


def _strings(nested: Any) -> list[str]:
    values = [value for leaf in keras.tree.flatten(nested) if _is_text(leaf) for value in np.ravel(leaf)]
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    return isinstance(value, str | bytes) or (is_tensor(value) and dtype_of(value) == "string")
