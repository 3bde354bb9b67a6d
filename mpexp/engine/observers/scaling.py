"""Observes how a model's own step uses the loss scaler.

The step computes in float32, where scaling by a power of two is exact. So a sound one does not depend on the scale.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mpexp.engine.bench import Bench, Record, in_first_that_runs
from mpexp.engine.causes.scaling import find_mistake
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.engine.observers.state import change_error
from mpexp.engine.subject import ScalerRuns
from mpexp.formats.closeness import relative_error
from mpexp.observations import TRAIN_STEP, Mechanism, Observation, Quantity, Snapshot

LOSS_SCALING, SKIPPED_STEP = "loss scaling", "skipped step"
NEVER_SCALES = "The step never calls scale_loss, yet the optimizer divides by the scale."
NO_LINE = "No experiment shows at which line."
KEEPS_A_TRACE = "The step keeps something from gradients that overflowed, or counts on an update that never took place."


def observe_scaling(bench: Bench) -> Iterator[Record]:
    evidence = bench.evidence
    is_scaled = bench.run.dynamic_scale or evidence.policy.loss_scale not in ("auto", "none")
    if evidence.own_step and is_scaled:
        with bench.examining(f"{TRAIN_STEP.path}/loss scaling", "Its trainings under a loss scaler did not run."):
            runs = in_first_that_runs(bench.unfused_first(), partial(bench.subject.scaler_runs, evidence.policy))
            yield from _compare(bench, runs)


def _compare(bench: Bench, runs: ScalerRuns) -> Iterator[Observation]:
    snapshot, source = Snapshot(bench.subject.start_name), bench.evidence.step_source
    plain, others = runs.plain, (runs.again, runs.shortened, runs.skipping)
    noise, shortened, skipping = (change_error(plain, run, plain.weight_names) for run in others)
    scaled = change_error(plain, runs.scaled, plain.weight_names)
    mechanism = (
        _of_the_scale(bench, runs) if scaled > FLOOR_FACTOR * noise else Mechanism(LOSS_SCALING, NO_LINE, source)
    )
    yield Observation(TRAIN_STEP, snapshot, Quantity.SCALING, scaled, noise, mechanism=mechanism)

    moves = [(noise, shortened, skipping)]
    if all("inference_loss" in run.metrics for run in (plain, *others)):
        # A skip may spoil only what inference reads, such as averaged weights.
        exact, size = np.array(plain.metrics["inference_loss"]), abs(float(plain.losses[0]))
        noise, shortened, skipping = (
            relative_error(exact, np.array(run.metrics["inference_loss"]), size) for run in others
        )
        moves.append((noise, shortened, skipping))
    mechanism = Mechanism(SKIPPED_STEP, KEEPS_A_TRACE, source)
    for noise, shortened, skipping in moves:
        # A skip may shift a counter, and so cost a step that acts only every so often some of its rounds.
        unstable = skipping < max(noise, shortened)
        yield Observation(TRAIN_STEP, snapshot, Quantity.SKIP, skipping, unstable=unstable, mechanism=mechanism)


def _of_the_scale(bench: Bench, runs: ScalerRuns) -> Mechanism:
    found = None
    with bench.examining(f"{TRAIN_STEP.path}/operations", "They could not be traced."):
        found = find_mistake(runs.trace(1.0), runs.trace(runs.scale), runs.scale)
    detail, line = found or (NO_LINE, None)
    return Mechanism(LOSS_SCALING, detail if runs.scales_loss else NEVER_SCALES, line or bench.evidence.step_source)
