"""Observes the training step itself, in a few steps that both sides take from the same weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mpexp.engine.bench import Bench, Record, Scene, candidate_runs, in_first_that_runs
from mpexp.engine.floor import floors, jittered_state
from mpexp.engine.judge import judge
from mpexp.engine.limits import ROUNDING, StageLimits, deserves_a_look, step_limit
from mpexp.engine.observers import state, step_causes
from mpexp.evidence import Run, State
from mpexp.formats.closeness import norm, relative_error
from mpexp.observations import (
    OPTIMIZER,
    TRAIN_STEP,
    Doubt,
    Kind,
    Observation,
    Place,
    Quantity,
    Snapshot,
    Weights,
)
from mpexp.settings import Execution

SHORT_STEPS = 8
JITTERS = 12
"""A step that draws unseeded numbers needs up to this many jitters before its floor can be trusted."""


def observe_step(bench: Bench) -> Iterator[Record]:
    """Keras's own step is sound, so it is examined only for what it does to half-precision weights and to state."""
    evidence = bench.evidence
    if evidence.own_step:
        with bench.examining(TRAIN_STEP.path, "Its short trainings did not run."):
            yield from in_first_that_runs(bench.unfused_first(), partial(_short_runs, bench))
        yield from step_causes.observe_broken_step(bench)
    elif evidence.policy.variable_dtype != "float32":
        exact, found, _ = _train_both(bench, bench.baseline.initial_state, bench.run.execution)
        yield _update_size(bench, exact, found)
    yield from state.observe_updates_in_layers(bench)
    yield from state.observe_drifts(bench, bench.run)


def rehearse_steps(bench: Bench) -> list[Record]:
    """Observes nothing, but shows a crash sooner than a training does."""
    for phase, step in bench.subject.eager_steps():
        bench.candidate.load(bench.baseline.initial_state)
        with candidate_runs(phase):
            step(bench.candidate)
    return []


def repeat_eagerly(failed: Observation, scale: float, bench: Bench) -> list[Record]:
    """Measures the step's loss or gradient again, without compiling. The floor is float32's, and so stays."""
    baseline, figures = bench.baseline, []
    is_trained = failed.snapshot.weights == Weights.TRAINED_IN_FLOAT32
    with bench.examining(TRAIN_STEP.path, "It does not run eagerly."):
        for side in bench.reference, bench.candidate:
            start, batch = baseline.final_state if is_trained else baseline.initial_state, bench.subject.batch_at(0)
            side.load(bench.subject.with_scales(side, start, [batch], True))
            figures.append(bench.subject.step_figures(side, batch, scale))
        (exact_loss, exact_norms), (loss, norms) = figures
        if failed.quantity == Quantity.STEP_LOSS:
            error = relative_error(np.array(exact_loss), np.array(loss), abs(float(baseline.losses[0])))
            return [replace(failed, error=error, reference=exact_loss, candidate=loss)]
        # The scaler would skip a step whose gradient overflows.
        return [replace(failed, error=relative_error(exact_norms, norms))] if np.isfinite(norms).all() else []
    return []


def _short_runs(bench: Bench, mode: Execution) -> list[Observation]:
    baseline, run = bench.baseline, bench.run
    # A state that has stalled is best seen where it did so.
    spoilt = bench.spoilt(run.final_state)
    stalled = {name: run.final_state[name] for name in state.changing_states(baseline, run) if name not in spoilt}
    return [
        *_short_run(bench, mode, Snapshot(bench.subject.start_name), baseline.initial_state),
        *_short_run(bench, mode, Snapshot(Weights.TRAINED_IN_FLOAT32), baseline.final_state | stalled),
    ]


def _train_both(bench: Bench, start: State, mode: Execution) -> tuple[Run, Run, float]:
    subject = bench.subject
    batches = subject.batches[: min(SHORT_STEPS, bench.baseline.steps_per_epoch)]
    scaled = subject.with_scales(bench.candidate, start, batches, True)
    scale = max(float(bench.run.loss_scales.min()), 1.0)
    found = subject.train_briefly(bench.candidate, scaled, mode, SHORT_STEPS, scale)
    while found.skipped.any() and scale > 1:  # A skipped step would set the two sides apart.
        scale = max(float(found.loss_scales.min()) / 16, 1.0)
        found = subject.train_briefly(bench.candidate, scaled, mode, SHORT_STEPS, scale)
    # Float32 runs in the same mode, because XLA draws other random numbers from a seed.
    return subject.train_briefly(bench.reference, start, mode, SHORT_STEPS), found, scale


