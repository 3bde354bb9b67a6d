"""Reads the cause of a stage's error off the primitives that it ran."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mpexp.engine.stages import Operation, StagePair
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.formats.closeness import norm, widen
from mpexp.formats.floats import Format
from mpexp.observations import Mechanism

CASTS = ("cast", "convertelementtype")
SUMS = ("add", "sub", "subtract")
PRODUCTS = ("mul", "multiply", "square", "exp", "pow", "integerpow", "realdiv", "div", "truedivide", *CASTS)
POLES = ("log", "rsqrt", "reciprocal", "realdiv", "div", "truedivide", "pow", "sqrtgrad", "integerpow")
MOVES = ("identity", "const", "eagerconst", "readvariableop", "fill", "broadcastto", "broadcastindim")

TIMES_ZERO = " Multiplied by zero, as in a mask, the infinity gives NaN."

LOST_BITS = 4
"""A sum that is this many bits smaller than its terms has cancelled."""


def explain_stage(pair: StagePair, format_: Format, finite: bool, backward: bool, scale: float) -> Mechanism:
    """Traces the candidate's stage, with its backward pass if asked, and gives the cause and the line."""
    cause = "lost resolution" if finite else "overflow"
    try:
        operations = pair.operations(True, backward, scale)
        found = find_mechanism(
            unless_shared(operations, lambda: pair.operations(False, backward, 1.0)), format_, finite
        )
    except Exception as error:
        raise_if_out_of_memory(error)
        return Mechanism(cause, f"Its operations could not be traced. {summarise(error)}", pair.definition)
    found = found or Mechanism(cause, "")
    # A Functional model has no `call` to point at, only the lines that wired its operations.
    wired = next((operation.source for operation in operations if operation.source), None)
    return replace(found, source=found.source or pair.definition or wired)


def find_mechanism(operations: list[Operation], format_: Format, finite: bool) -> Mechanism | None:
    """For a non-finite result, the first operation that is not finite. Otherwise the first of the gravest kind."""
    half = [op for op in operations if op.outputs and op.name not in MOVES]
    finders = (_not_finite, _underflow, _collapsed_values, _cancellation, _absorption) if finite else (_not_finite,)
    for finder in finders:
        for op in half:
            in_format = op.outputs[0].dtype.name == format_.name
            if op.outputs[0].size and (in_format or finder is _not_finite):
                with np.errstate(all="ignore"):
                    found = finder(op.name, [widen(x) for x in op.inputs], widen(op.outputs[0]), format_)
                if found:
                    cause, detail = found
                    if cause == "overflow" and any(map(_infinity_times_zero, half)):
                        detail += TIMES_ZERO
                    return Mechanism(cause, detail, op.source)
    return None


def _infinity_times_zero(op: Operation) -> bool:
    is_product = op.name in ("mul", "multiply")
    return is_product and bool(np.isnan(op.outputs[0]).any()) and not any(np.isnan(x).any() for x in op.inputs)


def unless_shared(operations: list[Operation], in_float32: Callable[[], list[Operation]]) -> list[Operation]:
    """Without those whose results are not finite in float32 either, such as a logarithm of 0 that is never used."""

    def mark(op: Operation) -> tuple[str, str | None, int]:
        return op.name, op.source, sum(int((~np.isfinite(output)).sum()) for output in op.outputs)

    marks = list(map(mark, operations))
    if not any(count for _, _, count in marks):
        return operations
    shared = {found for found in map(mark, in_float32()) if found[2]}
    return [op for op, found in zip(operations, marks, strict=True) if found not in shared]


def _not_finite(name: str, inputs: list[np.ndarray], output: np.ndarray, format_: Format) -> tuple[str, str] | None:
    if np.isfinite(output).all():
        return None
    limit = f"{format_.name}, which ends at {format_.largest:.5g}"
    if not all(np.isfinite(x).all() for x in inputs):
        return "overflow", f"A constant or weight used in `{name}` is too large for {limit}, and becomes infinite."
    pole = inputs[0 if name in ("log", "rsqrt", "reciprocal", "pow", "sqrtgrad") else -1] if inputs else output
    if name in POLES and (pole == 0).any():
        return "underflow", (
            f"`{name}` is given an exact 0. In {format_.name}, a value under {format_.smallest_subnormal / 2:.1g} "
            f"rounds to 0, and so does a difference under {format_.roundoff:.1g} of its terms."
        )
    if not np.isinf(output).any():
        return "cancellation", f"Rounding pushes the argument of `{name}` out of its domain, and it returns NaN."
    largest = max((float(np.abs(x).max()) for x in inputs if x.size), default=0.0)
    return "overflow", f"`{name}` of values up to {largest:.4g} overflows {limit}."


def _underflow(name: str, inputs: list[np.ndarray], output: np.ndarray, format_: Format) -> tuple[str, str] | None:
    if name not in PRODUCTS or not inputs:
        return None
    alive = np.logical_and.reduce([np.broadcast_to(x != 0, output.shape) for x in inputs])
    share = float(np.mean(np.abs(output[alive]) < 8 * format_.smallest_subnormal)) if alive.any() else 0.0
    if share < 0.25:
        return None
    return "underflow", (
        f"{share:.0%} of the results of `{name}` are lost under the smallest {format_.name} values "
        f"(about {format_.smallest_subnormal:.1g})."
    )


def _collapsed_values(
    name: str, inputs: list[np.ndarray], output: np.ndarray, format_: Format
) -> tuple[str, str] | None:
    if name not in CASTS or not inputs:  # A cast from booleans has no numeric input.
        return None
    if not np.array_equal(inputs[0], np.round(inputs[0])) or np.array_equal(inputs[0], output):
        return None
    return "lost resolution", (
        f"Whole numbers up to {np.abs(inputs[0]).max():.0f} are cast to {format_.name}, "
        f"which holds them exactly only up to {1 / format_.roundoff:.0f}."
    )


def _cancellation(name: str, inputs: list[np.ndarray], output: np.ndarray, format_: Format) -> tuple[str, str] | None:
    if name not in SUMS:
        return None
    terms = min(_typical(x) for x in inputs)
    if not terms > 2**LOST_BITS * _typical(output):
        return None
    return "cancellation", (
        f"`{name}` of values near {terms:.3g} leaves about {_typical(output):.2g}, but {format_.name} resolves only "
        f"steps of {2 * format_.roundoff * terms:.2g} there."
    )


def _absorption(name: str, inputs: list[np.ndarray], output: np.ndarray, format_: Format) -> tuple[str, str] | None:
    if name not in SUMS or len(inputs) != 2:
        return None
    small, large = sorted(map(_typical, inputs))
    if not 0 < small < 2**LOST_BITS * format_.roundoff * large or min(x.size for x in inputs) == 1:
        return None
    return "lost resolution", (
        f"`{name}` joins values near {small:.2g} to values near {large:.3g}, where {format_.name} resolves only "
        f"steps of {2 * format_.roundoff * large:.2g}."
    )


def _typical(values: np.ndarray) -> float:
    return norm(values) / max(values.size, 1) ** 0.5


def mechanism_outside_layers(operations: list[Operation], format_: Format) -> Mechanism | None:
    """Finds what goes wrong in the user's own half-precision operations around the layers: in a step or a metric."""
    outside = [op for op in operations if op.source and not op.in_layer]
    narrow = [op for op in outside if any(array.dtype.name == format_.name for array in (*op.inputs, *op.outputs))]
    return find_mechanism(narrow, format_, finite=True)
