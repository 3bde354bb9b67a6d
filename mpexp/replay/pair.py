"""One captured call, run again on the float32 layer and on the candidate's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.backend.protocol import Function
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import dtype_of, flat, floats_in, tensors_in, to_array
from mpexp.numerics.closeness import norm, relative_error
from mpexp.numerics.formats import HALF, Format
from mpexp.replay import measures
from mpexp.replay.capture import LOSS, MODEL, Call, Capture
from mpexp.replay.stage import Result, Stage

SAME = 1e-4
"""Two float32 runs of one layer agree this closely, even on a GPU, whose sums have no fixed order."""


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
    row: int | None = None
    """Measures the outputs in this row alone, whose error the rest of the batch would dilute."""
    sums_as_xla: bool = True


class StagePair:
    """The same call on both sides. Errors are in roundoffs."""

    def __init__(self, probe: Probe, call: Call, in_place: bool = False) -> None:
        self.probe, self.call, self.path = probe, call, call.key[0]
        self.reference_stage = Stage(probe.reference, probe.reference, call, in_place)
        self.candidate_stage = Stage(probe.candidate, probe.reference, call, in_place)
        self.inputs = floats_in((call.args, call.kwargs))
        twin, layer = probe.candidate.calls[call.key], self.candidate_stage.layer
        if call.passed is not None:
            twin = probe.candidate.between(twin, call.passed)
        dtypes = [dtype_of(leaf) for leaf in floats_in((twin.args, twin.kwargs))]
        self._dtypes = dtypes if len(dtypes) == len(self.inputs) else [layer.compute_dtype] * len(self.inputs)
        casts = self.path != LOSS and layer.compute_dtype in HALF and internals.casts_inputs(layer)
        # What a block's layers return is not cast on its way to the block's own code.
        returned = set(map(id, floats_in(call.args[1]))) if call.passed is not None else set()
        pairs = zip(self.inputs, self._dtypes, strict=True)
        self.rounded = [dtype in HALF or (casts and id(tensor) not in returned) for tensor, dtype in pairs]
        """Which inputs the candidate's layer sees in half precision."""
        self.half_output = any(dtype_of(tensor) in HALF for tensor in floats_in(twin.outputs))

    @property
    def role(self) -> str:
        layer = self.reference_stage.layer
        if self.path in (MODEL, LOSS):
            return "model" if self.path == MODEL else "loss"
        return "block" if internals.sublayers(layer) and not isinstance(layer, keras.layers.RNN) else "layer"

    @cached_property
    def incoming(self) -> list[np.ndarray]:
        """The loss's gradient at each float output."""
        return [to_array(gradient) for gradient in self.probe.reference.cotangents(self.call) or ()]

    @cached_property
    def cotangents(self) -> list[Any] | None:
        """None where training runs no backward pass through this stage."""
        if not self.probe.reference.training or not (any(self.call.learned) or self.reference_stage.trainable):
            return None
        reaches_loss = self.call.adds_loss or any(map(np.any, self.incoming))
        return self.probe.reference.cotangents(self.call) if reaches_loss else None

    @cached_property
    def reference(self) -> Result:
        return self.reference_stage.run(self.inputs, self.cotangents)

    @property
    def reproduces(self) -> bool:
        """Whether float32 gives here what it gave in the model. If not, the layer read something else as well."""
        captured = [to_array(tensor) for tensor in self.outputs]
        return measures.worst_error(captured, self.reference.outputs, [0.0] * len(captured)) < SAME

    @property
    def outputs(self) -> list[Any]:
        return [tensor for tensor in tensors_in(self.call.outputs) if dtype_of(tensor) != "string"]

    def in_focus(self, array: np.ndarray) -> np.ndarray:
        row = self.probe.row
        return array[row : row + 1] if row is not None and array.shape[:1] == (self.probe.reference.rows,) else array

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

    def run_jittered(self, roundoffs: float, seed: int, backward: bool = False) -> Result:
        """Float32 arithmetic on inputs and weights that are each off by about `roundoffs`."""
        rng, size = np.random.default_rng(seed), roundoffs * self.probe.format.roundoff

        def jittered(tensor: Any) -> Any:
            return tensor * ops.cast(1 + size * rng.standard_normal(tensor.shape), tensor.dtype)

        weights = {id(v): jittered(ops.convert_to_tensor(v.value)) for v in self.reference_stage.trainable}
        inputs = list(map(jittered, self.inputs))
        return self.reference_stage.run(inputs, self.cotangents if backward else None, weights=weights)

    def output_error(self, reference: Result, result: Result) -> float:
        size = self.probe.loss_size
        least = [size if self.path == LOSS else self._usual_row(output) for output in reference.outputs] + [size]
        references, results = ([*map(self.in_focus, side.outputs), side.added_loss] for side in (reference, result))
        if self.call.passed is not None and math.isfinite(self.probe.candidate.loss):
            masked = zip(references, results, strict=True)
            results = [measures.without_masks(exact, own, self.probe.format) for exact, own in masked]
        return measures.worst_error(references, results, least) / self.probe.format.roundoff

    def gradient_error(self, reference: Result, result: Result) -> float | None:
        if self.cotangents is None:
            return None
        error = measures.worst_error(reference.gradients, result.gradients, self._unit_gradients)
        return error / self.probe.format.roundoff

    def state_error(self, reference: Result, result: Result) -> float | None:
        if not self._updates_state:
            return None
        before = {index: self._before(index) for index in {*self.reference.state, *reference.state, *result.state}}
        changes = (
            np.concatenate([side.state.get(index, value) - value for index, value in before.items()])
            for side in (reference, result)
        )
        return relative_error(next(changes), next(changes)) / self.probe.format.roundoff

    def _usual_row(self, output: np.ndarray) -> float:
        """The norm that a single row's error is held against, so that a row near zero does not look ruined."""
        if self.in_focus(output) is output:
            return 0.0
        return float(np.median(np.linalg.norm(output.reshape(len(output), -1), axis=1)))

    def _before(self, index: int) -> np.ndarray:
        return flat([self.reference_stage.non_trainable[index].value])

    @cached_property
    def _updates_state(self) -> bool:
        assigned = self.reference.state.items()
        return not all(np.array_equal(value, self._before(index), equal_nan=True) for index, value in assigned)

    @cached_property
    def _unit_gradients(self) -> list[float]:
        outputs = [self.probe.loss_size] if self.path == LOSS else floats_in(self.call.outputs)
        inputs = [tensor for tensor, learned in zip(self.inputs, self.call.learned, strict=True) if learned]
        weights = math.hypot(*(norm(weight.numpy()) for weight in self.reference_stage.trainable))
        arrays, incoming = [*map(to_array, outputs), self.reference.added_loss], [*self.incoming, np.ones(())]
        return [measures.unit_gradient(arrays, incoming, size) for size in (norm(flat(inputs)), weights)]
