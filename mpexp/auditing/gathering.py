"""Gathers the evidence on one policy, going deeper only where a check needs it and something looks suspect."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpexp import backend
from mpexp.auditing.hardware import CUDNN, cudnn_lstm, with_compiled_memory, with_tensor_float32
from mpexp.auditing.inference import plainest, with_metrics, with_predictions
from mpexp.checks import Needs
from mpexp.checks.grades import LayerLimits
from mpexp.checks.losses import needs_repeats, training_harmed
from mpexp.checks.updates import gradient_ratio
from mpexp.errors import ModelError, raise_if_out_of_memory
from mpexp.evidence import Evidence, Run, Trials
from mpexp.keras_support import internals
from mpexp.replay import steps
from mpexp.replay.capture import Capture, with_dtypes
from mpexp.replay.crashes import line_of, locate_crash, summarise
from mpexp.replay.snapshots import (
    Snapshot,
    choose_snapshots,
    predicting_state,
    snapshots_between,
    snapshots_of_rows,
    snapshots_of_scan,
    with_replays,
)
from mpexp.replay.work import count_work
from mpexp.settings import Execution, Policy
from mpexp.training.paired import PairedTrainer, jittered
from mpexp.training.progress import Observer, Silent
from mpexp.training.runner import Runner

REPEATS = 3
"""Jittered trainings that each side gains while the comparison of losses is undecided."""


@dataclass(frozen=True)
class Screen:
    """What a policy must pass before it is trained."""

    snapshots: Sequence[Snapshot] = ()
    predicts_wrongly: Callable[[Evidence], bool] | None = None
    """Asked of the predictions at float32's trained weights."""


def gather(
    trainer: PairedTrainer,
    baseline: Run,
    policy: Policy,
    needs: Needs,
    observer: Observer,
    screen: Screen,
    tensor_float32: bool,
) -> tuple[Evidence, list[Snapshot]]:
    """The evidence, and the snapshots that were replayed for it."""
    evidence = Evidence(policy, baseline, None, loss_margin=needs.loss_margin, tensor_float32=tensor_float32)
    if evidence.is_reference:
        return _with_first_pass(replace(evidence, candidate=baseline), trainer, trainer.reference, False), []
    reference, construction = trainer.reference, trainer.construction(policy)
    evidence = replace(evidence, paths=tuple(reference.layers), step_source=line_of(type(reference.model).train_step))
    evidence = replace(evidence, own_step=not evidence.is_scan and internals.overrides(reference.model, "train_step"))

    def crashed(error: Exception, phase: str) -> tuple[Evidence, list[Snapshot]]:
        raise_if_out_of_memory(error)
        if isinstance(error, ModelError):
            raise error
        crash = locate_crash(error, phase, trainer.path_finder(construction), reference.model.name)
        unplaced = (crash.where, crash.phase) == (reference.model.name, "in the training step")
        if unplaced and (lstm := cudnn_lstm(reference, trainer.device)):
            crash = replace(crash, where=lstm, error=f"{CUDNN} {crash.error}")
        return replace(evidence, crash=crash), []

    try:
        candidate = trainer.candidate(construction, tensor_float32)
    except Exception as error:
        return crashed(error, "while building")

    # Scan the first weights.
    try:
        evidence = _with_first_pass(evidence, trainer, candidate, needs.work)
        for snapshot in screen.snapshots:
            if needs.layer_limits.failures(screened := with_replays(evidence, trainer, candidate, [snapshot])):
                return screened, []
        if screen.predicts_wrongly and screen.predicts_wrongly(
            screened := with_predictions(evidence, trainer, candidate, predicting_state(trainer, candidate, evidence))
        ):
            return screened, []
    except Exception as error:
        raise_if_out_of_memory(error)
        _require_replayable(trainer)
        return crashed(error, "in the forward pass")
    if evidence.is_scan:
        observer.begin("scan", None)
        try:
            state = predicting_state(trainer, candidate, evidence)
            evidence = with_predictions(evidence, trainer, candidate, state)
        except Exception as error:
            return crashed(error, "in predict")
        snapshots = snapshots_of_scan(trainer, evidence, state)
        evidence = with_replays(evidence, trainer, candidate, snapshots)
        return with_tensor_float32(evidence, trainer, candidate), snapshots

    # Train.
    try:
        observer.begin("candidate", len(trainer.schedule))
        run = trainer.train(candidate, baseline.initial_state, baseline.execution, observer)
    except Exception as error:
        return crashed(error, "in the training step")

    # Replay the first weights, the step that went wrong and the trained weights.
    observer.begin("replay", None)
    snapshots, broken = choose_snapshots(trainer, candidate, baseline, run)
    trials = Trials(run.execution, (baseline.metrics,), (run.metrics,))
    evidence = replace(evidence, candidate=run, broken_weight=broken, trials=(trials,))
    evidence = with_replays(evidence, trainer, candidate, snapshots)
    evidence = _with_gradient_noise(evidence, trainer)
    if needs.steps and not needs.layer_limits.failures(evidence):
        evidence = _with_steps(evidence, trainer, candidate, run)
    if needs.layer_limits.failures(evidence) or not run.finite:
        return evidence, snapshots

    # No stage is plainly at fault, so compare what the user would get from the trained model.
    if needs.predictions:
        try:
            state = predicting_state(trainer, candidate, evidence)
            evidence = with_predictions(evidence, trainer, candidate, state)
        except Exception as error:
            return crashed(error, "in predict")
        rows = snapshots_of_rows(trainer, evidence, state)
        evidence, snapshots = with_replays(evidence, trainer, candidate, rows), snapshots + rows
        if needs.layer_limits.failures(evidence):
            return evidence, snapshots
    if needs.metrics:
        evidence = with_metrics(evidence, trainer, candidate, run)

    # Gather what costs most.
    if needs.repeats:
        evidence, more = _with_repeats(evidence, trainer, candidate, run, needs.layer_limits, observer)
        evidence, snapshots = with_replays(evidence, trainer, candidate, more), snapshots + more
    if needs.modes and internals.has_loss(candidate.model):
        evidence = replace(evidence, modes=_loss_by_mode(trainer, candidate, run, needs.mode_steps))
    if needs.memory and run.execution == Execution.XLA:
        evidence = with_compiled_memory(evidence, trainer, candidate)
    return with_tensor_float32(evidence, trainer, candidate), snapshots


