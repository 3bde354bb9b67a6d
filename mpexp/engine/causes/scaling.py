"""Finds the line at which a step mishandles the loss scale, from two float32 traces at different scales.

In a sound step each value is the other trace's times a power of the scale, and the gradients have the first power.
"""

import math

import numpy as np

from mpexp.engine.causes.trace import Operation, Trace
from mpexp.formats.closeness import SAME, norm, relative_error, widen


def find_mistake(plain: Trace, scaled: Trace, scale: float) -> tuple[str, str | None] | None:
    """Gives a sentence and its line. The results of both traces are the gradients that the optimizers get."""

    def power(first: int, second: int) -> float | None:
        return _power(widen(plain.values[first]), widen(scaled.values[second]), scale)

    for one, other in zip(plain.operations, scaled.operations, strict=False):
        if (one.name, len(one.outputs)) != (other.name, len(other.outputs)):
            return None  # The step took another branch.
        is_float = plain.values[one.outputs[0]].dtype.kind == "f"
        if is_float and one.site.source and power(one.outputs[0], other.outputs[0]) is None:
            return f"`{one.name}` mixes a value that carries the loss scale with one that does not.", _line(one)
    makers = {number: operation for operation in plain.operations for number in operation.outputs}
    for first, second in zip(plain.results, scaled.results, strict=False):
        found = power(first, second)
        if found not in (None, 1) and plain.values[first].any() and first in makers:
            how = "do not grow with the loss scale" if found == 0 else f"grow with the scale to the power of {found:g}"
            return f"The gradients from this line {how}, yet the optimizer divides them by it once.", _line(
                makers[first]
            )
    return None


def _power(plain: np.ndarray, scaled: np.ndarray, scale: float) -> float | None:
    """Gives the power of the scale between them, in halves, or None if there is none."""
    if plain.shape != scaled.shape or not (np.isfinite(plain).all() and np.isfinite(scaled).all()):
        return 0.0
    if not plain.any() or not scaled.any():
        return None if plain.any() or scaled.any() else 0.0
    power = round(2 * math.log(norm(scaled) / norm(plain), scale)) / 2
    return power if relative_error(plain * scale**power, scaled) < SAME else None


def _line(operation: Operation) -> str | None:
    return operation.site.caller if operation.site.backward else operation.site.source
