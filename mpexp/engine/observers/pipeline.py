"""Observes the layers of an input pipeline, which take the global policy too.

Both sides train on float32's data. So the harm in the policy's data is measured apart: by how the float32 model does
on that data.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mpexp.engine import measures
from mpexp.engine.bench import Bench, Record
from mpexp.engine.floor import jittered_state
from mpexp.engine.limits import ROUNDING, deserves_a_look, pipeline_limit
from mpexp.engine.observers.losses import REPEATS, Trials, compare_losses, needs_repeats
from mpexp.engine.subject import Batch, InputPipeline
from mpexp.errors import NotFiniteError, raise_if_out_of_memory, summarise
from mpexp.formats.closeness import SAME, norm, widen
from mpexp.observations import DATA, NO_CAUSE, Doubt, Mechanism, Observation, Quantity, Snapshot, Weights


@dataclass(frozen=True)
class Harm:
    observation: Observation
    cause: str = "lost resolution"
    gap: float = math.inf
    """How far the worst column is from float32's, as a share of how much it varies."""
    column: int = 0


def observe_pipeline(bench: Bench) -> Iterator[Record]:
    pipeline, policy = bench.subject.pipeline(), bench.evidence.policy
    if pipeline is None:
        return
    harm = _harm(bench, pipeline, partial(pipeline.data_of, bench.candidate, policy))
    found, limit = harm.observation, pipeline_limit(bench.evidence).fail
    if found.error <= limit or found.doubt:
        yield found
        return
    # A script need not make the same data twice.
    in_float32 = _harm(bench, pipeline, partial(pipeline.data_with, policy, None))
    found = replace(found, floor=abs(in_float32.observation.error))
    alone = [harm]
    if len(pipeline.layers) > 1:
        alone = [_harm(bench, pipeline, partial(pipeline.data_with, policy, at)) for at in range(len(pipeline.layers))]
    guilty = [(layer, one) for layer, one in zip(pipeline.layers, alone, strict=True) if one.observation.error > limit]
    for layer, one in guilty:
        detail = f"The `{layer.kind}` in the input pipeline takes the policy too."
        if in_float32.gap < SAME and math.isfinite(one.gap):
            detail += f" It puts column {one.column} of the data off by {one.gap:.0%} of how much that column varies."
        yield replace(found, mechanism=Mechanism(one.cause, detail, layer.line))
    if not guilty:
        detail = "The layers in the input pipeline take the policy too, and none of them does this harm alone."
        yield replace(found, mechanism=Mechanism(NO_CAUSE, detail, pipeline.layers[0].line))


def _harm(bench: Bench, pipeline: InputPipeline, read: Callable[[], Any]) -> Harm:
    weights = Weights.GIVEN if bench.evidence.is_scan else Weights.TRAINED_IN_FLOAT32
    seen = Observation(DATA, Snapshot(weights), Quantity.PIPELINE, math.inf)
    try:
        data = read()
    except NotFiniteError:
        return Harm(replace(seen, detail="Under the policy the data is not finite, although float32's is."), "overflow")
    except Exception as error:
        raise_if_out_of_memory(error)
        return Harm(replace(seen, detail=f"Under the policy, reading the data raises. {summarise(error)}"), "crash")
    batches = pipeline.batches(data)
    gap, column = measures.column_gap(bench.subject.batches, batches)
    if not deserves_a_look(gap, ROUNDING * bench.evidence.format.roundoff):
        outcome = replace(seen, error=0.0, detail=f"Under the policy, the data is within {gap:.1%} of its spread.")
    else:
        outcome = _in_predictions(bench, batches) if bench.evidence.is_scan else _in_training(bench, pipeline, data)
    return Harm(replace(outcome, place=DATA, snapshot=seen.snapshot, quantity=seen.quantity), gap=gap, column=column)


def _in_training(bench: Bench, pipeline: InputPipeline, data: Any) -> Observation:
    """A worse loss is told from noise as the candidate's is."""
    baseline, margin, roundoff = bench.baseline, bench.evidence.loss_margin, bench.evidence.format.roundoff
    first = pipeline.train_reference(data, baseline.initial_state, baseline.execution)
    trials = Trials((baseline.metrics,), (first,))
    while needs_repeats(trials, compare_losses(trials, baseline), margin):
        done = len(trials.candidate) - 1
        for index in range(done, done + REPEATS):
            start = jittered_state(baseline.initial_state, baseline.weight_names, roundoff, index)
            exact = bench.subject.baseline_from(start, baseline.execution, frozenset(), key=(roundoff, index))
            found = pipeline.train_reference(data, start, baseline.execution)
            trials = Trials((*trials.baseline, exact), (*trials.candidate, found))
    losses = compare_losses(trials, baseline)
    worst = max(losses, key=lambda one: (one.matters, one.error > margin and one.doubt is None, one.error))
    detail = (
        f"On the data that the script makes under the policy, the float32 model ends at a loss of "
        f"{worst.candidate:.3g}, against {worst.reference:.3g}{worst.detail}."
    )
    return replace(worst, detail=detail, doubt=worst.doubt if worst.error > margin else None)


def _in_predictions(bench: Bench, batches: list[Batch]) -> Observation:
    bench.reference.load(bench.baseline.initial_state)
    exact, found = (
        [bench.reference.predict(batch, bench.baseline.execution) for batch in side]
        for side in (bench.subject.batches, batches)
    )
    errors = [0.0]
    for name in exact[0]:
        before, after = (np.concatenate([widen(outputs[name]) for outputs in side]) for side in (exact, found))
        spread = norm(before - before.mean(axis=0)) or norm(before) or 1.0
        errors.append(norm(after - before) / spread if before.shape == after.shape else math.inf)
    detail = (
        f"On the data that the script makes under the policy, the float32 model's predictions are off by "
        f"{max(errors):.0%} of how much they vary."
    )
    doubt = None if bench.baseline.inference_settled else Doubt.UNSETTLED
    return Observation(DATA, Snapshot(Weights.GIVEN), Quantity.PIPELINE, max(errors), doubt=doubt, detail=detail)
