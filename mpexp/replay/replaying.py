"""Measures each stage's own error: the candidate's layer, alone, on what the float32 model saw."""

import heapq
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.backend.protocol import Function, Operation
from mpexp.evidence import Mechanism, Replay, Split
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import flat, to_array
from mpexp.numerics.closeness import relative_error
from mpexp.replay import measures
from mpexp.replay.capture import LOSS, MODEL
from mpexp.replay.crashes import definition_of
from mpexp.replay.mechanisms import find_mechanism
from mpexp.replay.pair import Probe, Result, StagePair

CLOSER_LOOK = 8
"""Roundoffs. A smaller error is plain rounding, and is neither split nor explained."""
MOST_OPERATIONS = 3000
NUDGE, SHAKE, SHAKES = 1 / 64, 4.0, 8
"""Jitters, in roundoffs. A value that rounding tips over a threshold is tipped by one of the shakes 19 times in 20."""


def replay_all(probe: Probe) -> tuple[list[Replay], list[str]]:
    """Every stage in the order they finish, and a note for each that could not be replayed."""
    calls = [call for call in probe.reference.sample() if call.key in probe.candidate.calls]
    replays: list[Replay] = []
    notes, cast_inputs = [], {}
    for call in calls:
        pair = StagePair(probe, call, _inherits_state(probe, call.key[0], replays))
        for tensor, source, rounded in zip(pair.inputs, call.sources, pair.rounded, strict=True):
            if rounded and source == "input" and math.prod(tensor.shape):
                cast_inputs[id(tensor)] = to_array(tensor)
        if pair.path != LOSS and _only_wires_layers(pair.reference_stage.layer):
            continue
        try:
            replays.append(_measure(pair))
        except Exception as error:
            # A layer can depend on more than its arguments. Its parent's replay still covers it.
            notes.append(f"{pair.path.strip('/') or 'The model'} does not run alone ({type(error).__name__}).")
    return ([_measure_input(probe, list(cast_inputs.values()))] if cast_inputs else []) + replays, notes


def _measure(pair: StagePair) -> Replay:
    probe = pair.probe
    result, scale = pair.run_candidate()
    replay = _describe(pair, result)
    if _excess(replay, probe) > 1:
        replay = _look_closer(pair, replay, result, scale)
    if scale < probe.loss_scale and replay.gradient_error != math.inf:
        replay = replace(replay, overflow_scale=probe.loss_scale)
    if pair.cotangents is not None and pair.half_output:
        gradients = (flat(pair.cotangents), pair.reference.gradients[1])
        lost = max(measures.lost_share(gradient, probe.loss_scale, probe.format) for gradient in gradients)
        replay = replace(replay, lost_gradient=lost)
    return replay


def _describe(pair: StagePair, result: Result) -> Replay:
    probe, reference = pair.probe, pair.reference
    model = probe.reference.runner.model.name
    channel = measures.worst_channel(reference.outputs[0], result.outputs[0]) if reference.outputs else None
    sizes = np.abs(flat([tensor for tensor, rounded in zip(pair.inputs, pair.rounded, strict=True) if rounded]))
    replay = Replay(
        {MODEL: model, LOSS: "loss"}.get(pair.path, pair.path),
        pair.output_error(reference, result),
        pair.gradient_error(reference, result),
        pair.state_error(reference, result),
        *measures.value_range(reference.outputs, probe.format),
        role=pair.role,
        probe=probe.name,
        decisive=probe.decisive,
        sources=tuple(dict.fromkeys(source or model for source in pair.call.sources)),
        largest_input=float(sizes.max(initial=0, where=np.isfinite(sizes))),
        worst_channel=channel[0] if channel else None,
        worst_channel_error=channel[1] / probe.format.roundoff if channel else None,
    )
    # At inference the loss's gradient costs a pass of its own, so it is fetched only for a suspect.
    if pair.path != LOSS and (probe.reference.training or replay.output_error > CLOSER_LOOK):
        return _weigh(pair, replay, result)
    return replay


def _weigh(pair: StagePair, replay: Replay, result: Result) -> Replay:
    probe, reference, roundoff = pair.probe, pair.reference, pair.probe.format.roundoff
    # An infinity that the loss does not depend on, such as a mask, is harmless only while nothing turns it to NaN.
    spreads = replay.output_error == math.inf and not math.isfinite(probe.candidate.loss)
    if spreads or len(pair.incoming) != len(reference.outputs):
        return replay
    if (found := measures.influence(reference.outputs, result.outputs, pair.incoming)) is None:
        return replay
    weighted, moved = found
    added = relative_error(reference.added_loss, result.added_loss, probe.loss_size)
    negligible = moved <= roundoff * abs(probe.reference.loss) and added <= roundoff
    return replace(replay, weighted_error=max(weighted, added) / roundoff, negligible=negligible)


def _excess(replay: Replay, probe: Probe) -> float:
    """The largest error, as a multiple of plain rounding."""
    output = 0 if replay.negligible else max(replay.output_error, replay.weighted_error or 0)
    return max(max(output, replay.state_error or 0) / CLOSER_LOOK, (replay.gradient_error or 0) / _kinks(probe))


