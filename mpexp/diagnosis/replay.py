"""Measures each stage's own error: the candidate's layer, alone, on what the float32 model saw."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend, keras_internals
from mpexp.closeness import norm, relative_error
from mpexp.diagnosis import measures
from mpexp.diagnosis.capture import LOSS, MODEL, Call, Pass, dtype_of, floats_in, is_float
from mpexp.diagnosis.mechanisms import find_mechanism
from mpexp.diagnosis.places import definition_of
from mpexp.diagnosis.stage import Result, Stage, flat, to_array
from mpexp.evidence import Mechanism, Replay, Split
from mpexp.formats import HALF, Format

CLOSER_LOOK = 8
"""Roundoffs. A smaller error is plain rounding, and is not split or explained."""
MOST_OPERATIONS = 3000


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


class StageReplay:
    def __init__(self, probe: Probe, call: Call) -> None:
        self.probe, self.call, self.path = probe, call, call.key[0]
        self.reference = Stage(probe.reference.trainee, probe.reference, call)
        self.candidate = Stage(probe.candidate.trainee, probe.reference, call)
        self.inputs = floats_in((call.args, call.kwargs))
        twin = probe.candidate.calls[call.key]
        dtypes = [dtype_of(leaf) for leaf in floats_in((twin.args, twin.kwargs))]
        if len(dtypes) != len(self.inputs):
            dtypes = [self.candidate.layer.compute_dtype] * len(self.inputs)
        # Each input arrives in the dtype that it really has in the candidate.
        self.given = [ops.cast(tensor, dtype) for tensor, dtype in zip(self.inputs, dtypes, strict=True)]
        layer = self.candidate.layer
        casts = self.path != LOSS and layer.compute_dtype in HALF and keras_internals.casts_inputs(layer)
        self.rounded = [casts or dtype in HALF for dtype in dtypes]
        self.half_outputs = [dtype_of(tensor) in HALF for tensor in floats_in(twin.outputs)]

    @property
    def role(self) -> str:
        layer = self.reference.layer
        if self.path in (MODEL, LOSS):
            return "model" if self.path == MODEL else "loss"
        # A recurrent layer's own work is the loop, in which its cell's small errors add up.
        return "block" if keras_internals.sublayers(layer) and not isinstance(layer, keras.layers.RNN) else "layer"

    def measure(self) -> Replay:
        probe, format_ = self.probe, self.probe.format
        cotangents = probe.reference.cotangents.get(self.call.key) if probe.reference.training else None
        if not cotangents or not (self.inputs or self.reference.trainable):
            cotangents = None
        self.cotangents, self.exact = cotangents, self.reference.run(self.inputs, cotangents)
        self._set_yardsticks()
        result, scale = self._run_candidate()
        replay = self._describe(result, scale)
        if self._suspect(replay):
            replay = self._look_closer(replay, result, scale)
        overflows = scale < probe.loss_scale and replay.gradient_error != math.inf
        lost = None
        if cotangents is not None and any(self.half_outputs):
            groups = (flat(cotangents), self.exact.gradients[1])
            lost = max(measures.lost_share(group, probe.loss_scale, format_) for group in groups)
        return replace(replay, overflow_scale=probe.loss_scale if overflows else None, lost_gradient=lost)

    def _set_yardsticks(self) -> None:
        self.before = flat([variable.value for variable in self.reference.non_trainable])
        self.least_output = self.probe.loss_size if self.path == LOSS else 0.0
        self.least_gradients = []
        if self.cotangents is not None:
            outputs, cotangents = ([to_array(t) for t in ts] for ts in (floats_in(self.call.outputs), self.cotangents))
            outputs = [np.asarray(self.probe.loss_size)] if self.path == LOSS else outputs
            sizes = (norm(flat(self.inputs)), _weight_norm(self.reference.trainable))
            self.least_gradients = [measures.unit_gradient(outputs, cotangents, size) for size in sizes]

    def _run_candidate(self, **how: Any) -> tuple[Result, float]:
        """Lowers the loss scale as the scaler would, until the gradient is finite or scaling cannot be the reason."""
        scale = self.probe.loss_scale
        while True:
            try:
                result = self.candidate.run(self.given, self.cotangents, scale, **how)
            except Exception as error:
                if how or not backend.active().lacks_kernel(error):
                    raise
                return self._run_candidate(runner=backend.active().compiled)
            if result is None or self._gradient_error(self.exact, result) != math.inf:
                return result, scale
            gradients = np.abs(np.concatenate([flat(self.cotangents), *self.exact.gradients]))
            if self._output_error(self.exact, result) == math.inf or scale * np.nanmax(gradients) <= 2**-4:
                return result, scale
            if (scale := scale / 16) < 2**-40:
                return result, scale

    def _output_error(self, reference: Result, result: Result) -> float:
        least = [self.least_output] * len(reference.outputs) + [self.probe.loss_size]
        sides = ([*side.outputs, side.added_loss] for side in (reference, result))
        return measures.worst_error(*sides, least) / self.probe.format.roundoff

    def _gradient_error(self, reference: Result, result: Result) -> float | None:
        if self.cotangents is None:
            return None
        return (
            measures.worst_error(reference.gradients, result.gradients, self.least_gradients)
            / self.probe.format.roundoff
        )

    def _state_error(self, reference: Result, result: Result) -> float | None:
        if np.array_equal(reference.state, self.before):
            return None
        return relative_error(reference.state - self.before, result.state - self.before) / self.probe.format.roundoff

    def _describe(self, result: Result, scale: float) -> Replay:
        format_, exact = self.probe.format, self.exact
        channel = measures.worst_channel(exact.outputs[0], result.outputs[0]) if exact.outputs else None
        name = self.probe.reference.trainee.model.name
        sources = [source or name for source in self.call.sources if source is not None]
        rounded = [tensor for tensor, is_rounded in zip(self.inputs, self.rounded, strict=True) if is_rounded]
        sizes = np.abs(flat(rounded))
        replay = Replay(
            {MODEL: name, LOSS: "loss"}.get(self.path, self.path),
            self._output_error(exact, result),
            self._gradient_error(exact, result),
            self._state_error(exact, result),
            *measures.value_range(exact.outputs, format_),
            role=self.role,
            probe=self.probe.name,
            decisive=self.probe.decisive,
            sources=tuple(dict.fromkeys(sources)),
            largest_input=float(sizes.max(initial=0, where=np.isfinite(sizes))),
            worst_channel=channel and channel[0],
            worst_channel_error=channel and channel[1] / format_.roundoff,
        )
        weigh = self.cotangents is not None or replay.output_error > CLOSER_LOOK
        return self._weigh(replay, result) if weigh and self.path != LOSS else replay

    def _weigh(self, replay: Replay, result: Result) -> Replay:
        roundoff, exact = self.probe.format.roundoff, self.exact
        cotangents = [to_array(g) for g in self.probe.reference.cotangents.get(self.call.key, ())]
        if len(cotangents) != len(exact.outputs):
            return replay
        if (found := measures.influence(exact.outputs, result.outputs, cotangents)) is None:
            return replay
        added = relative_error(exact.added_loss, result.added_loss, self.probe.loss_size)
        harmless = found[1] <= roundoff * abs(self.probe.reference.loss) and added <= roundoff
        # An infinity that the loss does not depend on, such as a mask, is harmless only while nothing turns it to NaN.
        negligible = harmless and math.isfinite(self.probe.candidate.loss)
        if replay.output_error == math.inf and not math.isfinite(self.probe.candidate.loss):
            return replay
        return replace(replay, weighted_error=max(found[0], added) / roundoff, negligible=negligible)

    def _suspect(self, replay: Replay) -> bool:
        output = 0 if replay.negligible else max(replay.output_error, replay.weighted_error or 0)
        return max(output, replay.gradient_error or 0, replay.state_error or 0) > CLOSER_LOOK

    def _look_closer(self, replay: Replay, result: Result, scale: float) -> Replay:
        if self._output_error(self.exact, self.reference.run(self.inputs)) > 1:
            # The layer draws unseeded random numbers, so only finiteness can be compared.
            errors = (e if e in (None, math.inf) else 0.0 for e in (replay.output_error, replay.gradient_error))
            return replace(
                replay, **dict(zip(("output_error", "gradient_error"), errors)), state_error=None, weighted_error=None
            )
        rounded = self._run_rounded(scale)
        replay = self._split(replay, result, rounded)
        if self._own_error(replay) > 1:
            rechecked, scale = self._run_candidate(runner=backend.active().recheck)
            if rechecked is not None:
                again = self._split(self._describe(rechecked, scale), rechecked, self._run_rounded(scale))
                if self._own_error(again) < self._own_error(replay) / 2:
                    worst = max(replay.output_error, replay.gradient_error or 0)
                    replay = replace(again, kernel_error=worst)
        return replace(replay, mechanism=self._explain(replay, scale))

    def _own_error(self, replay: Replay) -> float:
        """As a multiple of what rounding explains. A gradient's error grows with the root of the roundoff."""
        roundoff = self.probe.format.roundoff
        splits = [(replay.output_split, CLOSER_LOOK), (replay.gradient_split, 2 / math.sqrt(roundoff))]
        return max(split.own / max(least, 2 * split.floor) if split else 0 for split, least in splits)

    def _split(self, replay: Replay, result: Result, rounded: Result) -> Replay:
        def split(error: Any) -> Split | None:
            own = error(rounded, result)
            return None if own is None else Split(own, error(self.exact, rounded))

        return replace(
            replay,
            output_split=split(self._output_error),
            gradient_split=split(self._gradient_error),
            state_error=self._state_error(rounded, result),
        )

    def _run_rounded(self, scale: float) -> Result:
        def round_(tensor: Any, factor: float = 1.0) -> Any:
            return ops.cast(ops.cast(tensor * factor, self.probe.format.name), tensor.dtype) / factor

        inputs = [round_(t) if is_rounded else t for t, is_rounded in zip(self.inputs, self.rounded, strict=True)]
        cotangents = self.cotangents and [
            round_(g, scale) if is_half else g for g, is_half in zip(self.cotangents, self.half_outputs, strict=True)
        ]
        # State that the call updates stays exact, because rounding it is the layer's own doing.
        frozen = self.reference.non_trainable if np.array_equal(self.exact.state, self.before) else []
        values = {id(v): round_(ops.convert_to_tensor(v.value)) for v in (*self.reference.trainable, *frozen)}
        result = self.reference.run(inputs, cotangents, weights=values)
        return replace(result, state=self.before) if frozen else result

    def _explain(self, replay: Replay, scale: float) -> Mechanism | None:
        worst = max(replay.output_error, replay.gradient_error or 0, replay.state_error or 0)
        source = definition_of(self.candidate.layer) if self.path != LOSS else None
        found = None
        if self._own_error(replay) > 1 or (self.role != "block" and worst > 2 * CLOSER_LOOK):
            backward = self.cotangents if replay.gradient_error == math.inf else None
            seen: list[Any] = []

            def trace(function: Any) -> None:
                seen.extend(backend.active().operations(function, MOST_OPERATIONS))

            with suppress(Exception):  # Without the operations, the culprit's message is only less specific.
                self.candidate.run(self.given, backward, scale, runner=trace)
            found = find_mechanism(seen, self.probe.format, math.isfinite(worst))
        if found is None:
            return Mechanism("lost resolution" if math.isfinite(worst) else "overflow", "", source)
        return replace(found, source=found.source or source)


