"""Names for layers and variables that are the same in every process. Keras's own paths collide between models."""

import re
from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from mpexp.evidence import RECURRENT
from mpexp.keras_support.internals import graph_of, held_metrics, own_variables, recurrent_states, sublayers

_DATA_LAYERS: WeakKeyDictionary[keras.Model, list[keras.Layer]] = WeakKeyDictionary()


def layer_paths(model: keras.Layer) -> dict[str, keras.Layer]:
    """Gives every sublayer by its path of names, parents first. A shared layer takes its first path."""
    found: dict[str, keras.Layer] = {}
    seen = {id(model)}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in sublayers(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                path = _unused(prefix + layer.name, found)
                found[path] = layer
                visit(layer, f"{path}/")

    visit(model, "")
    return found


def pinnable_paths(model: keras.Layer) -> dict[str, keras.Layer]:
    """Gives the `layer_paths`, and then the layers that its metrics hold, as `metric/<name>/<path>`."""
    found = layer_paths(model)
    seen = {id(model), *map(id, found.values())}
    for metric in held_metrics(model):
        attributes = [value if isinstance(value, list | tuple) else [value] for value in vars(metric).values()]
        for layer in (one for values in attributes for one in values if isinstance(one, keras.Layer)):
            path = _unused(f"metric/{metric.name}/{layer.name}", found)
            inside = {f"{path}/{rest}": one for rest, one in layer_paths(layer).items()}
            found |= {where: one for where, one in ({path: layer} | inside).items() if id(one) not in seen}
            seen.update(map(id, found.values()))
    return found


def data_layers(model: keras.Model) -> list[keras.Layer]:
    """Gives the layers that process the model's data, outside it. Only a script shows those."""
    return _DATA_LAYERS.get(model, [])


def note_data_layers(model: keras.Model, layers: list[keras.Layer]) -> None:
    _DATA_LAYERS[model] = layers


def input_names(model: keras.Model, inputs: Any) -> list[tuple[str, Any]]:
    """Names each numeric array of a batch's `x`: by its key, or else as the user named its `Input`, or by its place."""
    leaves = keras.tree.flatten_with_path(inputs)
    graph = graph_of(model)
    layers = [tensor.name for tensor in graph.inputs] if graph and len(graph.inputs) == len(leaves) else []
    named = []
    for index, (path, array) in enumerate(leaves):
        name = "/".join(map(str, path))
        is_keyed = any(isinstance(key, str) for key in path)
        if layers and not is_keyed and not re.fullmatch(r"(input_layer|keras_tensor)(_\d+)?", layers[index]):
            name = layers[index]
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiub":
            named.append((name, array))
    return named


def variable_paths(model: keras.Layer) -> dict[str, keras.Variable]:
    """Gives every weight and seed state as `<where>/<name>`. The model's own go under the model's name."""
    found: dict[str, keras.Variable] = {}
    seen = set()
    for where, layer in [(model.name, model), *layer_paths(model).items()]:
        for variable in own_variables(layer):
            if id(variable) not in seen:
                seen.add(id(variable))
                found[_unused(f"{where}/{variable.name}", found)] = variable
    return found


def trained_paths(model: keras.Layer) -> dict[str, keras.Variable]:
    return {name: weight for name, weight in variable_paths(model).items() if is_trained(weight)}


def is_trained(variable: keras.Variable) -> bool:
    """Tells whether an optimizer trains the variable.

    A quantized layer's scales count as trainable too, but their "gradient" is their next value.
    """
    return variable.trainable and not variable.overwrite_with_gradient


def recurrent_paths(model: keras.Layer) -> dict[str, keras.Variable]:
    """Gives what the model's stateful recurrent layers carry from one batch to the next."""
    return {f"{RECURRENT}{index}": state for index, state in enumerate(recurrent_states(model))}


def _unused(name: str, taken: Container[str]) -> str:
    """Siblings may share a name outside Functional models: the second becomes `name:2`."""
    unique, count = name, 1
    while unique in taken:
        count += 1
        unique = f"{name}:{count}"
    return unique