def _own_excess(replay: Replay, probe: Probe) -> float:
    """The same for the stage's own arithmetic."""
    splits = [(replay.output_split, CLOSER_LOOK), (replay.gradient_split, _kinks(probe))]
    return max(split.own / max(least, 2 * split.floor) if split else 0 for split, least in splits)


def _kinks(probe: Probe) -> float:
    """A gradient's healthy error grows with the root of the roundoff, since rounding moves values across kinks."""
    return 2 / math.sqrt(probe.format.roundoff)


def _look_closer(pair: StagePair, replay: Replay, result: Result, scale: float) -> Replay:
    if pair.output_error(pair.reference, pair.reference_stage.run(pair.inputs)) > 1:
        # The layer draws unseeded random numbers, so only finiteness can be compared.
        return replace(
            replay,
            output_error=math.inf if replay.output_error == math.inf else 0.0,
            gradient_error=math.inf if replay.gradient_error == math.inf else None,
            state_error=None,
            weighted_error=None,
        )
    replay = _split(pair, replay, result, scale)
    if _own_excess(replay, pair.probe) > 1 and backend.active().accumulates_in_half:
        with suppress(Exception):  # A layer that only runs eagerly keeps its eager error.
            rechecked, rescale = pair.run_candidate(backend.active().unfused)
            again = _split(pair, _describe(pair, rechecked), rechecked, rescale)
            if _own_excess(again, pair.probe) < _own_excess(replay, pair.probe) / 2:
                replay = replace(again, kernel_error=max(replay.output_error, replay.gradient_error or 0))
    return replace(replay, mechanism=_explain(pair, replay, scale))


def _split(pair: StagePair, replay: Replay, result: Result, scale: float) -> Replay:
    rounded = pair.run_rounded(scale)
    floors = [rounded]
    if max(CLOSER_LOOK, 2 * pair.output_error(pair.reference, rounded)) < pair.output_error(rounded, result) < math.inf:
        floors += _jumps(pair)

    def split(error: Callable[[Result, Result], Any]) -> Split | None:
        own = error(rounded, result)
        return None if own is None else Split(own, max(error(pair.reference, floor) for floor in floors))

    return replace(
        replay,
        output_split=split(pair.output_error),
        gradient_split=split(pair.gradient_error),
        state_error=pair.state_error(rounded, result),
    )


def _jumps(pair: StagePair) -> list[Result]:
    """Jittered float32 runs in which the output moved out of all proportion, as a sign, a top-k or a code book does.

    Any rounding tips a few such decisions, so they belong to the floor.
    """
    slope = pair.output_error(pair.reference, pair.run_jittered(NUDGE, 0)) / NUDGE
    shaken = (pair.run_jittered(SHAKE, seed) for seed in range(SHAKES))
    errors = ((pair.output_error(pair.reference, result), result) for result in shaken)
    jumps = (run for run in errors if 4 * SHAKE * max(slope, 1 / 2) < run[0] < math.inf)
    return [result for _, result in heapq.nlargest(1, jumps, key=lambda run: run[0])]


def _explain(pair: StagePair, replay: Replay, scale: float) -> Mechanism:
    finite = math.isfinite(_excess(replay, pair.probe))
    operations: list[Operation] = []

    def trace(function: Function) -> Function:
        operations.extend(backend.active().operations(function, MOST_OPERATIONS))
        return function

    if _own_excess(replay, pair.probe) > 1 or (replay.role != "block" and _excess(replay, pair.probe) > 2):
        backward = pair.cotangents if replay.gradient_error == math.inf else None
        with suppress(Exception):  # Without the operations, the culprit's message is only less specific.
            pair.candidate_stage.run(pair.given, backward, scale, wrap=trace)
    found = find_mechanism(operations, pair.probe.format, finite)
    found = found or Mechanism("lost resolution" if finite else "overflow", "")
    definition = None if pair.path == LOSS else definition_of(pair.candidate_stage.layer)
    return replace(found, source=found.source or definition)


def _measure_input(probe: Probe, arrays: list[np.ndarray]) -> Replay:
    """The cast of the model's inputs. A column's error is weighed against its variation, which is what is learned."""
    format_ = probe.format
    error = measures.worst_error(arrays, [format_.round(array) for array in arrays], [0.0] * len(arrays))
    column, spread = max((measures.spread_error(array, format_) for array in arrays), key=lambda found: found[1])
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
        negligible=_is_harmless_mask(arrays, probe),
    )


def _is_harmless_mask(arrays: list[np.ndarray], probe: Probe) -> bool:
    """An additive mask of -1e9 becomes minus infinity, which serves as well."""
    low, high = min(array.min() for array in arrays), max(array.max() for array in arrays)
    return -low > probe.format.largest > high and math.isfinite(probe.candidate.loss)


def _inherits_state(probe: Probe, path: str, replays: list[Replay]) -> bool:
    layer = probe.reference.runner.layers.get(path, probe.reference.runner.model)
    owns = any(not v.trainable and "float" in v.dtype for v in internals.own_variables(layer))
    inside = (replay for replay in replays if path == MODEL or replay.where.startswith(f"{path}/"))
    return not owns and any(replay.state_error is not None for replay in inside)


def _only_wires_layers(layer: keras.Layer) -> bool:
    graph = internals.graph_of(layer)
    return graph is not None and all(isinstance(operation, keras.Layer) for operation in graph.operations)
