"""Observes one policy: builds the candidate, trains it, and runs every observer."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mpexp.engine.accounting import unaccounted_layers
from mpexp.engine.bench import Bench, CandidateCrashed, Observer, Scene, candidate_runs
from mpexp.engine.limits import StageLimits
from mpexp.engine.measures import without_masks
from mpexp.engine.observers.losses import observe_losses, observe_losses_once
from mpexp.engine.observers.metrics import observe_metrics
from mpexp.engine.observers.optimizer import observe_optimizer
from mpexp.engine.observers.pipeline import observe_pipeline
from mpexp.engine.observers.predictions import observe_agreement, observe_predictions
from mpexp.engine.observers.scaling import observe_scaling
from mpexp.engine.observers.scenes import observe_stages, replay
from mpexp.engine.observers.scores import observe_scanned_scores
from mpexp.engine.observers.steps import observe_step
from mpexp.engine.observers.texts import observe_texts
from mpexp.engine.observers.updates import observe_updates
from mpexp.engine.progress import Progress, Silent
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
    observe_pipeline,
    observe_optimizer,
)
"""They run in this order, the cheapest first, and each can read what the earlier ones observed."""
OF_A_SCAN: tuple[Observer, ...] = (observe_predictions, observe_scanned_scores, observe_texts, observe_pipeline)
OUTCOME_OF_AN_AUDIT: tuple[Observer, ...] = (observe_agreement, observe_metrics, observe_losses_once)
OUTCOME_OF_A_SCAN: tuple[Observer, ...] = (observe_agreement, observe_scanned_scores)
"""These two measure what a coarse format is judged by, and no more."""
OF_AN_INCIDENT: tuple[Observer, ...] = (
    observe_stages,
    observe_updates,
    observe_step,
    observe_scaling,
    observe_optimizer,
)
"""These mean something without a fresh start or a whole epoch."""


HasFailed = Callable[[Evidence], bool]
BEFORE_THE_STEP_IS_KNOWN = (observe_stages, observe_updates, observe_step)
"""After these, a harm that no stage explains may still be the step's, which only the next observers can tell."""


@dataclass(frozen=True)
class Screening:
    """What showed a harm, and can be repeated without training."""

    scenes: tuple[Scene, ...] = ()
    observers: tuple[Observer, ...] = ()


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
    has_failed: HasFailed | None = None,
    candidate: Side | None = None,
) -> Observed:
    """Fills in `start`, which holds only the policy, the baseline and the settings.

    A search stops as soon as `has_failed`. An audit itself observes everything.
    """
    if start.is_reference:
        first = subject.first_pass(subject.reference, start.policy)
        evidence = _with_first_pass(replace(start, candidate=start.baseline), first)
        return Observed(replace(evidence, spoils_first_outputs=bool(evidence.non_finite_outputs)))
    return _on_a_bench(subject, start, progress, candidate, partial(_fill, observers, has_failed))


def screen(subject: Subject, start: Evidence, screening: Screening, has_failed: HasFailed) -> Evidence:
    """Repeats the parts of the screening, up to the first that fails."""

    def repeat(bench: Bench) -> None:
        before = bench.evidence
        replays = [replay(bench, [scene]) for scene in screening.scenes]
        for records in itertools.chain(replays, (observer(bench) for observer in screening.observers)):
            bench.record(records)
            if has_failed(bench.with_replays()):
                return
            bench.evidence = before

    return _on_a_bench(subject, start, Silent(), None, repeat).evidence


def _on_a_bench(
    subject: Subject, start: Evidence, progress: Progress, candidate: Side | None, work: Callable[[Bench], None]
) -> Observed:
    outline = subject.outline
    start = replace(
        start,
        method=outline.method or "predict",
        paths=outline.paths,
        created=outline.created,
        own_step=outline.own_step,
        step_source=outline.step_source,
    )
    bench = None
    try:
        with candidate_runs("while building"):
            bench = Bench(subject, candidate or subject.candidate(start.policy, start.tensor_float32), start, progress)
        with candidate_runs("in the forward pass"):
            first = subject.first_pass(bench.candidate, start.policy)
        bench.evidence = _with_first_pass(bench.evidence, first)
        if bench.evidence.non_finite_outputs:
            bench.evidence = replace(bench.evidence, spoils_first_outputs=_spoils_outputs(bench, first))
        work(bench)
    except CandidateCrashed as crashed:
        error, phase = crashed.__cause__, crashed.phase
    else:
        return Observed(bench.with_replays(), bench)
    # This may raise the error again, which inside the handler would make it its own context.
    assert isinstance(error, Exception)
    return Observed(replace(bench.with_replays() if bench else start, crash=subject.locate(error, phase)), bench)


def _fill(observers: Sequence[Observer], has_failed: HasFailed | None, bench: Bench) -> None:
    subject, baseline = bench.subject, bench.baseline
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
        may_stop = observer not in BEFORE_THE_STEP_IS_KNOWN or StageLimits().failures(bench.evidence)
        if has_failed and may_stop and has_failed(bench.with_replays()):
            if observe_optimizer in observers and observer is not observe_optimizer:
                bench.record(observe_optimizer(bench))
            return
    bench.record(unaccounted_layers(bench.evidence, subject.outline))
    bench.record(subject.outline.unexamined)


def _with_first_pass(evidence: Evidence, first: FirstPass) -> Evidence:
    values = _values(first)
    return replace(
        evidence,
        dtypes=first.dtypes,
        first_loss=first.loss,
        heads=first.heads,
        probabilities=tuple(head for head, outputs in first.outputs if are_probabilities(outputs)),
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


def are_probabilities(outputs: np.ndarray) -> bool:
    """They lie between 0 and 1. A sigmoid's mostly lie strictly between, and a saturated softmax's add up to 1."""
    if not outputs.size or not ((outputs >= 0) & (outputs <= 1)).all():
        return False
    is_inside = (outputs > 0) & (outputs < 1)
    return bool(is_inside.mean() > 0.75 or (outputs.ndim and np.allclose(outputs.sum(axis=-1), 1, atol=0.05)))
