"""One captured call, run again on one side: alone, between stand-ins for its sublayers, or in its place."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend
from mpexp.backend.protocol import Function
from mpexp.engine.causes.trace import Trace
from mpexp.engine.stages import Result
from mpexp.errors import raise_if_out_of_memory
from mpexp.formats.closeness import difference
from mpexp.keras_support import internals
from mpexp.keras_support.paths import is_trained
from mpexp.keras_support.tensors import dtype_of, flat, floats_in, is_float, keep_mask, tensors_in, to_array
from mpexp.subject.capture import LOSS, MODEL, Call, Capture, Key, protected


class Stage:
    """A call that `source` captured, on the model of `side`."""

    def __init__(self, side: Capture, source: Capture, call: Call, in_place: bool) -> None:
        """`in_place` runs it inside a forward pass, for a layer that depends on more than its arguments."""
        self.call, self._side, self._source, self._in_place = call, side, source, in_place
        path, runner = call.key[0], side.runner
        self.layer = runner.model if path in (MODEL, LOSS) else runner.layers[path]
        self._target = source.loss_function(runner.model) if path == LOSS else self.layer
        self._variables = self.layer.variables
        # The loss owns no weights, although its penalties read them.
        owned = [] if path == LOSS else [v for v in self.layer.weights if "float" in v.dtype]
        own = owned if call.passed is None else internals.own_variables(self.layer)
        self.trainable = [variable for variable in own if is_trained(variable)]
        self.non_trainable = [variable for variable in owned if not variable.trainable]

    def run(
        self,
        inputs: list[Any],
        cotangents: list[Any] | None = None,
        scale: float = 1.0,
        weights: dict[int, Any] | None = None,
        wrap: Callable[[Function], Function] | None = None,
    ) -> Result:
        """`inputs` replace the call's float arguments, and `weights` the values of variables, by `id`."""
        compute = self._computation(inputs, cotangents, scale, weights or {})
        return self.result_of(self._placed(wrap(compute) if wrap else compute), cotangents is not None, scale)

    def result_of(self, computed: tuple, has_gradients: bool, scale: float) -> Result:
        (outputs, added_loss, state), gradients = computed
        # Training never asks for the gradient of an input that no weight lies behind.
        needed = [gradient for gradient, learned in zip(gradients, self.call.learned, strict=False) if learned]
        pooled = [needed, gradients[len(self.call.learned) :]] if has_gradients else []
        changes = {index: difference(flat([self.non_trainable[index].value]), flat([state[index]])) for index in state}
        return Result(
            [to_array(output) for output in outputs],
            to_array(added_loss),
            [flat(group, np.float32) / scale for group in pooled],
            {index: change for index, change in changes.items() if change.any()},
        )

    def trace(
        self, inputs: list[Any], dtypes: list[str], cotangents: list[Any] | None, scale: float
    ) -> tuple[Trace, Any]:
        """Begins with the cast of the `inputs` to `dtypes`. Also gives the structure of the trace's results."""
        framework, structures = backend.active(), []
        weights = {id(one): framework.as_tensor(one.value) for one in (*self.trainable, *self.non_trainable)}
        named = [(weights[id(one)], f"its weight `{one.name}`") for one in (*self.trainable, *self.non_trainable)]

        def results() -> list[Any]:
            given = [ops.cast(tensor, dtype) for tensor, dtype in zip(inputs, dtypes, strict=True)]
            computed = self._computation(given, cotangents, scale, weights)()
            structures.append(tree.map_structure(lambda _: 0, computed))
            return list(map(framework.as_tensor, tree.flatten(computed)))

        named += [(tensor, "its input") for tensor in inputs]
        return self._placed(lambda: framework.trace(results, named)), structures[-1]

    def _computation(
        self, inputs: list[Any], cotangents: list[Any] | None, scale: float, weights: dict[int, Any]
    ) -> Callable[[], tuple[tuple, list[Any]]]:
        values = {id(variable): variable.value for variable in self._variables} | weights
        # Run eagerly, TensorFlow would ask a quantized layer's gradient function for that of each variable it reads.
        values |= {
            id(one): backend.active().as_tensor(one.value) for one in self._variables if one.overwrite_with_gradient
        }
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

        return compute

    def _call(self, inputs: list[Any], values: dict[int, Any]) -> tuple[list[Any], Any, dict[int, Any]]:
        replacements = iter(inputs)
        leaves = [keep_mask(leaf, next(replacements)) if is_float(leaf) else leaf for leaf in self.call.leaves]
        args, kwargs = tree.pack_sequence_as((self.call.args, self.call.kwargs), protected(leaves))
        backend.active().reseed(0)
        mapping = [(variable, values[id(variable)]) for variable in self._variables]
        # A layer may cache tensors on itself, as a recurrent cell does its dropout mask.
        attributes = dict(vars(self.layer))
        try:
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                before = list(map(scope.get_current_value, self.non_trainable))
                with internals.inside_call(self.call.context):
                    outputs = (self._target if self.call.passed is None else self._between)(*args, **kwargs)
                added = sum((ops.sum(ops.cast(loss, "float32")) for loss in scope.losses), ops.zeros(()))
        finally:
            vars(self.layer).update(attributes)
        numeric = [tensor for tensor in tensors_in(outputs) if dtype_of(tensor) != "string"]
        after = enumerate(map(scope.get_current_value, self.non_trainable))
        return numeric, added, {index: value for index, value in after if value is not before[index]}

    def _between(self, args: tuple, returned: list[Any], /, **kwargs: Any) -> list[Any]:
        """Runs the block's own operations. Each sublayer returns what it is told, and its input is an output."""
        layers = self._side.runner.layers
        waiting = [(layers[path], outputs) for (path, _), outputs in zip(self.call.children, returned, strict=True)]
        stood_in, handed = {id(layer) for layer, _ in waiting}, []

        def stand_in(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            if id(layer) not in stood_in:
                return call(*args, **kwargs)
            expected, outputs = waiting.pop(0)
            if layer is not expected:
                raise LookupError("The block calls its layers in another order.")
            handed.append(tensors_in((args, kwargs)))
            return outputs

        with internals.intercepting_calls(stand_in), backend.active().inside_functions():
            outputs = self.layer(*args, **kwargs)
        handed.append(tensors_in(outputs))
        return [handed[receiver][index] for receiver, index in self.call.passed or ()]

    def _placed(self, work: Callable[[], Any]) -> Any:
        """In place, the layers before this one return float32's outputs, so that it inherits only their rounding."""
        if not self._in_place:
            with self._side.runner.arithmetic():
                return work()
        reached, results = False, []

        def lead_up(key: Key, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            nonlocal reached
            if key == self.call.key and not reached:
                reached = True
                results.append(work())
                return protected(self._side.calls[key].outputs)
            outputs = call(*args, **kwargs)
            if reached or key not in self._source.calls:
                return outputs
            exact = iter(protected(floats_in(self._source.calls[key].outputs)))
            return tree.map_structure(
                lambda t: keep_mask(t, ops.cast(next(exact), t.dtype)) if is_float(t) else t, outputs
            )

        try:
            self._side.run(lead_up)
        except Exception as error:
            raise_if_out_of_memory(error)
            if not results:  # The rest of the pass only empties whatever the layers share.
                raise
        return results[0]
