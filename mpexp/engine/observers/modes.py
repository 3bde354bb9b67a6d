"""Observes the trained candidate's loss on one batch, in each way that a step can be executed."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mpexp.engine.bench import Bench
from mpexp.engine.observers.losses import is_noise_in_the_value, loss_yardstick
from mpexp.engine.subject import Side
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.observations import LOSS, Doubt, Observation, Quantity, Snapshot, Weights
from mpexp.settings import Execution


def observe_modes(bench: Bench, steps: int) -> Iterator[Observation]:
    """With `steps`, it first trains so many steps in each mode. A crash has an infinite error, and its text."""
    run = bench.evidence.candidate
    if run is None or not run.finite or not bench.subject.outline.scores_outputs or bench.spoilt(run.final_state):
        return
    outcomes: dict[Execution, float | str] = {}
    for mode in dict.fromkeys((run.execution, *bench.subject.executions(bench.candidate))):
        outcome = _loss(bench, bench.candidate, mode, steps)
        # A mode in which float32 fails too says nothing about the precision.
        if _works(outcome) or _works(_loss(bench, bench.reference, mode, steps)):
            outcomes[mode] = outcome
    if len(outcomes) < 2:
        return
    finite = sorted(float(outcome) for outcome in outcomes.values() if _works(outcome))
    # Three modes outvote the odd one. With fewer, the mode that trained is the standard.
    trained = outcomes.get(run.execution, math.nan)
    usual = finite[1] if len(finite) == 3 else math.nan if isinstance(trained, str) else trained
    snapshot = Snapshot(Weights.TRAINED, training=bool(steps), batch=0)
    for mode, outcome in outcomes.items():
        place = replace(LOSS, part=mode)
        if isinstance(outcome, str):
            yield Observation(place, snapshot, Quantity.MODE, math.inf, detail=outcome)
            continue
        gap = abs(outcome - usual) / loss_yardstick(usual, bench.baseline) if _works(outcome - usual) else math.inf
        doubt = _doubt(bench, abs(outcome - usual))
        yield Observation(place, snapshot, Quantity.MODE, gap, doubt=doubt, reference=usual, candidate=outcome)


def _loss(bench: Bench, side: Side, mode: Execution, steps: int) -> float | str:
    subject, state = bench.subject, bench.run.final_state
    try:
        if steps:
            return float(subject.train_briefly(side, state, mode, steps + 1).losses[-1])
        side.load(state)
        if mode == Execution.EAGER and not subject.outline.own_test_step:
            return subject.eager_loss(side, subject.batch_at(0), False)
        return side.loss([subject.batch_at(0)], mode)
    except Exception as error:
        raise_if_out_of_memory(error)
        return summarise(error)


def _doubt(bench: Bench, gap: float) -> Doubt | None:
    if bench.evidence.observed(Quantity.KERNEL):
        return Doubt.DEVICE
    if is_noise_in_the_value(bench.evidence, gap):
        return Doubt.VALUE_ALONE
    return bench.inference_doubt


def _works(outcome: float | str) -> bool:
    return isinstance(outcome, float) and math.isfinite(outcome)
