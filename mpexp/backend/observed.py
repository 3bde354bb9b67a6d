"""What both backends observe, in the same terms."""

import itertools
import os
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (f"{_PACKAGE}{os.sep}", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<")
_AUDIT = str(_PACKAGE / "auditing.py")


@dataclass(frozen=True)
class StepGradients:
    norms: np.ndarray
    """(weights,), unscaled. Zero for a weight that got no gradient."""
    loss_scale: float
    skipped: int
    """The updates that the loss scaler dropped since the last reading."""


@dataclass(frozen=True)
class Operation:
    """One primitive that ran inside a layer."""

    name: str
    """In lower case, without underscores."""
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    source: str | None


def user_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """`file:line` of the innermost frame that belongs to neither a library, mpexp, nor whoever started the audit."""
    inside = itertools.takewhile(lambda frame: frame[0] != _AUDIT, frames)
    return next((f"{file}:{line}" for file, line in inside if not file.startswith(_LIBRARIES)), None)


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """A custom `train_step` may use several."""
    found = {id(value): value for value in vars(model).values() if isinstance(value, keras.Optimizer)}
    wrapped = {id(getattr(optimizer, "inner_optimizer", None)) for optimizer in found.values()}
    return [optimizer for key, optimizer in found.items() if key not in wrapped]


def is_dynamic(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def by_slot(gradients: list[Any], weights: list[keras.Variable], slots: dict[int, int]) -> dict[int, Any]:
    """The gradients of the watched weights, under the slot that `slots` gives each weight's `id`."""
    pairs = zip(gradients, weights, strict=True)
    return {slots[id(weight)]: gradient for gradient, weight in pairs if gradient is not None and id(weight) in slots}


def measure_gradients(optimizer: keras.Optimizer, gradients: list[Any]) -> tuple[Any, Any, Any]:
    """Tensors for the unscaled norms, the loss scale, and 1 if the scaler will skip this update."""
    scale = ops.cast(optimizer.scale_loss(ops.ones((), "float32")), "float32")
    # The square of a scaled gradient overflows float16.
    norms = ops.stack([ops.sqrt(ops.sum(ops.square(ops.cast(g, "float32")))) for g in gradients]) / scale
    skipped = ops.logical_and(is_dynamic(optimizer), ops.logical_not(ops.all(ops.isfinite(norms))))
    return norms, scale, ops.cast(skipped, "float32")
