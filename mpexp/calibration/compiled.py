"""An operator's layer, built and compiled once, as a function from one trial's arrays to its output and gradients."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.calibration.operators.operator import Arrays, Operator
from mpexp.calibration.result import OUTPUT, gradient_name
from mpexp.calibration.trials import chunk_size
from mpexp.errors import ModelError
from mpexp.formats.closeness import widen
from mpexp.keras_support import internals
from mpexp.keras_support.building import pin_layer, preserved_random_state
from mpexp.settings import Execution

LARGEST_BATCH = 64


def build_layer(operator: Operator, policy: str, arguments: list[np.ndarray]) -> tuple[keras.Layer, tuple[int, ...]]:
    """Gives the built layer and the shape of its output. Its initial weights are the same every time."""
    with _constructing(policy):
        layer = operator.layer()
        dtype = keras.DTypePolicy(policy).compute_dtype
        symbols = [
            keras.KerasTensor(one.shape, dtype if one.dtype.kind == "f" else one.dtype.name) for one in arguments
        ]
        output = operator.call(layer, symbols)
    if not isinstance(output, keras.KerasTensor):
        raise ModelError(f"{layer.name} returns a {type(output).__name__}. Wrap it in a layer that returns one tensor.")
    return layer, tuple(output.shape)


@contextmanager
def _constructing(policy: str) -> Iterator[None]:
    def adopt(made: Any) -> None:
        # A layer that stands in for float32 or float64 must be that wide, even if its code names a narrower dtype.
        if isinstance(made, keras.Layer) and policy in ("float32", "float64"):
            pin_layer(made, policy)

    with (
        internals.audit_scope(),
        internals.construction_scope(policy, internals.new_name_counters()),
        internals.on_construction(adopt),
        preserved_random_state(),
    ):
        random.seed(0)
        yield


class CompiledLayer:
    """Weights go in as arguments, so a new trial needs neither a new layer nor a new trace."""

    def __init__(self, operator: Operator, policy: str, execution: Execution, example: Arrays) -> None:
        self._operator = operator
        self._arguments = operator.arguments()
        self.layer, _ = build_layer(operator, policy, [example[name] for name in self._arguments])
        names = [name for name in operator.shapes() if name not in self._arguments]
        self._weights = dict(zip(names, self.layer.weights, strict=True))
        self._dtype = keras.DTypePolicy(policy).compute_dtype
        self._wide = "float64" if policy == "float64" else "float32"
        real = [name for name in self._arguments if example[name].dtype.kind == "f"]
        # Inputs arrive in the compute dtype, because XLA would drop a cast to it inside the function.
        self._dtypes = {
            **{name: self._dtype if name in real else example[name].dtype for name in self._arguments},
            **{name: weight.dtype for name, weight in self._weights.items()},
        }
        trainable = [name for name, weight in self._weights.items() if weight.trainable]
        self._varied = [*real, *trainable] if operator.gradients else []
        self._modes = list(backend.active().executions[:2]) if execution == Execution.AUTO else [execution]
        self._function: Any = None
        self._batch = min(chunk_size(operator), LARGEST_BATCH)

    @property
    def execution(self) -> Execution:
        """Gives the execution mode. The first call settles it: `auto` becomes XLA if the layer compiles."""
        return self._modes[0]

    def __call__(self, arrays: Arrays, incoming: np.ndarray) -> Arrays:
        """Runs the layer on arrays whose first axis is the trials. The results are widened to float64."""
        columns = [incoming.astype(self._wide), *(arrays[name].astype(dtype) for name, dtype in self._dtypes.items())]
        parts = []
        for start in range(0, len(incoming), self._batch):
            rows = np.arange(start, start + self._batch)
            # Another batch size would compile again, so the last trial fills a short batch.
            rows = (
                rows[rows < len(incoming)] if self.execution == Execution.EAGER else np.minimum(rows, len(incoming) - 1)
            )
            parts.append(self._run([column[rows] for column in columns]))
        names = [OUTPUT, *map(gradient_name, self._varied)]
        results = (np.concatenate(column)[: len(incoming)] for column in zip(*parts, strict=True))
        return dict(zip(names, results, strict=True))

    def _run(self, columns: list[np.ndarray]) -> list[np.ndarray]:
        while True:
            function = self._function or backend.active().mapped(self._trial, self.execution)
            try:
                results = list(map(widen, function(*columns)))
            except Exception:
                if self._function or len(self._modes) == 1:
                    raise
                del self._modes[0]
            else:
                self._function = function
                return results

    def _trial(self, incoming: Any, *values: Any) -> list[Any]:
        given = dict(zip(self._dtypes, values, strict=True))

        def forward(varied: list[Any]) -> tuple[Any, Any]:
            tensors = {**given, **dict(zip(self._varied, varied, strict=True))}
            with keras.StatelessScope([(weight, tensors[name]) for name, weight in self._weights.items()]):
                output = self._operator.call(self.layer, [tensors[name] for name in self._arguments])
            return ops.sum(ops.cast(output, self._wide) * incoming) if varied else None, output

        if not self._varied:
            return [forward([])[1]]
        output, gradients = backend.active().differentiate(forward, [given[name] for name in self._varied])
        return [output, *map(backend.active().as_tensor, gradients)]
