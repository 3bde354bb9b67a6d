"""Runs one captured call again, alone, on either model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend, keras_internals
from mpexp.diagnosis.capture import LOSS, MODEL, Call, Pass
from mpexp.diagnosis.tensors import dtype_of, flat, floats_in, is_float, keep_mask, tensors_in, to_array
from mpexp.training.trainee import Trainee


@dataclass(frozen=True)
class Result:
    """Everything is float64."""

    outputs: list[np.ndarray]
    added_loss: np.ndarray
    """The sum of what the stage passed to `add_loss`."""
    gradients: list[np.ndarray]
    """Unscaled, and flat: one for all the inputs and one for all the weights. Empty without a backward pass."""
    state: np.ndarray
    """The non-trainable weights afterwards, flat."""


class Stage:
    def __init__(self, trainee: Trainee, source: Pass, call: Call) -> None:
        self.call = call
        path = call.key[0]
        self.layer = trainee.model if path in (MODEL, LOSS) else trainee.layers[path]
        self._target = source.loss_function(trainee.model) if path == LOSS else self.layer
        self._variables = self.layer.variables
        # The loss owns no weights, although its penalties read them.
        owned = [] if path == LOSS else [v for v in self.layer.weights if "float" in v.dtype]
        self.trainable = [variable for variable in owned if variable.trainable]
        self.non_trainable = [variable for variable in owned if not variable.trainable]

    def run(
        self,
        inputs: list[Any],
        cotangents: list[Any] | None = None,
        scale: float = 1.0,
        weights: dict[int, Any] | None = None,
        runner: Callable[[Callable[[], Any]], Any] | None = None,
    ) -> Result:
        """`inputs` replace the call's float arguments, and `weights` the values of variables, by `id`."""
        values = {id(variable): variable.value for variable in self._variables} | (weights or {})
        primals = [*inputs, *(backend.active().as_tensor(values[id(variable)]) for variable in self.trainable)]

        def forward(primals: list[Any]) -> tuple[Any, tuple]:
            given = dict(zip(map(id, self.trainable), primals[len(inputs) :], strict=True))
            results = self._call(primals[: len(inputs)], values | given)
            if cotangents is None:
                return None, results
            # The gradient of this sum at each output is the cotangent, rounded to the output's dtype.
            terms = zip(floats_in(results[0]), cotangents, strict=True)
            return scale * sum((ops.sum(ops.cast(out, g.dtype) * g) for out, g in terms), results[1]), results

        def compute() -> tuple[tuple, list[Any]]:
            if cotangents is None:
                return forward(primals)[1], []
            return backend.active().differentiate(forward, primals)

        (outputs, added_loss, state), gradients = runner(compute) if runner else compute()
        # Training never asks for the gradient of an input that no weight lies behind.
        needed = [gradient for gradient, learned in zip(gradients, self.call.learned, strict=False) if learned]
        pooled = [needed, gradients[len(inputs) :]] if cotangents is not None else []
        return Result(
            [to_array(output) for output in outputs],
            to_array(added_loss),
            [flat(group) / scale for group in pooled],
            flat(state),
        )

    def _call(self, inputs: list[Any], values: dict[int, Any]) -> tuple[list[Any], Any, list[Any]]:
        replacements = iter(inputs)
        leaves = [keep_mask(leaf, next(replacements)) if is_float(leaf) else leaf for leaf in self.call.leaves]
        args, kwargs = tree.pack_sequence_as((self.call.args, self.call.kwargs), leaves)
        mapping = [(variable, values[id(variable)]) for variable in self._variables]
        # A layer may cache tensors on itself, as a recurrent cell does its dropout mask.
        attributes = dict(vars(self.layer))
        try:
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                with keras_internals.inside_call(self.call.context):
                    outputs = self._target(*args, **kwargs)
                added = sum((ops.sum(ops.cast(loss, "float32")) for loss in scope.losses), ops.zeros(()))
        finally:
            vars(self.layer).update(attributes)
        numeric = [tensor for tensor in tensors_in(outputs) if dtype_of(tensor) != "string"]
        return numeric, added, [scope.get_current_value(variable) for variable in self.non_trainable]
