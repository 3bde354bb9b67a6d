"""Makes half precision draw the same random numbers as float32. Left alone, a seeded dropout mask differs by dtype."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
from keras import ops

from mpexp import backend
from mpexp.engine.causes.trace import DRAW
from mpexp.formats.floats import HALF, format_of
from mpexp.keras_support.internals import random_functions, replaced
from mpexp.keras_support.tensors import is_float


@contextmanager
def paired_draws(masks_in: Callable[[], str] = lambda: "float32") -> Iterator[None]:
    """While `masks_in` gives a half dtype, both sides get the dropout masks that a run in that precision drew."""
    with (
        replaced(random_functions, "dropout", lambda draw: _dropout(draw, masks_in)),
        replaced(random_functions, "uniform", lambda draw: _labelled(_uniform(draw))),
        replaced(random_functions, "normal", lambda draw: _labelled(_normal(draw))),
        replaced(random_functions, "truncated_normal", lambda draw: _labelled(_normal(draw))),
    ):
        yield


def _labelled(draw: Callable[..., Any]) -> Callable[..., Any]:
    """A trace then takes the draw for one operation."""

    def labelled(*args: Any, **kwargs: Any) -> Any:
        # A draw around a computed mean, or with a computed spread, passes their errors on.
        is_computed = any(is_float(argument) for argument in (*args[1:], *kwargs.values()))
        with nullcontext() if is_computed else backend.active().labelled(DRAW):
            return draw(*args, **kwargs)

    return labelled


def _half(dtype: Any) -> str | None:
    name = keras.backend.standardize_dtype(dtype)
    return name if name in HALF else None


def _dropout(draw: Callable[..., Any], masks_in: Callable[[], str]) -> Callable[..., Any]:
    def dropout(inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        if keras.backend.backend() == "torch" and noise_shape is None:
            noise_shape = inputs.shape  # Otherwise the mask comes from PyTorch's global stream, which no state holds.
        if (_half(inputs.dtype) or "float32") == masks_in() or (isinstance(rate, int | float) and rate in (0, 1)):
            return draw(inputs, rate, noise_shape, seed)
        kept = draw(ops.ones_like(inputs, masks_in()), rate, noise_shape, seed) > 0
        return ops.where(kept, inputs / ops.cast(1 - rate, inputs.dtype), ops.zeros_like(inputs))

    return dropout


def _uniform(draw: Callable[..., Any]) -> Callable[..., Any]:
    def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
        half = _half(dtype)
        if not half:
            return draw(shape, minval, maxval, dtype, seed)
        # A real half-precision draw lies on this coarse grid, so it is often exactly 0 and never 1. Keep that hazard.
        spacing = 2 * format_of(half).roundoff
        unit = ops.cast(ops.floor(draw(shape, 0.0, 1.0, "float32", seed) / spacing) * spacing, half)
        return unit * ops.cast(maxval - minval, half) + ops.cast(minval, half)

    return uniform


def _normal(draw: Callable[..., Any]) -> Callable[..., Any]:
    def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
        half = _half(dtype)
        if not half:
            return draw(shape, mean, stddev, dtype, seed)
        return ops.cast(draw(shape, 0.0, 1.0, "float32", seed), half) * ops.cast(stddev, half) + ops.cast(mean, half)

    return normal