def replay_input(probe: Probe, stages: list[StageReplay]) -> Replay | None:
    """The cast of the model's inputs, where one happens."""
    cast = {
        id(tensor): to_array(tensor)
        for stage in stages
        for tensor, source, rounded in zip(
            stage.inputs, (s for s in stage.call.sources if s is not None), stage.rounded, strict=True
        )
        if rounded and source == "input" and math.prod(tensor.shape)
    }
    if not cast:
        return None
    format_, arrays = probe.format, list(cast.values())
    error = measures.worst_error(arrays, [format_.round(array) for array in arrays], [0.0] * len(arrays))
    column, spread = max((measures.spread_error(array, format_) for array in arrays), key=lambda pair: pair[1])
    return Replay(
        "input",
        error / format_.roundoff,
        None,
        None,
        *measures.value_range(arrays, format_),
        role="input",
        probe=probe.name,
        worst_channel=column,
        worst_channel_error=spread / format_.roundoff,
        weighted_error=max(error, spread) / format_.roundoff,
        negligible=error == math.inf and math.isfinite(probe.candidate.loss),
    )


def replay_all(probe: Probe) -> tuple[list[Replay], list[str]]:
    """Every stage in the order they finish, and a note for each that could not be replayed."""
    stages = [StageReplay(probe, call) for call in probe.reference.sample() if call.key in probe.candidate.calls]
    replays, notes = list(filter(None, [replay_input(probe, stages)])), []
    for stage in stages:
        if stage.path != LOSS and _only_wires_layers(stage.reference.layer):
            continue
        try:
            replays.append(stage.measure())
        except Exception as error:
            # A layer can depend on more than its arguments. Its parent's replay still covers it.
            notes.append(f"{stage.path.strip('/') or 'The model'} does not run alone ({type(error).__name__}).")
            import os

            if os.environ.get("MPEXP_DEBUG"):
                raise
    return replays, notes


def _only_wires_layers(layer: keras.Layer) -> bool:
    graph = keras_internals.graph_of(layer)
    return graph is not None and all(isinstance(operation, keras.Layer) for operation in graph.operations)


def _weight_norm(weights: list[keras.Variable]) -> float:
    return math.hypot(*(float(np.linalg.norm(weight.numpy().ravel())) for weight in weights))
