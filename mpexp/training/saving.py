"""Writes a trained model, and makes sure that a plain `load_model` gives the same model back."""

import functools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mpexp.errors import OutOfMemoryError, raise_if_out_of_memory
from mpexp.evidence import State
from mpexp.formats.floats import format_of
from mpexp.keras_support import internals
from mpexp.keras_support.building import policy_map
from mpexp.keras_support.emulation import without_emulation
from mpexp.keras_support.paths import layer_paths, variable_paths
from mpexp.keras_support.quantization import compute_name
from mpexp.settings import Policy
from mpexp.training.batches import Batch
from mpexp.training.round_trip import Original, gist, precision_of
from mpexp.training.states import state_of


def save_model(
    model: keras.Model, policy: Policy, stem: Path, batch: Batch, with_optimizer: bool = True
) -> tuple[Path, str | None]:
    """Writes `stem` with .keras or else .weights.h5. Returns the file, and what its user must be warned of."""
    if not policy.recipe:
        return _save(model, policy, stem, batch, with_optimizer)
    with without_emulation(model):
        path, caution = _save(model, policy, stem, batch, with_optimizer)
    if path.suffix != ".keras":
        return path, caution
    told = (
        f"{policy.name} is emulated, and no file can hold that. {path.name} loads as plain {policy.keras_name}. To "
        f"emulate it again: {_call_of_build_model(repr(str(path)), policy)}"
    )
    return path, "\n".join(filter(None, [caution, told]))


def _call_of_build_model(source: str, policy: Policy) -> str:
    kept = f", keep_bfloat16={list(policy.keep_bfloat16)}" if policy.keep_bfloat16 else ""
    return f"mpexp.build_model({source}, {policy.source!r}, {list(policy.keep_float32)}{kept})"


def _save(
    model: keras.Model, policy: Policy, stem: Path, batch: Batch, with_optimizer: bool
) -> tuple[Path, str | None]:
    path, original = stem.with_suffix(".keras"), Original(model, batch, format_of(policy.compute_dtype).roundoff)
    problem = None
    for compiled in (True, False) if with_optimizer and model.compiled else (False,):
        earlier = problem
        for with_maps in (False, True) if _owners_of_other_dtypes(model) else (False,):
            with _partial(path) as partial:
                problem = _save_and_compare(model, partial, original, compiled, with_maps)
                if problem is None:
                    partial.replace(path)
                    return path, _caution(path, earlier)
    path = stem.with_suffix(".weights.h5")
    with _partial(path) as partial:
        model.save_weights(partial)
        partial.replace(path)
    rebuilt = _call_of_build_model("build", policy)
    return path, (
        f"Only {path.name} was written, because a .keras file would not give this model back. {problem}\n"
        f"To get it as it was trained, load_weights({path.name!r}) into {rebuilt}, once built."
    )


def dtypes_of(model: keras.Model) -> list[dict[str, str]]:
    return [
        {"where": where, "kind": type(one).__name__, "compute": compute_name(one), "variable": one.variable_dtype}
        for where, one in layer_paths(model).items()
    ]


def weights_of(model: keras.Model) -> State:
    return state_of(variable_paths(model))


def set_weights(model: keras.Model, values: Mapping[str, np.ndarray]) -> None:
    for name, variable in variable_paths(model).items():
        if name in values:
            variable.assign(keras.ops.cast(values[name], variable.dtype))


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    """Gives a temporary path beside `path`, for a file that must not take its place until it is whole."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def _save_and_compare(
    model: keras.Model, path: Path, original: Original, compiled: bool, with_maps: bool
) -> str | None:
    """Returns why the file does not give the model back."""
    try:
        with ExitStack() as hooks:
            custom_objects = hooks.enter_context(internals.noting_custom_objects())
            describe = functools.partial(_with_real_optimizer, model) if compiled else lambda _: dict
            hooks.enter_context(internals.replaced(model, "get_compile_config", describe))
            if not compiled and getattr(model, "optimizer", None) is not None:
                hooks.enter_context(internals.replaced(model, "optimizer", lambda _: None))
            for layer in _owners_of_other_dtypes(model) if with_maps else ():
                hooks.enter_context(internals.replaced(layer, "get_config", functools.partial(_with_map, layer)))
            model.save(path)
    except (NotImplementedError, TypeError, ValueError) as error:
        return f"Keras cannot describe it: {gist(error)}"
    try:
        with warnings.catch_warnings(action="ignore"):
            # The file holds only what this process has just written.
            return original.difference_from(keras.saving.load_model(path, custom_objects, safe_mode=False))
    except Exception as error:
        try:
            raise_if_out_of_memory(error)
        except OutOfMemoryError:
            return "There was no memory to load it and compare."
        return f"keras.saving.load_model cannot open it: {gist(error)}"


def _caution(path: Path, problem_when_compiled: str | None) -> str | None:
    cautions = []
    if problem_when_compiled:
        cautions.append(f"{path.name} loads uncompiled, since it did not with its optimizer. {problem_when_compiled}")
    with zipfile.ZipFile(path) as archive:
        if b'"__lambda__"' in archive.read("config.json"):
            cautions.append(f"{path.name} holds a Python lambda, so keras.saving.load_model needs safe_mode=False.")
    return "\n".join(cautions) or None


def _with_real_optimizer(model: keras.Model, get_config: Callable[[], Any]) -> Callable[[], Any]:
    """Keras stores the optimizer that `compile` was given, without its loss scaler, and then cannot load its state."""

    def described() -> Any:
        config = get_config()
        if not config or config.get("optimizer") is None or internals.overrides(model, "compile"):
            return config
        return config | {"optimizer": keras.saving.serialize_keras_object(model.optimizer), "auto_scale_loss": False}

    return described


def _owners_of_other_dtypes(parent: keras.Layer) -> list[keras.Layer]:
    """Gives the outermost layers that create a sublayer with another dtype than their own. Keras stores only theirs."""
    owners = []
    for layer in internals.sublayers(parent):
        if isinstance(layer, keras.Model):
            owners += _owners_of_other_dtypes(layer)
        elif any(precision_of(one) != precision_of(layer) for one in layer_paths(layer).values()):
            owners.append(layer)
    return owners


def _with_map(layer: keras.Layer, get_config: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    """A layer that hands its policy to its sublayers then hands them a map, in which each finds its own."""
    others = {path: one for path, one in layer_paths(layer).items() if precision_of(one) != precision_of(layer)}
    names = {f".*{re.escape(f'{layer.name}/{path}')}": one.dtype_policy.name for path, one in others.items()}
    stored = keras.saving.serialize_keras_object(policy_map(layer.dtype_policy.name, names))
    return lambda: get_config() | {"dtype": stored}
