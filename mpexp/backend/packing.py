"""Copies many small tensors as one, since each array that a step makes costs more than a small one's values do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

SMALL = 2**16
"""A tensor with more values is copied alone, so that it stays on the devices that share it."""


class Packing:
    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._shapes = [tuple(variable.shape) for variable in variables]
        groups: dict[str | int, list[int]] = {}
        for index, variable in enumerate(variables):
            is_small = math.prod(variable.shape) <= SMALL
            groups.setdefault(variable.dtype if is_small else index, []).append(index)
        self._groups = list(groups.values())

    def pack(self, values: Sequence[Any], copy: Callable[[Any], Any], join: Callable[[list[Any]], Any]) -> list[Any]:
        """`copy` and `join` are the framework's own. Both must give new memory."""
        return [
            join([values[index].reshape(-1) for index in group]) if len(group) > 1 else copy(values[group[0]])
            for group in self._groups
        ]

    def unpack(self, packed: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays: dict[int, np.ndarray] = {}
        for group, joined in zip(self._groups, packed, strict=True):
            ends = np.cumsum([math.prod(self._shapes[index]) for index in group])
            arrays.update(zip(group, np.split(joined.reshape(-1), ends[:-1]), strict=True))
        return [arrays[index].reshape(shape) for index, shape in enumerate(self._shapes)]