def _short_run(bench: Bench, mode: Execution, snapshot: Snapshot, start: State) -> Iterator[Observation]:
    baseline, roundoff = bench.baseline, bench.evidence.coarsest.roundoff
    exact, found, scale = _train_both(bench, start, mode)
    is_comparable = not found.skipped.any()
    changing = state.changing_states(exact, found) if is_comparable else []
    states = [name for name in changing if not state.updates_of(bench, name) and _rounded(name, exact, found, roundoff)]
    is_first = start is baseline.initial_state

    def errors_of(run: Run) -> np.ndarray:
        return np.array(
            [
                relative_error(exact.losses[:1], run.losses[:1], abs(float(baseline.losses[0]))),
                relative_error(exact.gradient_norms[0], run.gradient_norms[0]),
                state.change_error(exact, run, exact.weight_names),
                *(state.change_error(exact, run, [name]) for name in states),
            ]
        )

    def draw(index: int, _: np.ndarray) -> np.ndarray:
        jittered = jittered_state(start, baseline.weight_names, roundoff, index)
        return errors_of(bench.subject.train_briefly(bench.reference, jittered, mode, SHORT_STEPS))

    errors = errors_of(found)
    open_ = np.array([deserves_a_look(error, ROUNDING * roundoff) for error in errors])
    # Later on, a step may hold gradients back that were scaled otherwise than float32's.
    compares_updates = is_first and is_comparable
    open_[1:3] &= compares_updates
    places = [TRAIN_STEP] * 3 + [Place(Kind.STATE, name) for name in states]
    quantities = [Quantity.STEP_LOSS, Quantity.GRADIENT, Quantity.UPDATE] + [Quantity.WEIGHT_UPDATE] * len(states)
    measured = zip(places, quantities, errors.tolist(), floors(errors, open_, draw, JITTERS), strict=True)
    observations = [
        Observation(place, snapshot, quantity, error, floor, origin=TRAIN_STEP.path)
        for place, quantity, error, floor in measured
    ]
    scene = Scene(snapshot, found.initial_state, bench.subject.batch_at(0), scale)
    loss, gradient, update, *others = step_causes.explained(bench, scene, observations, open_.tolist(), SHORT_STEPS)
    limit = step_limit(Quantity.GRADIENT, bench.evidence, StageLimits())
    is_sound = is_comparable and all(judge(one, limit).status == "pass" for one in (gradient, update))
    loss = replace(loss, reference=float(exact.losses[0]), candidate=float(found.losses[0]))
    yield replace(loss, doubt=Doubt.VALUE_ALONE) if is_sound and loss.error < math.inf else loss
    if compares_updates:
        yield gradient
        # Updates that stall in half-precision weights are not the step's doing.
        yield replace(update, matters=bench.evidence.policy.variable_dtype == "float32")
    if is_first:
        yield _update_size(bench, exact, found)
        for where, growth in bench.subject.scale_growths(found.initial_state, found).items():
            yield Observation(Place(Kind.STEP, TRAIN_STEP.path, where), snapshot, Quantity.SCALE_GROWTH, growth)
    yield from others


def _update_size(bench: Bench, exact: Run, found: Run) -> Observation:
    expected, size = (norm(state.change_of(run, run.weight_names)) for run in (exact, found))
    ratio = size / expected if expected else 0.0
    return Observation(OPTIMIZER, Snapshot(bench.subject.start_name), Quantity.UPDATE_SIZE, ratio)


def _rounded(name: str, reference: Run, run: Run, roundoff: float) -> bool:
    """Tells whether rounding the weight, or leaving the range, can explain its error. A mean near 0 is only noisy."""
    exact, found = state.change_of(reference, [name]), state.change_of(run, [name])
    by_rounding = len(run.losses) * 2 * roundoff * norm(reference.final_state[name])
    return norm(found - exact) <= by_rounding or not norm(exact) / 2 <= norm(found) < math.inf
