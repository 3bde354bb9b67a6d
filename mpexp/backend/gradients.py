"""Measuring gradients where they reach an optimizer, in the same way on every backend."""

from typing import Any

import keras
from keras import ops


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
    # Through the class, so that a hook on the optimizer sees only the step's own calls.
    scale = ops.cast(type(optimizer).scale_loss(optimizer, ops.ones((), "float32")), "float32")
    # The square of a scaled gradient overflows float16.
    norms = ops.stack([ops.sqrt(ops.sum(ops.square(ops.cast(g, "float32")))) for g in gradients]) / scale
    skipped = ops.logical_and(is_dynamic(optimizer), ops.logical_not(ops.all(ops.isfinite(norms))))
    return norms, scale, ops.cast(skipped, "float32")
