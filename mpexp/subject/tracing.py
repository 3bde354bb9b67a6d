"""Traces the operations of a model's code, each with the layer that runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mpexp import backend
from mpexp.engine.causes.trace import Trace
from mpexp.engine.subject import Batch
from mpexp.keras_support import internals
from mpexp.keras_support.logs import loss_names
from mpexp.keras_support.paths import is_trained, pinnable_paths
from mpexp.keras_support.tensors import as_tensors, dtype_of, tensors_in
from mpexp.observations import Quantity
from mpexp.subject.runner import Runner


def trace_in_layers(runner: Runner, function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]] = ()) -> Trace:
    paths = {id(layer): path for path, layer in pinnable_paths(runner.model).items()}

    def labelling(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        if id(layer) not in paths:
            return call(*args, **kwargs)
        with backend.active().labelled(paths[id(layer)]):
            return call(*args, **kwargs)

    with runner.unchanged(), internals.intercepting_calls(labelling):
        return backend.active().trace(function, named)


def trace_predict_step(runner: Runner, batch: Batch) -> Trace:
    tensors = as_tensors(batch)

    def outputs() -> list[Any]:
        return [one for one in tensors_in(runner.eager_predict(tensors)) if dtype_of(one) != "string"]

    return trace_in_layers(runner, outputs, _named_data(tensors))


def trace_train_step(runner: Runner, batch: Batch, result: str, scale: float) -> Trace:
    """`result` is `Quantity.STEP_LOSS`, `Quantity.GRADIENT`, or the name of a weight whose change is wanted."""
    tensors, framework = as_tensors(batch), backend.active()
    runner.set_loss_scale(scale)

    def loss() -> list[Any]:
        logs = runner.dry_step(tensors).logs
        return [ops.convert_to_tensor(logs[name]) for name in runner.habits.loss_names or loss_names(logs)]

    def gradients() -> list[Any]:
        calls = runner.dry_step(tensors).handovers
        pairs = [pair for call in calls for pair in zip(call.gradients, call.weights, strict=True)]
        return [framework.as_tensor(gradient) for gradient, weight in pairs if _is_learnt(weight)]

    def change() -> list[Any]:
        variable = runner.variables[result]
        place = next(at for at, one in enumerate(runner.model.non_trainable_variables) if one is variable)
        before = ops.cast(framework.protector()(framework.as_tensor(variable.value)), "float32")
        return [ops.cast(framework.as_tensor(runner.dry_step(tensors).untrained[place]), "float32") - before]

    results: dict[str, Callable[[], list[Any]]] = {Quantity.STEP_LOSS: loss, Quantity.GRADIENT: gradients}
    return trace_in_layers(runner, results.get(result, change), _named_data(tensors))


def _is_learnt(weight: Any) -> bool:
    """A step may hand over the framework's own variables."""
    return not isinstance(weight, keras.Variable) or is_trained(weight)


def _named_data(batch: Batch) -> list[tuple[Any, str]]:
    return [(tensor, "the data") for tensor in tensors_in(batch)]