def _with_first_pass(evidence: Evidence, trainer: PairedTrainer, runner: Runner, counts_work: bool) -> Evidence:
    runner.load(evidence.baseline.initial_state)
    capture = Capture(runner, trainer.schedule[0], not evidence.is_scan)
    work = count_work(capture, evidence.policy) if counts_work else None
    return replace(with_dtypes(evidence, capture), work=work)


def _with_gradient_noise(evidence: Evidence, trainer: PairedTrainer) -> Evidence:
    if (found := gradient_ratio(evidence)) is None or 1 / 2 <= found[0] <= 2:
        return evidence
    start, mode = jittered(evidence.baseline, evidence.coarsest.roundoff, 0), evidence.baseline.execution
    run = trainer.reference.train(trainer.schedule.first(1), start, mode, Silent())
    return replace(evidence, gradient_noise=run.gradient_norms[0])


def _with_steps(evidence: Evidence, trainer: PairedTrainer, candidate: Runner, run: Run) -> Evidence:
    """Keras's own step is sound, so it is examined only for what it does to half-precision weights."""
    evidence = replace(evidence, drifts=steps.drifts(evidence.baseline, run))
    if not evidence.own_step:
        if evidence.policy.variable_dtype != "float32":
            return replace(evidence, short_runs=steps.short_runs(evidence, trainer, candidate, run.execution))
        return evidence
    # A device may lack a kernel outside XLA, which is no fault of the model.
    for mode in dict.fromkeys((plainest(run.execution), run.execution)):
        try:
            short_runs = steps.short_runs(evidence, trainer, candidate, mode)
            scales = run.dynamic_scale or evidence.policy.loss_scale not in ("auto", "none")
            trial = steps.scaler_trial(evidence, trainer, mode) if scales else None
        except Exception as error:
            raise_if_out_of_memory(error)
            failure = summarise(error)
        else:
            mechanism = steps.step_mechanism(evidence, trainer, candidate)
            return replace(evidence, short_runs=short_runs, scaler_trial=trial, step_mechanism=mechanism)
    return evidence.without("train_step", f"Its short trainings did not run. {failure}")


def _require_replayable(trainer: PairedTrainer) -> None:
    """A crash that float32 shares is not the policy's."""
    try:
        Capture(trainer.reference, trainer.schedule[0], trainer.feed.trains)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise ModelError(
            "The model runs, but cannot be replayed even in float32. Its layers must run eagerly and keep their "
            f"state in Keras variables. {summarise(error)}"
        ) from error


