"""Blames the innermost, earliest stage with an error of its own, or the cast whose rounding a stage magnifies."""

import math
from dataclasses import replace

from mpexp.checks.stage_words import OF_THE_OUTPUT
from mpexp.diagnosis.explanations import explain, replay_of
from mpexp.engine.judge import Judgement
from mpexp.engine.limits import StageLimits
from mpexp.engine.observers.quantized import SATURATED
from mpexp.evidence import Evidence
from mpexp.observations import HIDDEN_LOGITS, INPUT, Kind, Mechanism, Quantity, Replay
from mpexp.report import Culprit

TRAINED_WELL = 1.5
"""A training counts as unharmed while its loss ends within this factor of float32's."""


def of_stages(
    chosen: list[Judgement], suspects: list[Judgement], evidence: Evidence, limits: StageLimits
) -> list[Culprit]:
    culprits: dict[str, Culprit] = {}
    largest, has_overflowed = evidence.format.largest, False
    for judged in chosen:
        judged = _block_that_overflowed(_innermost(judged, suspects), suspects, largest)
        replay, mechanism = replay_of(judged), judged.observation.mechanism
        # Its scale was learnt from what an earlier culprit left of its input, and is replayed on the whole of it.
        if culprits and mechanism and mechanism.cause == SATURATED:
            continue
        # A value that overflowed is too large for the next layers too. That is the same fault.
        if not (has_overflowed and max(replay.largest_input, replay.largest) > largest):
            culprit, origin = explain(judged, evidence), _origin(judged, evidence, limits)
            if origin != culprit.where:
                culprit = _moved_to(origin, culprit, judged, evidence)
            culprits.setdefault(culprit.where, culprit)
        has_overflowed |= replay.largest > largest
    return list(culprits.values())


def most_suspect(suspects: list[Judgement], evidence: Evidence) -> Judgement:
    """Harm that shows only at inference comes from state. An own error outranks a magnified one."""
    run, baseline = evidence.candidate, evidence.baseline
    trained_well = run is not None and run.metrics["final_loss"] <= TRAINED_WELL * abs(baseline.metrics["final_loss"])

    def rank(judged: Judgement) -> tuple[bool, bool, bool, float]:
        is_state = judged.observation.quantity == Quantity.STATE
        return is_state == trained_well, judged.is_own, judged.observation.place != INPUT, judged.excess

    return max(suspects, key=rank)


def _moved_to(origin: str, culprit: Culprit, judged: Judgement, evidence: Evidence) -> Culprit:
    """Blames the place whose rounding a stage magnifies, with the operation that rounds there."""
    observation = judged.observation
    rounding = dict(observation.mechanism.before).get(origin) if observation.mechanism else None
    if origin == INPUT.path:
        casts = (one for one in evidence.observations if one.place == INPUT and one.snapshot == observation.snapshot)
        rounding = Mechanism(culprit.cause, next((one.detail for one in casts), ""))
    rounding = rounding or Mechanism(culprit.cause, "")
    message = (
        f"{rounding.detail} Its rounding to {evidence.format.name} shows in {culprit.where}. {culprit.message}".strip()
    )
    if culprit.cause == HIDDEN_LOGITS:
        message = f"Its output is {evidence.format.name}, which the {culprit.where} casts. {culprit.message}"
    return replace(culprit, where=origin, message=message, source=rounding.source or culprit.source)


def _innermost(judged: Judgement, suspects: list[Judgement]) -> Judgement:
    """A block that is replayed whole inherits the error of a layer inside it."""
    block = replay_of(judged)
    for other in suspects:
        inner = replay_of(other)
        is_inside = inner.where.startswith(f"{block.where}/") or (block.role == Kind.MODEL and inner.role != Kind.LOSS)
        explains = other.fails or (_aspect(other) == _aspect(judged) and other.excess >= judged.excess / 4)
        if inner is not block and inner.snapshot == block.snapshot and is_inside and explains:
            return _innermost(other, [one for one in suspects if replay_of(one) is not block])
    return judged


def _aspect(judged: Judgement) -> str:
    quantity = judged.observation.quantity
    return Quantity.OUTPUT if quantity in OF_THE_OUTPUT else quantity


def _block_that_overflowed(judged: Judgement, suspects: list[Judgement], largest: float) -> Judgement:
    """A layer is innocent of a value that overflowed in its block's own operations, as attention's scores do."""
    replay = replay_of(judged)
    for other in suspects if replay.largest_input > largest else ():
        block, mechanism = replay_of(other), other.observation.mechanism
        hands_down = block.snapshot == replay.snapshot and block.where in replay.sources and block.role == Kind.BLOCK
        made_it = block.largest_input <= largest and mechanism and mechanism.cause == "overflow"
        if hands_down and made_it and replay.where.startswith(f"{block.where}/"):
            return other
    return judged


def _origin(judged: Judgement, evidence: Evidence, limits: StageLimits) -> str:
    """Gives the stage itself, unless it merely magnifies a rounding that happened before it and that it cannot undo."""
    replay = replay_of(judged)
    if judged.is_own or replay.role == Kind.INPUT:
        return replay.where
    if _input_is_at_fault(replay, evidence, limits):
        return INPUT.path
    compute = {layer.where: layer.compute for layer in evidence.dtypes}
    if replay.role != Kind.LOSS and compute.get(replay.where) != "float32":
        return replay.where
    blocks = [where for where in reversed(compute) if replay.where.startswith(f"{where}/")]
    rounding = (
        where for where in (*replay.sources, *blocks) if compute.get(where, "float32") not in ("float32", "float64")
    )
    return next(rounding, replay.where)


def _input_is_at_fault(replay: Replay, evidence: Evidence, limits: StageLimits) -> bool:
    casts = [one for one in evidence.observed(Quantity.OUTPUT, Quantity.COLUMN) if one.place == INPUT]
    if replay.sources != (INPUT.path,):
        limit = limits.limit * evidence.format.roundoff
        return any(one.snapshot == replay.snapshot and one.error > limit for one in casts)
    # Where the cast wipes out a column's variation, the layer that reads it is left with nothing to compute on.
    wipes_out = any(one.quantity == Quantity.COLUMN and limits.gross < one.error < math.inf for one in casts)
    together = [one for one in evidence.measurements if one.snapshot == replay.snapshot]
    return wipes_out or any(one.role == Kind.MODEL and one.largest_input for one in together)
