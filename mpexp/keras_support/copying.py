"""Builds a model that exists again, under whatever policy is in force. The original is only read."""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from mpexp.errors import ModelError, raise_if_out_of_memory, summarise
from mpexp.keras_support import internals
from mpexp.keras_support.loading import copy_assets, from_config, note_source
from mpexp.keras_support.paths import layer_paths

WAY_OUT = "Give mpexp a function that builds the model, and that calls set_weights(model.get_weights()) on it."
NOT_SETTINGS = {"name", "dtype", "trainable", "vocabulary_size"}
OF_KERAS = {"name", "built", "stop_training", "stop_evaluating", "stop_predicting", "compiled", "loss"}


def copier_of(model: keras.Model, compiled: bool = True) -> Callable[[], keras.Model]:
    """Gives a builder of copies, with the model's weights. Without `compiled`, they need only predict."""
    functions: list[Callable[..., Any]] = []
    try:
        with ExitStack() as hooks:
            objects = hooks.enter_context(internals.noting_custom_objects())
            hooks.enter_context(internals.functions_by_reference(functions))
            for layer in filter(_lacks_config, (model, *layer_paths(model).values())):
                hooks.enter_context(internals.replaced(layer, "get_config", functools.partial(_completed, layer)))
            config = keras.saving.serialize_keras_object(model)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise _refusal(f"Keras cannot describe it. {summarise(error)}") from error
    if model.compiled and internals.overrides(model, "compile") and internals.has_own_step(model):
        if compiled:
            raise _refusal("It has a compile of its own, whose arguments Keras does not keep.")
        config.pop("compile_config", None)

    def build() -> keras.Model:
        try:
            with keras.saving.custom_object_scope(objects), internals.functions_by_reference(functions):
                twin = from_config(copy.deepcopy(config), functools.partial(_fill, model), safe_mode=False)
        except (TypeError, ValueError, NotImplementedError) as error:
            if keras.config.dtype_policy().name != "float32":
                raise
            raise _refusal(f"Keras cannot build it from its config. {summarise(error)}") from error
        note_source(twin, "model")
        return twin

    return build


def _lacks_config(layer: keras.Layer) -> bool:
    return type(layer).get_config is keras.Layer.get_config


def _completed(layer: keras.Layer, get_config: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    """Fits the config that Keras makes up to the constructor.

    Keras adds keys that a constructor may not take, and does not keep a model's arguments. Those are looked for among
    its attributes, and the copy is compared with the original afterwards.
    """
    parameters = dict(list(inspect.signature(type(layer).__init__).parameters.items())[1:])
    named = [one for one in parameters.values() if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    try:
        config = get_config()
    except NotImplementedError:
        config = {"name": layer.name, "dtype": keras.saving.serialize_keras_object(layer.dtype_policy)}
    for one in named if isinstance(layer, keras.Model) else ():
        if isinstance(vars(layer).get(one.name), bool | int | float | str):
            config[one.name] = vars(layer)[one.name]
    missing = [one.name for one in named if one.default is one.empty and one.name not in config]
    if missing:
        raise NotImplementedError(f"{type(layer).__name__} has no get_config that gives {', '.join(missing)}.")
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return lambda: {key: value for key, value in config.items() if takes_any or key in parameters}


def _fill(model: keras.Model, twin: keras.Model) -> None:
    layers, twins = ({"the model": one, **layer_paths(one)} for one in (model, twin))
    if list(map(type, layers.values())) != list(map(type, twins.values())):
        raise _refusal("Its config gives other layers. A get_config may leave out an argument.")
    for (path, layer), other in zip(layers.items(), twins.values(), strict=True):
        _require_same_settings(path, layer, other)
    if [one.shape for one in model.weights] != [one.shape for one in twin.weights]:
        raise _refusal("Its config gives other weights. A get_config may leave out an argument.")
    for layer, other in zip(layers.values(), twins.values(), strict=True):
        _copy_state(layer, other)
    for original, weight in zip(model.weights, twin.weights, strict=True):
        weight.trainable = original.trainable


def _copy_state(layer: keras.Layer, twin: keras.Layer) -> None:
    """Goes the way of a saved file, on which a layer derives what it needs from its weights."""
    if twin.trainable != layer.trainable:
        twin.trainable = layer.trainable
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    twin.load_own_variables({key: np.array(keras.ops.convert_to_numpy(value)) for key, value in store.items()})
    copy_assets(layer, twin)


def _require_same_settings(path: str, layer: keras.Layer, twin: keras.Layer) -> None:
    """A config may leave out an argument, and knows nothing of what was assigned later."""
    if type(layer).__module__.startswith("keras.") and not internals.sublayers(layer):
        first, second = layer.get_config(), twin.get_config()
        # Such a layer is itself described whole, but a block may have made it with other arguments.
        for name, value in first.items():
            if name not in NOT_SETTINGS and isinstance(value, bool | int | float | str) and value != second.get(name):
                raise _refusal(f"Its config gives {path} another `{name}`: {second.get(name)!r} for {value!r}.")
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
