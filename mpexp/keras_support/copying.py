"""Builds a model that exists again, under whatever policy is in force. The original is only read."""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from mpexp.errors import ModelError, raise_if_out_of_memory, summarise
from mpexp.keras_support import internals
from mpexp.keras_support.loading import from_config, note_source
from mpexp.keras_support.paths import layer_paths

WAY_OUT = "Give mpexp a function that builds the model, and that calls set_weights(model.get_weights()) on it."
OF_KERAS = {"name", "built", "stop_training", "stop_evaluating", "stop_predicting", "compiled", "loss"}


def copier_of(model: keras.Model, compiled: bool = True) -> Callable[[], keras.Model]:
    """Gives a builder of copies, with the weights as they are now. Without `compiled`, they need only predict."""
    functions: list[Callable[..., Any]] = []
    try:
        with internals.noting_custom_objects() as objects, internals.functions_by_reference(functions):
            config = keras.saving.serialize_keras_object(model)
    except Exception as error:
        raise_if_out_of_memory(error)
        lacks_config = isinstance(error, NotImplementedError)
        reason = (
            "A class of its has arguments, and no get_config that gives them." if lacks_config else summarise(error)
        )
        raise _refusal(f"Keras cannot describe it. {reason}") from error
    if model.compiled and internals.overrides(model, "compile") and internals.has_own_step(model):
        if compiled:
            raise _refusal("It has a compile of its own, whose arguments Keras does not keep.")
        config.pop("compile_config", None)
    weights = model.get_weights()

    def build() -> keras.Model:
        try:
            with ExitStack() as scopes:
                scopes.enter_context(keras.saving.custom_object_scope(objects))
                scopes.enter_context(internals.functions_by_reference(functions))
                twin = from_config(copy.deepcopy(config), functools.partial(_fill, model, weights), safe_mode=False)
        except (TypeError, ValueError, NotImplementedError) as error:
            if keras.config.dtype_policy().name != "float32":
                raise
            raise _refusal(f"Keras cannot build it from its config. {summarise(error)}") from error
        note_source(twin, "model")
        return twin

    return build


def _fill(model: keras.Model, weights: list[np.ndarray], twin: keras.Model) -> None:
    layers, twins = ({"the model": one, **layer_paths(one)} for one in (model, twin))
    if list(map(type, layers.values())) != list(map(type, twins.values())):
        raise _refusal("Its config gives other layers. A get_config may leave out an argument.")
    for (path, layer), other in zip(layers.items(), twins.values(), strict=True):
        _require_same_attributes(path, layer, other)
        if other.trainable != layer.trainable:
            other.trainable = layer.trainable
    if [one.shape for one in weights] != [tuple(one.shape) for one in twin.weights]:
        raise _refusal("Its config gives other weights. A get_config may leave out an argument.")
    for original, weight, value in zip(model.weights, twin.weights, weights, strict=True):
        weight.assign(keras.ops.cast(value, weight.dtype))
        weight.trainable = original.trainable


def _require_same_attributes(path: str, layer: keras.Layer, twin: keras.Layer) -> None:
    """A config may leave out an argument, and knows nothing of what was assigned later."""
    of_keras = OF_KERAS | _attributes_of_any_model()
    for name, value in vars(layer).items():
        is_plain = isinstance(value, bool | int | float | str | np.ndarray | np.generic)
        is_derived = name.startswith("_") and type(layer).__module__.startswith("keras.")
        is_a_dtype = isinstance(value, str) and "float" in value
        if not is_plain or is_derived or is_a_dtype or name in of_keras or name not in vars(twin):
            continue
        other = vars(twin)[name]
        if np.shape(value) != np.shape(other) or not np.all((value == other) | ((value != value) & (other != other))):
            given = f"{other!r} for {value!r}" if np.ndim(value) == 0 else "other values"
            raise _refusal(f"Its config gives {path} another `{name}`: {given}. Add that to get_config.")


@functools.cache
def _attributes_of_any_model() -> set[str]:
    with internals.audit_scope():
        return set(vars(keras.Model()))


def _refusal(reason: str) -> ModelError:
    return ModelError(f"The model cannot be built again under another policy. {reason} {WAY_OUT}")
