"""Measures what a layer loses in a coarse format, and finds by experiment why that is far more than the usual."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mpexp.engine.limits import unusual_error
from mpexp.engine.observers.quantized import lost_variation, vectors
from mpexp.engine.stages import CoarseProduct, Operands, Result, StagePair
from mpexp.formats.closeness import relative_error
from mpexp.observations import Mechanism, Observation

OUTLIER = "outlier"
OUTLYING = 8.0
"""A value lies out beyond this many times the median magnitude. That is 5.4 deviations of a normal distribution."""
EXPLAINS = 0.5
"""A change of the operands names the cause if it leaves at most this share of the error."""
MOST_SAMPLED = 2**20


def beside_its_format(observation: Observation, pair: StagePair, result: Result) -> Observation:
    """Gives the observation its error and its floor. It matters only if the error is unusual, and has a cause."""
    product = pair.coarse_product()
    if product is None:
        return replace(observation, matters=False)
    error_of = partial(_error, pair.incoming[0] if pair.incoming else None)
    error = error_of(pair.reference.outputs[0], result.outputs[0])
    mechanism = _cause(product, error, error_of) if error > unusual_error(product.usual_error) else None
    return replace(observation, error=error, floor=product.usual_error, matters=bool(mechanism), mechanism=mechanism)


def _error(gradient: np.ndarray | None, exact: np.ndarray, found: np.ndarray) -> float:
    """Neither a large part that all rows share, nor a large channel that the loss weighs lightly, may hide it."""
    errors = [relative_error(exact, found), lost_variation(vectors(exact), vectors(found))]
    if gradient is not None and gradient.any() and np.isfinite(gradient).all():
        weights = np.sqrt(np.square(vectors(gradient)).mean(axis=0))
        errors.append(relative_error(exact * weights, found * weights))
    return max(errors)


def _cause(
    product: CoarseProduct, error: float, error_of: Callable[[np.ndarray, np.ndarray], float]
) -> Mechanism | None:
    for changed, cause, detail in _experiments(product.operands()):
        left = error_of(product.in_float32(changed), product.quantized(changed))
        if left <= EXPLAINS * error:
            return Mechanism(cause, f"{detail} it is off by {left:.1%}.")
    return None


def _experiments(operands: Operands) -> Iterator[tuple[Operands, str, str]]:
    """Gives each change of the operands, with the cause that it would show and the start of a sentence about it."""
    clipped, told = {}, []
    for name, values in operands.items():
        usual, largest = _median_size(values), float(np.abs(values).max(initial=0))
        if largest > OUTLYING * usual:
            clipped[name] = np.clip(values, -OUTLYING * usual, OUTLYING * usual)
            told.append(
                f"Its {name} reaches {largest:.3g}{_place(name, values)}, {largest / usual:,.0f} times its median size."
            )
            yield {name: clipped[name]}, OUTLIER, f"{told[-1]} With such values clipped,"
    if len(clipped) > 1:
        yield clipped, OUTLIER, f"{' '.join(told)} With such values clipped in both,"
    if "input" in operands:
        centred = operands["input"] - vectors(operands["input"]).mean(axis=0)
        sizes = f"{_median_size(operands['input']):.3g}, but varies by only {_median_size(centred):.2g}"
        yield {"input": centred}, "lost resolution", f"Its input is mostly near {sizes}. With each channel centred,"


def _median_size(values: np.ndarray) -> float:
    """Zeros are left out, since they are exact in every format."""
    sizes = np.abs(values[values != 0])
    return float(np.median(sizes[:: 1 + sizes.size // MOST_SAMPLED])) if sizes.size else 0.0


def _place(name: str, values: np.ndarray) -> str:
    return f" in channel {np.abs(vectors(values)).max(axis=0).argmax()}" if name == "input" else ""
