"""One captured call, run again on the float32 layer and on the candidate's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend
from mpexp.engine import measures
from mpexp.engine.causes.trace import Trace
from mpexp.engine.stages import CoarseProduct, QuantizedProduct, Result
from mpexp.errors import raise_if_out_of_memory
from mpexp.formats.closeness import SAME, norm
from mpexp.formats.floats import HALF, format_of
from mpexp.keras_support import internals
from mpexp.keras_support.quantization import has_scales, is_quantized, quantized_layers
from mpexp.keras_support.tensors import dtype_of, flat, floats_in, is_float, tensors_in, to_array
from mpexp.observations import HIDDEN_LOGITS, Kind, Mechanism, Place
from mpexp.subject.capture import LOSS, MODEL, Call, Capture
from mpexp.subject.coarse import coarse_product_of
from mpexp.subject.crashes import definition_of
from mpexp.subject.scales import product_of
from mpexp.subject.stage import Stage

FINDS_LOGITS = "In float32 Keras takes the logits from behind the softmax or sigmoid. Here a cast hides them from it,"
TWICE = "so with from_logits=True the loss applies that activation a second time."
CLIPS = "so the loss gets the probabilities, and clips them."


class CallPair:
    """The engine's `StagePair`."""

    def __init__(self, reference: Capture, candidate: Capture, call: Call, in_place: bool = False) -> None:
        self._source, self.call, self._path, self.only_clears = reference, call, call.key[0], False
        self._reference = Stage(reference, reference, call, in_place)
        self._candidate = Stage(candidate, reference, call, in_place)
        self.layer = self._candidate.layer
        self.place = self._place()
        self.inputs = floats_in((call.args, call.kwargs))
        twin = candidate.calls[call.key]
        if not self.whole:
            twin = candidate.between(twin, call.passed)
        dtypes = [dtype_of(leaf) for leaf in floats_in((twin.args, twin.kwargs))]
        self._dtypes = dtypes if len(dtypes) == len(self.inputs) else [self.layer.compute_dtype] * len(self.inputs)
        casts = self._path != LOSS and self.layer.compute_dtype in HALF and internals.casts_inputs(self.layer)
        # What a block's layers return is not cast on its way to the block's own code.
        returned = set() if self.whole else set(map(id, floats_in(call.args[1])))
        pairs = zip(self.inputs, self._dtypes, strict=True)
        self.rounded = [dtype in HALF or (casts and id(tensor) not in returned) for tensor, dtype in pairs]
        """Which inputs the candidate's layer sees in half precision."""
        self.half_output = any(dtype_of(tensor) in HALF for tensor in floats_in(twin.outputs))

    @property
    def whole(self) -> bool:
        return self.call.passed is None

    @property
    def inside(self) -> tuple[str, ...]:
        if not self.whole or self._path == LOSS or not internals.sublayers(self.layer):
            return ()
        prefix = f"{self._path}/" if self._path else ""
        return tuple(path for path in self._source.called if path.startswith(prefix))

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source or self._source.runner.model.name for source in self.call.sources))

    @property
    def definition(self) -> str | None:
        return None if self._path == LOSS else definition_of(self.layer)

    @cached_property
    def reference(self) -> Result:
        return self._reference.run(self.inputs, self._cotangents)

    @property
    def reproduces(self) -> bool:
        """Whether float32 gives here what it gave in the model. If not, the layer read something else as well."""
        captured = [to_array(tensor) for tensor in self._outputs]
        return measures.worst_error(captured, self.reference.outputs, [0.0] * len(captured)) < SAME

    @property
    def float_outputs(self) -> list[bool]:
        return list(map(is_float, self._outputs))

    @cached_property
    def incoming(self) -> list[np.ndarray]:
        return [to_array(gradient) for gradient in self._source.cotangents(self.call) or ()]

    @property
    def has_backward(self) -> bool:
        return self._cotangents is not None

    @property
    def largest_input(self) -> float:
        sizes = np.abs(flat([tensor for tensor, rounded in zip(self.inputs, self.rounded, strict=True) if rounded]))
        return float(sizes.max(initial=0, where=np.isfinite(sizes)))

    @property
    def primal_norms(self) -> tuple[float, float]:
        inputs = [tensor for tensor, learned in zip(self.inputs, self.call.learned, strict=True) if learned]
        return norm(flat(inputs)), math.hypot(*(norm(weight.numpy()) for weight in self._reference.trainable))

    @property
    def holds_quantized(self) -> bool:
        return self._path != LOSS and self.whole and bool(is_quantized(self.layer) or quantized_layers(self.layer))

    @property
    def hidden_input(self) -> Mechanism | None:
        if self._path != LOSS or not any(map(internals.has_logits, self.inputs)):
            return None
        losses = internals.compiled_losses(self._source.runner.model)
        if any(loss.get_config().get("from_logits") for _, loss in losses):
            return Mechanism(HIDDEN_LOGITS, f"{FINDS_LOGITS} {TWICE}", remedy="Give the loss from_logits=False.")
        return Mechanism(HIDDEN_LOGITS, f"{FINDS_LOGITS} {CLIPS}")

    def product(self) -> QuantizedProduct | None:
        if not has_scales(self.layer):
            return None
        return product_of(self.layer, self._reference, self.inputs[0], (self._path, 1) in self._source.calls)

    def coarse_product(self) -> CoarseProduct | None:
        if not is_quantized(self.layer) or has_scales(self.layer):
            return None
        return coarse_product_of(self._reference, self._candidate, self.inputs, self._given)

    def run_candidate(self, scale: float) -> Result:
        try:
            return self._candidate.run(self._given, self._cotangents, scale)
        except Exception as error:
            if not backend.active().lacks_kernel(error):
                raise
            return self._candidate.run(self._given, self._cotangents, scale, wrap=backend.active().compiled)

    def run_with_wide_sums(self, scale: float, as_xla: bool) -> Result | None:
        if not backend.active().accumulates_in_half:
            return None
        unfused = partial(backend.active().unfused, sums_as_xla=as_xla)
        try:
            return self._candidate.run(self._given, self._cotangents, scale, wrap=unfused)
        except Exception as error:
            raise_if_out_of_memory(error)
            return None  # A layer that runs only eagerly is judged by its eager error, which is the larger.

    def run_rounded(self, dtype: str, scale: float) -> Result:
        def rounded(tensor: Any, factor: float = 1.0) -> Any:
            return ops.cast(ops.cast(tensor * factor, dtype), tensor.dtype) / factor

        inputs = [rounded(t) if is_rounded else t for t, is_rounded in zip(self.inputs, self.rounded, strict=True)]
        cotangents = self._cotangents and [rounded(g, scale) if self.half_output else g for g in self._cotangents]
        # State that the call updates stays exact, because rounding it is the layer's own doing.
        frozen = [] if self.reference.state else self._reference.non_trainable
        weights = {id(v): rounded(ops.convert_to_tensor(v.value)) for v in (*self._reference.trainable, *frozen)}
        result = self._reference.run(inputs, cotangents, weights=weights)
        # A gradient leaves in the dtype that its input or weight came in. What that loses is the loss scale's doing.
        pairs = zip(result.gradients, (any(self.rounded), self.layer.compute_dtype in HALF), strict=False)
        gradients = [format_of(dtype).round(g * scale) / scale if is_half else g for g, is_half in pairs]
        return replace(result, gradients=gradients)

    def run_changed(self, change: Callable[[np.ndarray], np.ndarray], backward: bool = False) -> Result:
        def changed(tensor: Any) -> Any:
            return ops.convert_to_tensor(np.asarray(change(to_array(tensor)), dtype_of(tensor)))

        weights = {
            id(variable): changed(ops.convert_to_tensor(variable.value)) for variable in self._reference.trainable
        }
        return self._reference.run(
            list(map(changed, self.inputs)), self._cotangents if backward else None, weights=weights
        )

    def traced(self, backward: bool, scale: float) -> "TracedCall":
        cotangents = self._cotangents if backward else None
        return TracedCall((self._reference, self._candidate), self.inputs, self._dtypes, cotangents, scale)

    def _place(self) -> Place:
        if self._path == MODEL:
            return Place(Kind.MODEL, self._reference.layer.name)
        if self._path == LOSS:
            return Place(Kind.LOSS, "loss")
        is_block = internals.sublayers(self.layer) and not isinstance(self.layer, keras.layers.RNN)
        return Place(Kind.BLOCK if is_block else Kind.LAYER, self._path)

    @property
    def _outputs(self) -> list[Any]:
        return [tensor for tensor in tensors_in(self.call.outputs) if dtype_of(tensor) != "string"]

    @cached_property
    def _cotangents(self) -> list[Any] | None:
        """They are None where training runs no backward pass through this stage."""
        if not self._source.training or not (any(self.call.learned) or self._reference.trainable):
            return None
        reaches_loss = self.call.adds_loss or any(map(np.any, self.incoming))
        return self._source.cotangents(self.call) if reaches_loss else None

    @cached_property
    def _given(self) -> list[Any]:
        """Each input, in the dtype in which it really reaches the candidate's layer."""
        return [ops.cast(tensor, dtype) for tensor, dtype in zip(self.inputs, self._dtypes, strict=True)]


class TracedCall:
    """The engine's `TracedStage`."""

    def __init__(
        self,
        stages: tuple[Stage, Stage],
        inputs: list[Any],
        dtypes: list[str],
        cotangents: list[Any] | None,
        scale: float,
    ) -> None:
        self._stages, self._inputs, self._dtypes = stages, inputs, dtypes
        self._cotangents, self._scale = cotangents, scale

    def trace(self, of_candidate: bool) -> Trace:
        if not of_candidate:
            return self._stages[0].trace(
                self._inputs, list(map(dtype_of, self._inputs)), self._cotangents, self._scale
            )[0]
        trace, self._structure = self._stages[1].trace(self._inputs, self._dtypes, self._cotangents, self._scale)
        return trace

    def result_of(self, arrays: list[np.ndarray]) -> Result:
        computed = tree.pack_sequence_as(self._structure, arrays)
        return self._stages[1].result_of(computed, self._cotangents is not None, self._scale)
