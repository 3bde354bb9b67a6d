"""Observes one policy: builds the candidate, trains it, and runs every observer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpexp.engine.accounting import unaccounted_layers
from mpexp.engine.bench import Bench, CandidateCrashed, Observer, Scene, candidate_runs
from mpexp.engine.measures import without_masks
from mpexp.engine.observers.losses import observe_losses
from mpexp.engine.observers.metrics import observe_metrics
from mpexp.engine.observers.predictions import observe_predictions
from mpexp.engine.observers.scaling import observe_scaling
from mpexp.engine.observers.scenes import observe_stages, replay
from mpexp.engine.observers.steps import observe_step
from mpexp.engine.observers.updates import observe_updates
from mpexp.engine.progress import Progress
from mpexp.engine.subject import FirstPass, Side, Subject
from mpexp.evidence import Evidence
from mpexp.formats.closeness import difference
from mpexp.settings import FLOAT32

OF_AN_AUDIT: tuple[Observer, ...] = (
    observe_stages,
    observe_updates,
    observe_step,
    observe_scaling,
    observe_predictions,
    observe_metrics,
    observe_losses,
)
"""They run in this order, the cheapest first, and each can read what the earlier ones observed."""
OF_A_SCAN: tuple[Observer, ...] = (observe_predictions,)
OF_AN_INCIDENT: tuple[Observer, ...] = (observe_stages, observe_updates, observe_step, observe_scaling)
"""These mean something without a fresh start or a whole epoch."""


@dataclass(frozen=True)
class Shortcut:
    """How a search ends an attempt at its first failure. An audit itself takes none, and observes everything."""

    has_failed: Callable[[Evidence], bool]
    scenes: Sequence[Scene] = ()
    """These showed the harm, so they are replayed before any training."""
    predicts_first: bool = False
    """Whether `predict` showed it, and is compared at float32's trained weights before any training."""


@dataclass(frozen=True)
class Observed:
    evidence: Evidence
    bench: Bench | None = None
    """None if no candidate was built."""


def observe(
    subject: Subject,
    start: Evidence,
    observers: Sequence[Observer],
    progress: Progress,
    shortcut: Shortcut | None = None,
) -> Observed:
    """Fills in `start`, which holds only the policy, the baseline and the settings."""
    outline = subject.outline
    if start.is_reference:
        first = subject.first_pass(subject.reference, start.policy)
        evidence = _with_first_pass(replace(start, candidate=start.baseline), first)
        return Observed(replace(evidence, spoils_first_outputs=bool(evidence.non_finite_outputs)))
    start = replace(start, paths=outline.paths, own_step=outline.own_step, step_source=outline.step_source)
    bench = None
    try:
        with candidate_runs("while building"):
            candidate: Side = subject.candidate(start.policy, start.tensor_float32)
        bench = Bench(subject, candidate, start, progress)
        _fill(bench, observers, shortcut)
    except CandidateCrashed as crashed:
        error, phase = crashed.__cause__, crashed.phase
    else:
        return Observed(bench.with_replays(), bench)
    # This may raise the error again, which inside the handler would make it its own context.
    assert isinstance(error, Exception)
    return Observed(replace(bench.with_replays() if bench else start, crash=subject.locate(error, phase)), bench)


def _fill(bench: Bench, observers: Sequence[Observer], shortcut: Shortcut | None) -> None:
    subject, baseline = bench.subject, bench.baseline
    with candidate_runs("in the forward pass"):
        first = subject.first_pass(bench.candidate, bench.evidence.policy)
    bench.evidence = _with_first_pass(bench.evidence, first)
    if bench.evidence.non_finite_outputs:
        bench.evidence = replace(bench.evidence, spoils_first_outputs=_spoils_outputs(bench, first))
    if shortcut and _fails_before_training(bench, shortcut):
        return
    if bench.evidence.is_scan:
        bench.progress.begin("scan", None)
    else:
        bench.progress.begin("candidate", len(baseline.losses))
        with candidate_runs("in the training step"):
            run = subject.train(bench.candidate, baseline.initial_state, baseline.execution, bench.progress)
        bench.evidence = replace(bench.evidence, candidate=run)
        bench.progress.begin("replay", None)
    for observer in observers:
        bench.record(observer(bench))
        if shortcut and shortcut.has_failed(bench.with_replays()):
            return
    bench.record(unaccounted_layers(bench.evidence, subject.outline))
    bench.record(subject.outline.unexamined)


def _fails_before_training(bench: Bench, shortcut: Shortcut) -> bool:
    """Keeps what it observed only if that fails, so that a pass rests on the same observations as any audit."""
    before = bench.evidence
    trials = [replay(bench, [scene]) for scene in shortcut.scenes]
    if shortcut.predicts_first:
        trials.append(observe_predictions(bench))
    for records in trials:
        bench.evidence = before
        bench.record(records)
        if shortcut.has_failed(bench.with_replays()):
            return True
    bench.evidence = before
    return False


def _with_first_pass(evidence: Evidence, first: FirstPass) -> Evidence:
    values = _values(first)
    return replace(
        evidence,
        dtypes=first.dtypes,
        first_loss=first.loss,
        heads=first.heads,
        probabilities=tuple(head for head, outputs in first.outputs if _are_probabilities(outputs)),
        weight_dtypes=first.weight_dtypes,
        non_finite_outputs=float(np.mean(~np.isfinite(values))) if values.size else None,
        work=first.work,
    )


def _spoils_outputs(bench: Bench, first: FirstPass) -> bool:
    exact, found = _values(bench.subject.first_pass(bench.reference, FLOAT32)), _values(first)
    if exact.shape != found.shape:
        return True
    return not np.isfinite(difference(exact, without_masks(exact, found, bench.evidence.format))).all()


def _values(first: FirstPass) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(values.ravel() for _, values in first.outputs)])


def _are_probabilities(outputs: np.ndarray) -> bool:
    """They lie between 0 and 1. A sigmoid's mostly lie strictly between, and a saturated softmax's add up to 1."""
    if not outputs.size or not ((outputs >= 0) & (outputs <= 1)).all():
        return False
    is_inside = (outputs > 0) & (outputs < 1)
    return bool(is_inside.mean() > 0.75 or (outputs.ndim and np.allclose(outputs.sum(axis=-1), 1, atol=0.05)))
