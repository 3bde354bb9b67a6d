"""One captured call, ready to run on the float32 layer and on its half-precision twin."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend, keras_internals
from mpexp.closeness import norm, relative_error
from mpexp.diagnosis import measures
from mpexp.diagnosis.capture import LOSS, MODEL, Call, Pass
from mpexp.diagnosis.stage import Result, Stage
from mpexp.diagnosis.tensors import dtype_of, flat, floats_in, to_array
from mpexp.formats import HALF, Format


@dataclass(frozen=True)
class Probe:
    """One batch at one set of weights, run through both models."""

    name: str
    reference: Pass
    candidate: Pass
    format: Format
    loss_scale: float
    loss_size: float
    """What an error in a loss is compared with. A loss near zero would make any error look large."""
    decisive: bool


class Twins:
    """Errors are in roundoffs."""

    def __init__(self, probe: Probe, call: Call, inherits_state: bool) -> None:
        """`inherits_state` is for a block whose state is updated by layers inside it, which answer for that."""
        self._inherits_state = inherits_state
        self.probe, self.call, self.path = probe, call, call.key[0]
        self.reference = Stage(probe.reference.trainee, probe.reference, call)
        self.candidate = Stage(probe.candidate.trainee, probe.reference, call)
        self.inputs = floats_in((call.args, call.kwargs))
        twin, layer = probe.candidate.calls[call.key], self.candidate.layer
        dtypes = [dtype_of(leaf) for leaf in floats_in((twin.args, twin.kwargs))]
        self._dtypes = dtypes if len(dtypes) == len(self.inputs) else [layer.compute_dtype] * len(self.inputs)
        casts = self.path != LOSS and layer.compute_dtype in HALF and keras_internals.casts_inputs(layer)
        self.rounded = [casts or dtype in HALF for dtype in self._dtypes]
        """Which inputs the candidate's layer sees in half precision."""
        self.half_output = any(dtype_of(tensor) in HALF for tensor in floats_in(twin.outputs))

    @property
    def role(self) -> str:
        layer = self.reference.layer
        if self.path in (MODEL, LOSS):
            return "model" if self.path == MODEL else "loss"
        # A recurrent layer's own work is the loop, in which its cell's small errors add up.
        return "block" if keras_internals.sublayers(layer) and not isinstance(layer, keras.layers.RNN) else "layer"

    @cached_property
    def incoming(self) -> list[np.ndarray]:
        """The loss's gradient at each float output."""
        return [to_array(gradient) for gradient in self.probe.reference.cotangents.get(self.call.key, ())]

    @cached_property
    def cotangents(self) -> list[Any] | None:
        """None where training runs no backward pass through this stage."""
        if not self.probe.reference.training or not (any(self.call.learned) or self.reference.trainable):
            return None
        reaches_loss = self.call.adds_loss or any(map(np.any, self.incoming))
        return self.probe.reference.cotangents.get(self.call.key) if reaches_loss else None

    @cached_property
    def exact(self) -> Result:
        return self.reference.run(self.inputs, self.cotangents)

    def run_candidate(self, runner: Callable[[Callable[[], Any]], Any] | None = None) -> tuple[Result, float]:
        """Lowers the loss scale as the scaler would, until the gradient is finite or scaling cannot be the reason."""
        scale = self.probe.loss_scale
        while True:
            try:
                result = self.candidate.run(self.given, self.cotangents, scale, runner=runner)
            except Exception as error:
                if runner or not backend.active().lacks_kernel(error):
                    raise
                return self.run_candidate(backend.active().compiled)
            if self.gradient_error(self.exact, result) != math.inf or self.output_error(self.exact, result) == math.inf:
                return result, scale
            sizes = np.abs(np.concatenate([flat(self.cotangents or []), *self.exact.gradients]))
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
        frozen = [] if self._updates_state else self.reference.non_trainable
        weights = {id(v): rounded(ops.convert_to_tensor(v.value)) for v in (*self.reference.trainable, *frozen)}
        result = self.reference.run(inputs, cotangents, weights=weights)
        # A gradient leaves in the dtype that its input or weight came in. What that loses is the loss scale's doing.
        half = (any(self.rounded), self.candidate.layer.compute_dtype in HALF)
        pairs = zip(result.gradients, half, strict=False)
        result = replace(result, gradients=[self.probe.format.round(g * scale) / scale if h else g for g, h in pairs])
        return result if self._updates_state else replace(result, state=self.exact.state)

    def run_jittered(self, roundoffs: float, seed: int) -> Result:
        """Float32 arithmetic on inputs and weights that are each off by about `roundoffs`."""
        rng, size = np.random.default_rng(seed), roundoffs * self.probe.format.roundoff

        def jittered(tensor: Any) -> Any:
            return tensor * ops.cast(1 + size * rng.standard_normal(tensor.shape), tensor.dtype)

        weights = {id(v): jittered(ops.convert_to_tensor(v.value)) for v in self.reference.trainable}
        return self.reference.run(list(map(jittered, self.inputs)), self.cotangents, weights=weights)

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
        return flat([variable.value for variable in self.reference.non_trainable])

    @cached_property
    def _updates_state(self) -> bool:
        return not np.array_equal(self.exact.state, self._state, equal_nan=True)

    @cached_property
    def _unit_gradients(self) -> list[float]:
        outputs = [self.probe.loss_size] if self.path == LOSS else floats_in(self.call.outputs)
        inputs = [tensor for tensor, learned in zip(self.inputs, self.call.learned, strict=True) if learned]
        weights = math.hypot(*(norm(weight.numpy()) for weight in self.reference.trainable))
        arrays, incoming = [*map(to_array, outputs), self.exact.added_loss], [*self.incoming, np.ones(())]
        return [measures.unit_gradient(arrays, incoming, size) for size in (norm(flat(inputs)), weights)]
