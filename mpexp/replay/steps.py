"""Short trainings that examine the step itself: its arithmetic, its state, and its use of the loss scaler."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mpexp.backend.gradients import is_dynamic, optimizers_of
from mpexp.evidence import Evidence, Gap, Mechanism, Run, ScalerTrial, ShortRun, State
from mpexp.keras_support import internals
from mpexp.keras_support.building import pin_layer
from mpexp.keras_support.paths import RECURRENT
from mpexp.keras_support.tensors import as_tensors
from mpexp.numerics.closeness import norm, relative_error, widen
from mpexp.replay.mechanisms import mechanism_outside_layers
from mpexp.replay.scales import with_scales
from mpexp.settings import Execution
from mpexp.training.batches import Schedule
from mpexp.training.paired import PairedTrainer, jittered
from mpexp.training.progress import Silent
from mpexp.training.runner import Runner

SHORT_STEPS = 8
TRIAL_STEPS = 24
"""Enough for a few rounds of a step that acts only every so often."""
CLOSER_LOOK = 8
"""Roundoffs. A smaller error is given no floor."""
JITTERS = 12
"""At most. A step that draws unseeded numbers needs several before its floor can be trusted."""
LARGE_SCALE = 2.0**15


def drifts(baseline: Run, run: Run) -> dict[str, Gap]:
    states = _states(baseline, run)
    trained = _change_error(baseline, run, baseline.weight_names) if states else 0.0
    return {name: Gap(_change_error(baseline, run, [name]), trained) for name in states}


def short_runs(evidence: Evidence, trainer: PairedTrainer, candidate: Runner, mode: Execution) -> tuple[ShortRun, ...]:
    baseline = evidence.baseline
    # A state that has stalled is best seen where it did so.
    stalled = {name: (evidence.candidate or baseline).final_state[name] for name in evidence.drifts}
    starts = {"at the first weights": baseline.initial_state, "at trained weights": baseline.final_state | stalled}
    return tuple(_short_run(evidence, trainer, candidate, mode, *start) for start in starts.items())


def _short_run(
    evidence: Evidence, trainer: PairedTrainer, candidate: Runner, mode: Execution, probe: str, start: State
) -> ShortRun:
    baseline, roundoff, schedule = evidence.baseline, evidence.coarsest.roundoff, trainer.schedule.first(SHORT_STEPS)
    scale = max(float((evidence.candidate or baseline).loss_scales.min()), 1.0)
    scaled = with_scales(start, trainer.reference, candidate, schedule.batches[:SHORT_STEPS], True)
    # A skipped step would set the two sides apart.
    while (own := candidate.train(schedule, scaled, mode, Silent(), scale)).skipped.any() and scale > 1:
        scale = max(float(own.loss_scales.min()) / 16, 1.0)
    # In the same mode, because XLA draws other random numbers from a seed.
    exact = trainer.reference.train(schedule, start, mode, Silent())
    states = [name for name in _states(exact, own) if not own.skipped.any() and _rounded(name, exact, own, roundoff)]
    # Later on, a step may hold gradients back that were scaled otherwise than float32's.
    updates = start is baseline.initial_state and not own.skipped.any()

    def errors(run: Run) -> np.ndarray:
        loss = relative_error(exact.losses[:1], run.losses[:1], abs(float(baseline.losses[0])))
        gradient = relative_error(exact.gradient_norms[0], run.gradient_norms[0]) if updates else 0.0
        update = _change_error(exact, run, exact.weight_names) if updates else 0.0
        return np.array([loss, gradient, update, *(_change_error(exact, run, [name]) for name in states)])

    gaps = [Gap(error) for error in errors(own).tolist()]
    for index in range(JITTERS):
        if not any(gap.exceeds(CLOSER_LOOK * roundoff) for gap in gaps):
            break
        moved = trainer.reference.train(schedule, jittered(baseline, roundoff, index, start), mode, Silent())
        gaps = [Gap(gap.error, max(gap.floor, floor)) for gap, floor in zip(gaps, errors(moved).tolist(), strict=True)]
    ratio = norm(_change(own, own.weight_names)) / (norm(_change(exact, exact.weight_names)) or math.inf)
    return ShortRun(probe, gaps[0], gaps[1], gaps[2], ratio, dict(zip(states, gaps[3:], strict=True)))


def step_mechanism(evidence: Evidence, trainer: PairedTrainer, candidate: Runner) -> Mechanism | None:
    """What goes wrong in the step's own operations, at the first weights or else at float32's trained ones."""
    batch = as_tensors(trainer.schedule[0])
    candidate.set_loss_scale(1.0)
    for state in (evidence.baseline.initial_state, evidence.baseline.final_state):
        candidate.load(state)
        if found := mechanism_outside_layers(lambda: candidate.eager_step(batch), evidence.format):
            return found
    return None


def scaler_trial(evidence: Evidence, trainer: PairedTrainer, mode: Execution) -> ScalerTrial:
    """The model as the policy builds it, loss scaler and all, but computing in float32.

    Scaling by a power of two is then exact, so a sound step does not depend on the scale at all. Every step gets the
    same batch, so that a skip cannot regroup them.
    """
    policy = evidence.policy
    loss_scale = "auto" if policy.loss_scale == "auto" else "dynamic"
    runner = trainer.build_again(replace(policy, keep_float32=("*", "input", "loss"), loss_scale=loss_scale))
    pin_layer(runner.model)
    start, batches, seed = evidence.baseline.initial_state, [trainer.schedule[0]], trainer.schedule.seed

    def train(steps: int = TRIAL_STEPS, between: Callable[[int], None] | None = None) -> Run:
        return runner.train(Schedule(batches, steps, seed), start, mode, Silent(), 1.0, between)

    def scale_up(taken: int) -> None:
        if taken == 0:  # The scales of several optimizers part as soon as one of them skips a step.
            runner.set_loss_scale(LARGE_SCALE, ratio=1 / 16)

    def overflow_once(taken: int) -> None:
        if taken <= 1:
            runner.set_loss_scale(1.0 if taken else math.inf)
            runner.load({name: start[name] for name in runner.seeds}, seed)

    def inference_loss(run: Run) -> np.ndarray:
        runner.load(run.final_state)
        return widen(runner.loss(batches, mode))

    scalers = list(filter(is_dynamic, optimizers_of(runner.model)))
    called: set[int] = set()
    with ExitStack() as hooks:
        for scaler in scalers:
            hooks.enter_context(internals.replaced(scaler, "scale_loss", lambda method: _noting(method, called)))
        plain = train()
    again, halfway = train(), train(TRIAL_STEPS // 2)
    scaled, skipping = train(between=scale_up), train(TRIAL_STEPS + 1, overflow_once)
    noise, off, delay, after = (_change_error(plain, r, plain.weight_names) for r in (again, scaled, halfway, skipping))
    gaps = [Gap(after, max(noise, delay))]
    if _states(plain, plain) and internals.can_evaluate(runner.model):
        # A skip may spoil only what inference reads, such as averaged weights.
        exact, *others = map(inference_loss, (plain, skipping, halfway, again))
        error, *floors = (relative_error(exact, loss, abs(float(plain.losses[0]))) for loss in others)
        gaps.append(Gap(error, max(floors)))
    worst = max(gaps, key=lambda gap: gap.error - 1.5 * gap.floor)
    return ScalerTrial(Gap(off, noise), worst, len(called) == len(scalers))


def _noting(method: Any, called: set[int]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        called.add(id(method.__self__))
        return method(*args, **kwargs)

    return noted


def _states(reference: Run, run: Run) -> list[str]:
    """The weights that change without being trained. One that grows far more in `run` holds scaled gradients."""
    names = [
        name
        for name, value in reference.final_state.items()
        if value.dtype.kind == "f" and not name.startswith(RECURRENT)
    ]
    names = [name for name in names if reference.final_state[name] is not reference.initial_state[name]]
    changes = {name: norm(_change(reference, [name])) for name in names if name not in reference.weight_names}
    return [name for name, size in changes.items() if 0 < size < math.inf and norm(_change(run, [name])) <= 4 * size]


def _rounded(name: str, reference: Run, run: Run, roundoff: float) -> bool:
    """Whether rounding the weight itself, or an underflow, can explain its error. A mean near zero is only noisy."""
    exact, own = _change(reference, [name]), _change(run, [name])
    steps = len(run.losses) * 2 * roundoff * norm(reference.final_state[name])
    return norm(own - exact) <= steps or norm(own) < norm(exact) / 2


def _change(run: Run, names: Iterable[str]) -> np.ndarray:
    return np.concatenate([np.ravel(run.final_state[name] - run.initial_state[name]) for name in names])


def _change_error(reference: Run, run: Run, names: Iterable[str]) -> float:
    return relative_error(_change(reference, names), _change(run, names))
