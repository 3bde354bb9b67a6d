"""Loads a `.keras` file under another policy. Keras itself keeps each layer's saved one."""

import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras

from mpexp.errors import ModelError
from mpexp.formats.floats import HALF
from mpexp.formats.precisions import KERAS_POLICIES
from mpexp.keras_support import internals
from mpexp.keras_support.paths import layer_paths
from mpexp.parts.sources import load_module

_SOURCES: WeakKeyDictionary[keras.Model, tuple[str, str | None]] = WeakKeyDictionary()


def load_retyped(file: str, module: str | None) -> keras.Model:
    """Gives the model with its trained weights, its loss and a fresh optimizer, loaded in safe mode.

    Its layers take the global policy. `module` names the file or module that defines its custom objects.
    """
    path = Path(file).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ModelError(f"{path} is missing or not a .keras file ({error}). Write it with model.save().") from None
    objects = {name: item for name, item in vars(load_module(module)).items() if callable(item)} if module else {}
    try:
        with keras.saving.custom_object_scope(objects):
            model = from_config(config, partial(_fill, path), safe_mode=True)
    except (TypeError, ValueError) as error:
        if "safe_mode" in str(error) or "unsafe_deserialization" in str(error):
            raise ModelError(
                f"{path} holds Python code (a Lambda layer), which safe mode does not run. "
                "Build the model in a function, and use model.source=file.py:function."
            ) from None
        if "Could not locate" in str(error):
            missing = str(error).rpartition("Could not locate")[2].partition(".")[0]
            raise ModelError(
                f"{path} needs the{missing}. Name the file or module that defines it: model.module=layers.py."
            ) from None
        raise
    note_source(model, repr(file), module)
    return model


def from_config(config: dict[str, Any], fill: Callable[[keras.Model], None], safe_mode: bool) -> keras.Model:
    """Builds the model under the global policy. `fill` gives it its weights. It uses up the config."""
    compile_config = config.pop("compile_config", None)
    _retype(config, keras.config.dtype_policy().name)
    model = keras.saving.deserialize_keras_object(config, safe_mode=safe_mode)
    fill(model)
    for layer in layer_paths(model).values():
        internals.resolve_policy_map(layer)
    if compile_config:
        model.compile(**keras.saving.deserialize_keras_object(_unscaled(compile_config), safe_mode=safe_mode))
    return model


def copy_assets(layer: keras.Layer, twin: keras.Layer) -> None:
    """Hands over what is neither a weight nor in the config, such as a vocabulary."""
    if hasattr(layer, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            twin.load_assets(folder)


def _fill(path: Path, model: keras.Model) -> None:
    """Only `load_model` reads a file's assets."""
    model.load_weights(path)
    layers = layer_paths(model).values()
    if any(hasattr(layer, "load_assets") for layer in layers):
        saved = keras.saving.load_model(path, compile=False, safe_mode=True)
        for layer, twin in zip(layer_paths(saved).values(), layers, strict=True):
            copy_assets(layer, twin)


def note_source(model: keras.Model, expression: str, module: str | None = None) -> None:
    _SOURCES[model] = expression, module


def source_of(model: keras.Model) -> tuple[str, str | None] | None:
    """For a model that no builder makes, gives what to write for `build_model`'s first argument, and its `module`."""
    return _SOURCES.get(model)


def _retype(config: dict[str, Any], target: str) -> None:
    """A model saved in half precision keeps its float32 layers, since someone chose them."""
    saved = []
    for layer in _objects(config):
        dtype = layer["config"].get("dtype")
        if layer["class_name"] == "InputLayer":
            layer["config"]["dtype"] = "float32" if dtype in HALF else dtype
        elif isinstance(dtype, dict) and dtype["class_name"] == "DTypePolicyMap":
            dtype["config"]["default_policy"] = target
        elif isinstance(dtype, dict) or layer.get("module") == "keras.layers":
            name = dtype["config"].get("name") if isinstance(dtype, dict) else dtype
            if name in KERAS_POLICIES:
                saved.append((layer["config"], name))
    mixed = any(name != "float32" for _, name in saved)
    for layer_config, name in saved:
        layer_config["dtype"] = "float32" if mixed and name == "float32" else target


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    """Yields every serialised object in a config."""
    if isinstance(node, dict) and "class_name" in node and isinstance(node.get("config"), dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _objects(child)


def _unscaled(compile_config: dict[str, Any]) -> dict[str, Any]:
    """Takes the loss scaler out of a compile config. `compile` adds loss scaling again where the policy needs it."""
    optimizer = compile_config.get("optimizer")
    if isinstance(optimizer, dict) and optimizer["class_name"] == "LossScaleOptimizer":
        optimizer = optimizer["config"]["inner_optimizer"]
    return {**compile_config, "optimizer": optimizer, "auto_scale_loss": True}
