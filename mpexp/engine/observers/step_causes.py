"""Finds the operation behind an error of a model's own training step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from mpexp.engine.bench import Bench, Scene
from mpexp.engine.causes.explaining import explain
from mpexp.engine.causes.trace import Trace
from mpexp.engine.judge import FLOOR_FACTOR, Limit, judge
from mpexp.engine.limits import ROUNDING, StageLimits
from mpexp.observations import NO_CAUSE, TRAIN_STEP, Kind, Mechanism, Observation, Quantity


def explained(
    bench: Bench, scene: Scene, observations: list[Observation], open_: list[bool], steps: int
) -> list[Observation]:
    """Gives a mechanism to each of the `open_` observations that is beyond rounding, unless a stage explains it."""
    if StageLimits().failures(bench.evidence):
        return observations
    limit = Limit(ROUNDING * bench.evidence.coarsest.roundoff)
    mechanism = cache(partial(_mechanism, bench, scene))

    def with_mechanism(one: Observation) -> Observation:
        # One step shows only its part of an error that several add up, but even that must be beyond rounding.
        share = 1 if one.quantity in (Quantity.STEP_LOSS, Quantity.GRADIENT) else steps
        observed = max(one.error / share if one.error < math.inf else 0.0, FLOOR_FACTOR * limit.warn)
        return replace(one, mechanism=mechanism(_result_behind(one), observed))

    pairs = zip(observations, open_, strict=True)
    return [with_mechanism(one) if is_open and judge(one, limit).status != "pass" else one for one, is_open in pairs]


def observe_broken_step(bench: Bench) -> Iterator[Observation]:
    """Looks into the step whose loss was first not finite, if every stage is sound there."""
    step = bench.run.first_broken
    if bench.run.finite or StageLimits().failures(bench.evidence):
        return
    for snapshot, scene in list(bench.scenes.items()):
        if snapshot.step == step:
            with bench.subject.drawing_as(scene.draws_as):
                mechanism = _mechanism(bench, scene, Quantity.STEP_LOSS, math.inf)
            if mechanism.cause != NO_CAUSE:
                origin = TRAIN_STEP.path
                yield Observation(
                    TRAIN_STEP, snapshot, Quantity.STEP_LOSS, math.inf, origin=origin, mechanism=mechanism
                )


def _result_behind(observation: Observation) -> str:
    if observation.place.kind == Kind.STATE:
        return observation.place.path
    return Quantity.STEP_LOSS if observation.quantity == Quantity.STEP_LOSS else Quantity.GRADIENT


def _mechanism(bench: Bench, scene: Scene, result: str, observed: float) -> Mechanism:
    def trace(of_candidate: bool) -> Trace:
        side = bench.candidate if of_candidate else bench.reference
        side.load(scene.state)
        return bench.subject.trace_train_step(side, scene.batch, result, scene.loss_scale)

    found = explain(trace, observed)
    return replace(found, source=found.source or bench.evidence.step_source)