def _with_repeats(
    evidence: Evidence, trainer: PairedTrainer, candidate: Runner, run: Run, limits: LayerLimits, observer: Observer
) -> tuple[Evidence, list[Snapshot]]:
    """Trains again, until a worse loss is told from noise and no fusion can be hiding a suspect's harm.

    Also returns the snapshots at which to look for a harm that the replays so far do not explain.
    """
    trials, worst = _settle(evidence, trainer, candidate, run, observer)
    evidence = replace(evidence, trials=(trials,))
    if len(trials.candidate) > 1 and run.skipped.any() and not training_harmed(evidence, evidence.loss_margin):
        # Skips set the run on another course. Without them it may meet a fault that lies on float32's.
        scale = max(float(run.loss_scales.min()), 1.0)
        settled = trainer.train(candidate, run.initial_state, run.execution, scale=scale)
        more, worst = _settle(evidence, trainer, candidate, settled, observer, scale)
        evidence = replace(evidence, trials=(trials, more))
    suspects = any(grade.replay.decisive for grade in limits.grades(evidence))
    gaps = [gap for short in evidence.short_runs for gap in (short.loss, *short.states.values())]
    suspects |= evidence.own_step and any(gap.exceeds(limits.limit * evidence.coarsest.roundoff) for gap in gaps)
    if run.execution == Execution.XLA and suspects and not training_harmed(evidence, evidence.loss_margin):
        # XLA keeps extra precision inside a fusion, which can hide the harm that a suspect layer does elsewhere.
        observer.begin("noise floor", None)
        unfused = trainer.train(candidate, run.initial_state, Execution.UNFUSED)
        more, worst = _settle(evidence, trainer, candidate, unfused, observer)
        drifts = evidence.drifts and steps.drifts(evidence.baseline, unfused)
        evidence = replace(evidence, trials=(*evidence.trials, more), drifts=drifts)
    if not worst.finite:
        snapshots, broken = choose_snapshots(trainer, candidate, evidence.baseline, worst)
        return replace(evidence, broken_weight=broken), snapshots[1:]
    if not suspects and training_harmed(evidence, evidence.loss_margin):
        return evidence, snapshots_between(trainer, candidate, worst)
    return evidence, []


def _settle(
    evidence: Evidence,
    trainer: PairedTrainer,
    candidate: Runner,
    run: Run,
    observer: Observer,
    scale: float | None = None,
) -> tuple[Trials, Run]:
    """Repeats both trainings from weights jittered by one roundoff. Also returns the candidate's worst."""
    # Not float8's roundoff: so large a jitter would harm float32 too, and hide as much harm.
    baseline, roundoff = evidence.baseline, evidence.format.roundoff
    trials, worst = Trials(run.execution, (baseline.metrics,), (run.metrics,)), run
    while needs_repeats(trials, baseline, evidence.loss_margin):
        observer.begin("noise floor", None)
        done = len(trials.candidate) - 1
        for index in range(done, done + REPEATS):
            repeat = trainer.train(candidate, jittered(baseline, roundoff, index), run.execution, scale=scale)
            reference = trainer.repeat_baseline(baseline, roundoff, index, _routine_skips(repeat))
            worst = max(worst, repeat, key=lambda one: (not one.finite, one.metrics["final_loss"]))
            trials = Trials(run.execution, (*trials.baseline, reference), (*trials.candidate, repeat.metrics))
    return trials, worst


def _routine_skips(run: Run) -> frozenset[int]:
    """Those by which the scale finds its level: before the first update, or of a batch that is applied later.

    They delay a short run and change its course, which is no harm of the precision. So float32 misses them too.
    """
    skips, epoch = np.flatnonzero(run.skipped).tolist(), run.steps_per_epoch
    return frozenset(s for s in skips if s < (run.first_applied or 0) or not run.skipped[s::epoch].all())


def _loss_by_mode(trainer: PairedTrainer, candidate: Runner, run: Run, count: int) -> dict[Execution, float | str]:
    """The trained candidate's loss on one batch, after `count` more steps in that mode; or the error it raised."""

    schedule, losses = trainer.schedule.first(count + 1), {}

    def loss_of(runner: Runner, mode: Execution) -> float | str:
        try:
            if count:
                return float(runner.train(schedule, run.final_state, mode, Silent()).losses[-1])
            runner.load(run.final_state)
            if mode == Execution.EAGER:
                return Capture(runner, schedule[0], False).loss
            return runner.loss([schedule[0]], mode)
        except Exception as error:
            raise_if_out_of_memory(error)
            return summarise(error)

    for mode in backend.active().executions:
        if mode != Execution.XLA or run.execution == Execution.XLA or candidate.supports_xla:
            loss = loss_of(candidate, mode)
            # A mode in which float32 fails too says nothing about the precision.
            if _works(loss) or _works(loss_of(trainer.reference, mode)):
                losses[mode] = loss
    return losses


def _works(loss: float | str) -> bool:
    return isinstance(loss, float) and math.isfinite(loss)
