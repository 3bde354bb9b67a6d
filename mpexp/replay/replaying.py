"""Measures each stage's own error: the candidate's layer, alone, on what the float32 model saw."""

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.backend.protocol import Operation
from mpexp.errors import raise_if_out_of_memory, tolerated
from mpexp.evidence import Mechanism, Replay, Split, Unexamined
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import flat, is_float, to_array
from mpexp.numerics.closeness import relative_error
from mpexp.replay import measures
from mpexp.replay.capture import LOSS, MODEL
from mpexp.replay.crashes import definition_of, summarise
from mpexp.replay.float8 import float8_loss
from mpexp.replay.mechanisms import find_mechanism, unless_shared
from mpexp.replay.pair import Probe, StagePair
from mpexp.replay.shaking import NUDGE, SHAKE
from mpexp.replay.stage import Result

CLOSER_LOOK = 8
"""Roundoffs. A smaller error is plain rounding, and is neither split nor explained."""
SHAKES = 8
"""A value that rounding tips over a threshold is tipped by one of the shakes 19 times in 20."""


def replay_all(probe: Probe) -> tuple[list[Replay], list[Unexamined]]:
    """Every stage in the order they finish, and those that could not be replayed."""
    replays: list[Replay] = []
    unexamined, cast_inputs = [], {}
    for call in probe.reference.sample():
        if call.key not in probe.candidate.calls or (call.key[0] == LOSS and not probe.reference.runner.feed.trains):
            continue
        pair = StagePair(probe, call)
        for tensor, source, rounded in zip(pair.inputs, call.sources, pair.rounded, strict=True):
            if rounded and source == "input" and math.prod(tensor.shape):
                cast_inputs[id(tensor)] = to_array(tensor)
        if pair.path != LOSS and _only_wires_layers(pair.reference_stage.layer):
            continue
        try:
            replays.append(_replay(pair))
        except Exception as error:
            raise_if_out_of_memory(error)
            unexamined.append(Unexamined(_name(pair), f"It cannot be run again. {summarise(error)}"))
    return ([_measure_input(probe, list(cast_inputs.values()), replays)] if cast_inputs else []) + replays, unexamined


def _replay(whole: StagePair) -> Replay:
    """In the first way that reproduces the call: a block between its layers, then alone, then in its place."""
    probe, call = whole.probe, whole.call
    if call.children:
        with tolerated():
            if (between := StagePair(probe, probe.reference.between(call))).reproduces:
                return _measure(between)
    if whole.path == LOSS or definition_of(whole.candidate_stage.layer) is None:
        with tolerated():
            return _measure(whole)
    else:
        # A user's layer may read what another left for it, so alone it can only be cleared.
        with tolerated():
            if whole.reproduces and _excess(alone := _measure(whole, look_closer=False), probe) <= 1:
                return alone
    try:
        return _measure(StagePair(probe, call, in_place=True))
    except Exception as error:
        raise_if_out_of_memory(error)
        return _measure(whole)


def _name(pair: StagePair) -> str:
    return {MODEL: pair.probe.reference.runner.model.name, LOSS: "loss"}.get(pair.path, pair.path)


def _measure(pair: StagePair, look_closer: bool = True) -> Replay:
    probe = pair.probe
    result, scale = pair.run_candidate()
    replay = _describe(pair, result)
    if quantized := float8_loss(pair, result, math.isfinite(_excess(replay, probe))):
        return replace(replay, float8=quantized[0], mechanism=quantized[1])
    if look_closer and _excess(replay, probe) > 1:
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
        _name(pair),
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
    # An index has no gradient, so it must be exact.
    outputs = zip(pair.outputs, reference.outputs, result.outputs, strict=True)
    counted = [(exact, own) for tensor, exact, own in outputs if is_float(tensor) or not np.array_equal(exact, own)]
    if spreads or len(pair.incoming) != len(counted):
        return replay
    sides = [exact for exact, _ in counted], [own for _, own in counted], pair.incoming
    if (found := measures.influence(*(list(map(pair.in_focus, side)) for side in sides))) is None:
        return replay
    weighted, moved = found
    added = relative_error(reference.added_loss, result.added_loss, probe.loss_size)
    # A row in focus is known to come out wrong, however little the loss makes of it.
    negligible = moved <= roundoff * abs(probe.reference.loss) * (probe.row is None) and added <= roundoff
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
        with tolerated():  # A layer that only runs eagerly keeps its eager error.
            rechecked, rescale = pair.run_candidate(
                partial(backend.active().unfused, sums_as_xla=pair.probe.sums_as_xla)
            )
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
    errors = {seed: pair.output_error(pair.reference, pair.run_jittered(SHAKE, seed)) for seed in range(SHAKES)}
    jumps = [seed for seed, error in errors.items() if 4 * SHAKE * max(slope, 1 / 2) < error < math.inf]
    return [pair.run_jittered(SHAKE, seed, backward=True) for seed in heapq.nlargest(1, jumps, key=errors.__getitem__)]


def _explain(pair: StagePair, replay: Replay, scale: float) -> Mechanism:
    finite = math.isfinite(_excess(replay, pair.probe))
    operations: list[Operation] = []
    found = None
    whole_block = replay.role == "block" and pair.call.passed is None
    if _own_excess(replay, pair.probe) > 1 or (not whole_block and _excess(replay, pair.probe) > 2):
        backward = pair.cotangents if (replay.gradient_error or 0) > _kinks(pair.probe) else None
        with tolerated():  # Without the operations, the culprit's message is only less specific.
            operations = pair.candidate_stage.operations(pair.given, backward, scale)
            own = unless_shared(operations, lambda: pair.reference_stage.operations(pair.inputs, backward, 1.0))
            found = find_mechanism(own, pair.probe.format, finite)
    found = found or Mechanism("lost resolution" if finite else "overflow", "")
    definition = None if pair.path == LOSS else definition_of(pair.candidate_stage.layer)
    # A Functional model has no `call` to point at, only the lines that wired its operations.
    wired = next((operation.source for operation in operations if operation.source), None)
    return replace(found, source=found.source or definition or wired)


def _measure_input(probe: Probe, given: list[np.ndarray], replays: list[Replay]) -> Replay:
    """The cast of the model's inputs. A column's error is weighed against its variation, which is what is learned."""
    format_, arrays = probe.format, given
    # Infinity serves as well as a huge value for a mask, or for an outlier that is clipped at once.
    readers = [replay for replay in replays if "input" in replay.sources]
    unharmed = all(replay.negligible or replay.output_error <= CLOSER_LOOK for replay in readers)
    only_masks = max(array.max() for array in given) < format_.largest
    if math.isfinite(probe.candidate.loss) and (only_masks or (readers and unharmed)):
        arrays = [np.clip(array, -format_.largest, format_.largest) for array in given]
    error = measures.worst_error(arrays, [format_.round(array) for array in arrays], [0.0] * len(arrays))
    column, spread = max((measures.spread_error(array, format_) for array in arrays), key=lambda found: found[1])
    return Replay(
        "input",
        error / format_.roundoff,
        None,
        None,
        *measures.value_range(given, format_),
        role="input",
        probe=probe.name,
        worst_channel=column,
        worst_channel_error=spread / format_.roundoff,
        weighted_error=max(error, spread) / format_.roundoff,
    )


def _only_wires_layers(layer: keras.Layer) -> bool:
    graph = internals.graph_of(layer)
    return graph is not None and all(isinstance(operation, keras.Layer) for operation in graph.operations)
