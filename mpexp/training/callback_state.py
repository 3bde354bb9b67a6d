"""What a checkpoint keeps of a callback: its numbers and arrays, and the files that it has open.

A checkpoint may come from elsewhere, so it never gives a callback text or code.
"""

import io
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp.keras_support.paths import variable_paths

COMPARISONS = ("less", "greater")
OPERATION, WEIGHTS, VARIABLE, TUPLE, DEQUE, SET = "/operation", "/weights", "/variable", "/tuple", "/deque", "/set"
LARGEST_FILE = 2**26
"""An open file of more than this many bytes is not kept."""


def numbers_of(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Gives the callback's attributes that are single numbers. Those of a new callback are its settings."""
    return {name: value for name, value in vars(callback).items() if type(value) in (int, float, bool)}


def state_of_callback(callback: keras.callbacks.Callback, model: keras.Model) -> dict[str, Any]:
    state = {}
    for name, value in vars(callback).items():
        if isinstance(value, keras.Variable):
            state[name] = {VARIABLE: ops.convert_to_numpy(value)}
        elif any(value is getattr(ops, comparison) for comparison in COMPARISONS):
            # Keras's callbacks choose their comparison, and the sign of `min_delta` with it, after the first epoch.
            state[name] = {OPERATION: value.__name__}
        elif _are_weights(value, model):
            # By name, because a change of the precision may take away a quantized layer's scales.
            state[name] = {WEIGHTS: dict(zip(_weight_names(model), value, strict=True))}
        elif name not in ("params", "_model") and _is_numeric(value):
            state[name] = _encoded(value)
    return state


def restore_callback(callback: keras.callbacks.Callback, state: dict[str, Any], model: keras.Model) -> None:
    for name, value in state.items():
        current = getattr(callback, name, None)
        kind, content = next(iter(value.items())) if isinstance(value, dict) and len(value) == 1 else (None, None)
        if isinstance(current, keras.Variable):
            if kind == VARIABLE:
                current.assign(content)
        elif not _is_numeric(current):
            continue
        elif kind == OPERATION:
            if content in COMPARISONS:
                vars(callback)[name] = getattr(ops, str(content))
        elif not _is_numeric(value):
            continue
        elif kind == WEIGHTS:
            now = zip(_weight_names(model), model.get_weights(), strict=True)
            vars(callback)[name] = [value[WEIGHTS].get(path, weight) for path, weight in now]
        else:
            vars(callback)[name] = _decoded(value)


def files_of(callback: keras.callbacks.Callback) -> dict[str, np.ndarray]:
    """Gives the bytes of each file that the callback has open for writing, by attribute."""
    contents = {}
    for name, stream, path in _open_files(callback):
        stream.flush()
        if path.stat().st_size <= LARGEST_FILE:
            contents[name] = np.fromfile(path, np.uint8)
    return contents


def prepare_files(callback: keras.callbacks.Callback, contents: dict[str, np.ndarray]) -> None:
    """Call before `on_train_begin`, in which a `CSVLogger` would drop rows that the checkpoint does not hold."""
    if isinstance(callback, keras.callbacks.CSVLogger) and not contents:
        callback.append = True


def restore_files(callback: keras.callbacks.Callback, contents: dict[str, np.ndarray], folder: Path) -> None:
    """Puts each back as it was. A file that is appended to outside `folder` may hold other runs' lines, and stays."""
    for name, stream, path in _open_files(callback):
        is_shared = "a" in stream.mode and not path.resolve().is_relative_to(folder.resolve())
        if name in contents and not is_shared:
            stream.flush()
            path.write_bytes(contents[name].tobytes())
            stream.seek(0, io.SEEK_END)
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.append_header = path.stat().st_size == 0


def _open_files(callback: keras.callbacks.Callback) -> Iterator[tuple[str, Any, Path]]:
    for name, value in vars(callback).items():
        if isinstance(value, io.TextIOWrapper | io.BufferedWriter) and not value.closed and value.writable():
            path = Path(str(getattr(value, "name", "")))
            if hasattr(value, "mode") and path.is_file():
                yield name, value, path


def _weight_names(model: keras.Model) -> list[str]:
    paths = {id(variable): path for path, variable in variable_paths(model).items()}
    return [paths.get(id(weight), f"/{index}") for index, weight in enumerate(model.weights)]


def _are_weights(value: Any, model: keras.Model) -> bool:
    """Tells whether the value is a list as `get_weights` gives one."""
    if type(value) is not list or not value or not all(isinstance(item, np.ndarray) for item in value):
        return False
    return [item.shape for item in value] == [tuple(weight.shape) for weight in model.weights]


def _is_numeric(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str) and _is_numeric(item) for key, item in value.items())
    if type(value) in (list, tuple, deque, set):
        return all(map(_is_numeric, value))
    if isinstance(value, np.ndarray | np.generic):
        return np.can_cast(value.dtype, np.float64)
    return value is None or isinstance(value, int | float)


def _encoded(value: Any) -> Any:
    """JSON knows only the list among containers."""
    if type(value) is dict:
        return {key: _encoded(item) for key, item in value.items()}
    if type(value) not in (list, tuple, deque, set):
        return value
    items = list(map(_encoded, value))
    if type(value) is deque:
        return {DEQUE: [items, value.maxlen]}
    return items if type(value) is list else {TUPLE if type(value) is tuple else SET: items}


def _decoded(value: Any) -> Any:
    if type(value) is list:
        return list(map(_decoded, value))
    if type(value) is not dict:
        return value
    if DEQUE in value:
        return deque(*_decoded(value[DEQUE]))
    if TUPLE in value:
        return tuple(_decoded(value[TUPLE]))
    if SET in value:
        return set(_decoded(value[SET]))
    return {key: _decoded(item) for key, item in value.items()}
