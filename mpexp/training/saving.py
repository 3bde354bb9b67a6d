"""Writes a trained model, and finds out what a plain `load_model` will make of it."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from mpexp.keras_support import internals
from mpexp.keras_support.float8 import compute_name
from mpexp.keras_support.paths import layer_paths
from mpexp.settings import Policy

MODEL_FILE, WEIGHTS_FILE = "model.keras", "model.weights.h5"


def save_model(model: keras.Model, policy: Policy, folder: Path) -> tuple[Path, str | None]:
    """The file, and what its user must be warned of. A model that Keras cannot describe still keeps its weights."""
    path, cautions = folder / MODEL_FILE, []
    if failure := _save(model, path, functools.partial(_with_real_optimizer, model)):
        cautions.append(f"Keras cannot store how the model was compiled, so {MODEL_FILE} loads uncompiled. {failure}")
        failure = _save(model, path, lambda _: dict)
    if failure:
        model.save_weights(path := folder / WEIGHTS_FILE)
        cautions = []
    whole = f"Keras cannot save this model whole, so only {WEIGHTS_FILE} was written. {failure}"
    if problem := whole if failure else _lost_on_loading(model, policy, path):
        kept = f", keep_bfloat16={list(policy.keep_bfloat16)}" * bool(policy.keep_bfloat16)
        rebuilt = f"mpexp.build_model(build, {policy.name!r}, {list(policy.keep_float32)}{kept})"
        cautions += [problem, f"To get it as it was trained, load_weights({path.name!r}) into {rebuilt}, once built."]
    return path, "\n".join(cautions) or None


def _save(model: keras.Model, path: Path, describe_compile: Callable[[Any], Any]) -> str | None:
    """Returns why Keras could not. The file is whole or absent."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        with internals.replaced(model, "get_compile_config", describe_compile):
            model.save(partial)
        partial.replace(path)
    except (NotImplementedError, TypeError, ValueError) as error:
        return _gist(error)
    finally:
        partial.unlink(missing_ok=True)
    return None


def _with_real_optimizer(model: keras.Model, get_config: Callable[[], Any]) -> Callable[[], Any]:
    """Keras stores the optimizer that `compile` was given, without its loss scaler, and then cannot load its state."""

    def described() -> Any:
        config = get_config()
        if not config or config.get("optimizer") is None or internals.overrides(model, "compile"):
            return config
        return config | {"optimizer": keras.saving.serialize_keras_object(model.optimizer), "auto_scale_loss": False}

    return described


def dtypes_of(model: keras.Model) -> list[dict[str, str]]:
    return [
        {"where": where, "kind": type(one).__name__, "compute": compute_name(one), "variable": one.variable_dtype}
        for where, one in layer_paths(model).items()
    ]


def _lost_on_loading(model: keras.Model, policy: Policy, path: Path) -> str | None:
    layers = {"": model, **layer_paths(model)}
    own = {type(layer) for layer in layers.values() if not type(layer).__module__.startswith("keras.")}
    # Keras's own layers store their dtype and hand it to their sublayers.
    uniform = not policy.keep_float32 and policy.name != "float8"
    if not own and uniform and not any(type(one) is keras.layers.Lambda for one in layers.values()):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = keras.saving.load_model(path, {kind.__name__: kind for kind in own}, compile=False)
    except Exception as error:
        return f"keras.saving.load_model cannot open {MODEL_FILE}. {_gist(error)}"
    pairs = zip(layers.items(), [loaded, *layer_paths(loaded).values()], strict=False)
    changed = [where for (where, layer), twin in pairs if where and layer.dtype_policy.name != twin.dtype_policy.name]
    if not changed:
        return None
    return (
        f"keras.saving.load_model gives {changed[0]}{f' and {len(changed) - 1} more' * (len(changed) > 1)} another "
        "dtype, because Keras stores none for a layer that another layer creates."
    )


def _gist(error: BaseException) -> str:
    """Keras ends a failed load with the cause, after the whole configuration."""
    return " ".join(str(error).rpartition("Exception encountered:")[2].split())[:300]
