"""Reads variables as arrays."""

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.evidence import State
from mpexp.formats.floats import HALF


def value_of(variable: keras.Variable) -> np.ndarray:
    """Gives float32 at least. Where it can it makes no copy, yet no later step alters the array."""
    tensor = backend.active().as_tensor(variable.value)
    return backend.active().as_array(ops.cast(tensor, "float32") if variable.dtype in HALF else tensor)


def state_of(variables: dict[str, keras.Variable], earlier: State | None = None) -> State:
    """What has not changed since `earlier`, such as a frozen weight, shares its array."""

    def read(name: str) -> np.ndarray:
        value = value_of(variables[name])
        return earlier[name] if earlier and name in earlier and np.array_equal(value, earlier[name]) else value

    return {name: read(name) for name in variables}
