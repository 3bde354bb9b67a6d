"""Measuring gradients where they reach an optimizer, in the same way on every backend."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp.backend.protocol import Function, StepGradients
from mpexp.keras_support.internals import replaced
from mpexp.keras_support.paths import layer_paths

SAMPLE = 256
"""Evenly spaced values of each gradient, in which underflow is counted."""


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Gives the model's optimizers. A custom `train_step` may use several, and a layer may hold its own.

    A model inside it, such as a teacher, has one for a `fit` of its own.
    """
    holders = [model, *(layer for layer in layer_paths(model).values() if not isinstance(layer, keras.Model))]
    held = (value for holder in holders for attribute in vars(holder).values() for value in _members(attribute))
    found = {id(value): value for value in held if isinstance(value, keras.Optimizer)}
    wrapped = {id(getattr(optimizer, "inner_optimizer", None)) for optimizer in found.values()}
    return [optimizer for key, optimizer in found.items() if key not in wrapped]


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


@contextmanager
def hooked_optimizers(model: keras.Model, method: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Wraps a method of each optimizer wherever the step calls it, which may be past the loss scaler around it."""
    running: list[tuple[int, Any]] = []

    def outermost_only(original: Function) -> Function:
        wrapped, optimizer = wrap(original), original.__self__  # type: ignore[attr-defined]

        @functools.wraps(wrapped)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Under tf.distribute each replica has a thread, and a scaler calls its optimizer in yet another.
            entry = threading.get_ident(), getattr(optimizer, "inner_optimizer", None)
            is_nested = any(thread == entry[0] or inner is optimizer for thread, inner in running)
            running.append(entry)
            try:
                return (original if is_nested else wrapped)(*args, **kwargs)
            finally:
                running.remove(entry)

        call.__self__ = optimizer  # type: ignore[attr-defined]
        return call

    with ExitStack() as hooks:
        for optimizer in optimizers_of(model):
            for one in (optimizer, *filter(None, [getattr(optimizer, "inner_optimizer", None)])):
                hooks.enter_context(replaced(one, method, outermost_only))
        yield


def is_dynamic(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def slots_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Gives the optimizer's variables, without those of a loss scaler around it."""
    return list(getattr(optimizer, "inner_optimizer", optimizer).variables)


def by_slot(gradients: list[Any], weights: list[keras.Variable], slots: dict[int, int]) -> dict[int, Any]:
    """Gives the gradients of the watched weights, under the slot that `slots` gives each weight's `id`."""
    pairs = zip(gradients, weights, strict=True)
    return {slots[id(weight)]: gradient for gradient, weight in pairs if gradient is not None and id(weight) in slots}


def loss_scale(optimizer: keras.Optimizer) -> Any:
    # Through the class, so that a hook on the optimizer sees only the step's own calls.
    return ops.cast(type(optimizer).scale_loss(optimizer, ops.ones((), "float32")), "float32")


def measure_gradients(gradients: list[Any], scale: Any, tiny: float | None = None) -> Any:
    """Gives each gradient a row: its unscaled norm and, with `tiny`, the counts of `StepGradients.underflows`."""
    # The square of a scaled gradient overflows float16.
    wide = [ops.cast(gradient, "float32") for gradient in gradients]
    columns = [ops.sqrt(ops.stack([ops.sum(ops.square(gradient)) for gradient in wide])) / scale]
    if tiny is not None:
        sizes = ops.abs(ops.stack([_sample(gradient) for gradient in wide]))
        subnormal = ops.logical_and(sizes > 0, sizes < tiny)
        columns += [ops.sum(ops.cast(chosen, "float32"), axis=1) for chosen in (subnormal, sizes > 0)]
    return ops.stack(columns, axis=1)


def was_skipped(rows: Any, before: Any, after: Any) -> Any:
    """Gives 1 if the update was skipped and else 0, judging by the loss scale before and after it.

    Under `tf.distribute` a scaler may apply an infinite gradient.
    """
    return ops.cast(ops.logical_and(after <= before / 2, ops.logical_not(ops.all(ops.isfinite(rows)))), "float32")


def blank_record(weights: int, tiny: float | None) -> np.ndarray:
    """Gives a new record of the loss scale, the count of skips, and the rows of `measure_gradients`.

    One array is one transfer.
    """
    return np.array([1.0, 0.0] + [0.0] * weights * row_width(tiny), np.float32)


def row_width(tiny: float | None) -> int:
    return 1 if tiny is None else 3


def places_of(slots: list[int], tiny: float | None) -> np.ndarray:
    """Gives the places in the record of the loss scale, the count of skips, and then the rows of these weights."""
    width = row_width(tiny)
    return np.array([0, 1, *(2 + slot * width + column for slot in slots for column in range(width))], np.int32)


def read_record(record: np.ndarray, skipped: int, tiny: float | None) -> StepGradients:
    rows = record[2:].reshape(-1, row_width(tiny))
    return StepGradients(rows[:, 0], float(record[0]), skipped, None if tiny is None else rows[:, 1:])


def sampled(size: int) -> slice:
    """Chooses up to `SAMPLE` evenly spaced values of a flat gradient."""
    stride = size // SAMPLE | 1  # An odd stride does not stay in one column of a kernel.
    return slice(0, SAMPLE * stride, stride)


def _sample(gradient: Any) -> Any:
    """Gives `SAMPLE` values of a gradient. A small one is padded with zeros, which count for nothing."""
    flat = ops.reshape(gradient, (-1,))
    sample = flat[sampled(flat.shape[0] or 0)]
    return ops.concatenate([sample, ops.zeros(SAMPLE, "float32")])[:SAMPLE]
