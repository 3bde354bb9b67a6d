"""One captured call, run again alone on the float32 layer and on the candidate's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend
from mpexp.backend.protocol import Function
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import dtype_of, flat, floats_in, is_float, keep_mask, tensors_in, to_array
from mpexp.numerics.closeness import norm, relative_error
from mpexp.numerics.formats import HALF, Format
from mpexp.replay import measures
from mpexp.replay.capture import LOSS, MODEL, Call, Capture
from mpexp.training.runner import Runner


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
    """A captured call, on one side."""

    def __init__(self, runner: Runner, source: Capture, call: Call) -> None:
        self.call = call
        path = call.key[0]
        self.layer = runner.model if path in (MODEL, LOSS) else runner.layers[path]
        self._target = source.loss_function(runner.model) if path == LOSS else self.layer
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
        wrap: Callable[[Function], Function] | None = None,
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

        (outputs, added_loss, state), gradients = (wrap(compute) if wrap else compute)()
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
                with internals.inside_call(self.call.context):
                    outputs = self._target(*args, **kwargs)
                added = sum((ops.sum(ops.cast(loss, "float32")) for loss in scope.losses), ops.zeros(()))
        finally:
            vars(self.layer).update(attributes)
        numeric = [tensor for tensor in tensors_in(outputs) if dtype_of(tensor) != "string"]
        return numeric, added, [scope.get_current_value(variable) for variable in self.non_trainable]


@dataclass(frozen=True)
class Probe:
    """One batch at one set of weights, run through both models."""

    name: str
    reference: Capture
    candidate: Capture
    format: Format
    loss_scale: float
    loss_size: float
    """What an error in a loss is compared with. A loss near zero would make any error look large."""
    decisive: bool


class StagePair:
    """The same call on both sides. Errors are in roundoffs."""

    def __init__(self, probe: Probe, call: Call, inherits_state: bool) -> None:
        """`inherits_state` is for a block whose state is updated by layers inside it, which answer for that."""
        self._inherits_state = inherits_state
        self.probe, self.call, self.path = probe, call, call.key[0]
        self.reference_stage = Stage(probe.reference.runner, probe.reference, call)
        self.candidate_stage = Stage(probe.candidate.runner, probe.reference, call)
        self.inputs = floats_in((call.args, call.kwargs))
        twin, layer = probe.candidate.calls[call.key], self.candidate_stage.layer
        dtypes = [dtype_of(leaf) for leaf in floats_in((twin.args, twin.kwargs))]
        self._dtypes = dtypes if len(dtypes) == len(self.inputs) else [layer.compute_dtype] * len(self.inputs)
        casts = self.path != LOSS and layer.compute_dtype in HALF and internals.casts_inputs(layer)
        self.rounded = [casts or dtype in HALF for dtype in self._dtypes]
        """Which inputs the candidate's layer sees in half precision."""
        self.half_output = any(dtype_of(tensor) in HALF for tensor in floats_in(twin.outputs))

    @property
    def role(self) -> str:
        layer = self.reference_stage.layer
        if self.path in (MODEL, LOSS):
            return "model" if self.path == MODEL else "loss"
        # A recurrent layer's own work is the loop, in which its cell's small errors add up.
        return "block" if internals.sublayers(layer) and not isinstance(layer, keras.layers.RNN) else "layer"

    @cached_property
    def incoming(self) -> list[np.ndarray]:
        """The loss's gradient at each float output."""
        return [to_array(gradient) for gradient in self.probe.reference.cotangents.get(self.call.key, ())]

    @cached_property
    def cotangents(self) -> list[Any] | None:
        """None where training runs no backward pass through this stage."""
        if not self.probe.reference.training or not (any(self.call.learned) or self.reference_stage.trainable):
            return None
        reaches_loss = self.call.adds_loss or any(map(np.any, self.incoming))
        return self.probe.reference.cotangents.get(self.call.key) if reaches_loss else None

    @cached_property
    def reference(self) -> Result:
        return self.reference_stage.run(self.inputs, self.cotangents)

    def run_candidate(self, wrap: Callable[[Function], Function] | None = None) -> tuple[Result, float]:
        """Lowers the loss scale as the scaler would, until the gradient is finite or scaling cannot be the reason."""
        scale = self.probe.loss_scale
        while True:
            try:
                result = self.candidate_stage.run(self.given, self.cotangents, scale, wrap=wrap)
            except Exception as error:
                if wrap or not backend.active().lacks_kernel(error):
                    raise
                return self.run_candidate(backend.active().compiled)
            overflows = self.gradient_error(self.reference, result) == math.inf
            if not overflows or self.output_error(self.reference, result) == math.inf:
                return result, scale
            sizes = np.abs(np.concatenate([flat(self.cotangents or []), *self.reference.gradients]))
            if scale * sizes.max(initial=0, where=np.isfinite(sizes)) <= 1 / 16:
                return result, scale
            scale /= 16

    @cached_property
    def given(self) -> list[Any]:
        """Each input in the dtype in which it really reaches the candidate's layer."""
        return [ops.cast(tensor, dtype) for tensor, dtype in zip(self.inputs, self._dtypes, strict=True)]

    def run_rounded(self, scale: float) -> Result:
        """Float32 arithmetic on inputs, weights and incoming gradients rounded as the candidate rounds them."""

        def rounded(tensor: Any, factor: float = 1.0) -> Any:
            return ops.cast(ops.cast(tensor * factor, self.probe.format.name), tensor.dtype) / factor

        inputs = [rounded(t) if is_rounded else t for t, is_rounded in zip(self.inputs, self.rounded, strict=True)]
        cotangents = self.cotangents and [rounded(g, scale) if self.half_output else g for g in self.cotangents]
        # State that the call updates stays exact, because rounding it is the layer's own doing.
        frozen = [] if self._updates_state else self.reference_stage.non_trainable
        weights = {id(v): rounded(ops.convert_to_tensor(v.value)) for v in (*self.reference_stage.trainable, *frozen)}
        result = self.reference_stage.run(inputs, cotangents, weights=weights)
        # A gradient leaves in the dtype that its input or weight came in. What that loses is the loss scale's doing.
        half = (any(self.rounded), self.candidate_stage.layer.compute_dtype in HALF)
        pairs = zip(result.gradients, half, strict=False)
        result = replace(result, gradients=[self.probe.format.round(g * scale) / scale if h else g for g, h in pairs])
        return result if self._updates_state else replace(result, state=self.reference.state)

    def run_jittered(self, roundoffs: float, seed: int) -> Result:
        """Float32 arithmetic on inputs and weights that are each off by about `roundoffs`."""
        rng, size = np.random.default_rng(seed), roundoffs * self.probe.format.roundoff

        def jittered(tensor: Any) -> Any:
            return tensor * ops.cast(1 + size * rng.standard_normal(tensor.shape), tensor.dtype)

        weights = {id(v): jittered(ops.convert_to_tensor(v.value)) for v in self.reference_stage.trainable}
        return self.reference_stage.run(list(map(jittered, self.inputs)), self.cotangents, weights=weights)

    def output_error(self, reference: Result, result: Result) -> float:
        size = self.probe.loss_size
        least = [size if self.path == LOSS else 0.0] * len(reference.outputs) + [size]
        references, results = ([*side.outputs, side.added_loss] for side in (reference, result))
        return measures.worst_error(references, results, least) / self.probe.format.roundoff

    def gradient_error(self, reference: Result, result: Result) -> float | None:
        if self.cotangents is None:
            return None
        error = measures.worst_error(reference.gradients, result.gradients, self._unit_gradients)
        return error / self.probe.format.roundoff

    def state_error(self, reference: Result, result: Result) -> float | None:
        if self._inherits_state or not self._updates_state:
            return None
        return relative_error(reference.state - self._state, result.state - self._state) / self.probe.format.roundoff

    @cached_property
    def _state(self) -> np.ndarray:
        return flat([variable.value for variable in self.reference_stage.non_trainable])

    @cached_property
    def _updates_state(self) -> bool:
        return not np.array_equal(self.reference.state, self._state, equal_nan=True)

    @cached_property
    def _unit_gradients(self) -> list[float]:
        outputs = [self.probe.loss_size] if self.path == LOSS else floats_in(self.call.outputs)
        inputs = [tensor for tensor, learned in zip(self.inputs, self.call.learned, strict=True) if learned]
        weights = math.hypot(*(norm(weight.numpy()) for weight in self.reference_stage.trainable))
        arrays, incoming = [*map(to_array, outputs), self.reference.added_loss], [*self.incoming, np.ones(())]
        return [measures.unit_gradient(arrays, incoming, size) for size in (norm(flat(inputs)), weights)]
