"""Observes the trained candidate's loss on its first batches, in each way that a step can be executed."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mpexp.engine.bench import Bench
from mpexp.engine.observers.losses import is_noise_in_the_value, loss_yardstick
from mpexp.engine.subject import Side
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.observations import LOSS, Doubt, Observation, Quantity, Snapshot, Weights
from mpexp.settings import Execution

QUANTIZED_BATCHES = 8
"""Two modes may round a value to different neighbours. Below 16 bits, that alone moves one batch's loss by a third."""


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
    rounding = _rounding(bench) if _works(trained) and not steps else None
    for mode, outcome in outcomes.items():
        place = replace(LOSS, part=mode)
        if isinstance(outcome, str):
            yield Observation(place, snapshot, Quantity.MODE, math.inf, detail=outcome)
            continue
        yardstick, doubt = loss_yardstick(usual, bench.baseline), _doubt(bench, abs(outcome - usual))
        gap = abs(outcome - usual) / yardstick if _works(outcome - usual) else math.inf
        floor = rounding and rounding / yardstick
        yield Observation(
            place, snapshot, Quantity.MODE, gap, floor=floor, doubt=doubt, reference=usual, candidate=outcome
        )


def _loss(bench: Bench, side: Side, mode: Execution, steps: int) -> float | str:
    subject, state = bench.subject, bench.run.final_state
    try:
        if steps:
            return float(subject.train_briefly(side, state, mode, steps + 1).losses[-1])
        return float(_batch_losses(bench, side, mode).mean())
    except Exception as error:
        raise_if_out_of_memory(error)
        return summarise(error)


def _batch_losses(bench: Bench, side: Side, mode: Execution) -> np.ndarray:
    subject, run = bench.subject, bench.run
    count = min(QUANTIZED_BATCHES, run.steps_per_epoch) if bench.evidence.quantization else 1
    batches = map(subject.batch_at, range(count))
    side.load(run.final_state)
    if mode == Execution.EAGER and not subject.outline.own_test_step:
        return np.array([subject.eager_loss(side, batch, False) for batch in batches])
    return np.array([side.loss([batch], mode) for batch in batches])


def _rounding(bench: Bench) -> float | None:
    """Gives how far a quantized model's rounding moves the mean loss by chance, from each batch's gap to float32."""
    if not bench.evidence.quantization:
        return None
    own, exact = (_batch_losses(bench, side, bench.baseline.execution) for side in (bench.candidate, bench.reference))
    chance = float(np.linalg.norm(own - exact)) / len(own)
    return chance if math.isfinite(chance) else None


def _doubt(bench: Bench, gap: float) -> Doubt | None:
    if bench.evidence.observed(Quantity.KERNEL):
        return Doubt.DEVICE
    if is_noise_in_the_value(bench.evidence, gap):
        return Doubt.VALUE_ALONE
    return bench.inference_doubt


def _works(outcome: float | str) -> bool:
    return isinstance(outcome, float) and math.isfinite(outcome)
