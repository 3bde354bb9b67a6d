"""One audit or scan, from a subject to a report: observe, judge, blame and search."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mpexp.auditing.attempts import Attempts, Rules
from mpexp.checks.check import Check, observers_of
from mpexp.diagnosis.blame import merge_repeats
from mpexp.diagnosis.repair import Outcome
from mpexp.diagnosis.search import locate_by_pins
from mpexp.diagnosis.tensor_float32 import caution_for_a_gpu, repair_for_a_gpu
from mpexp.diagnosis.trials import Diagnosis
from mpexp.engine.accounting import limits_of_a_scan, quantized_shares, unaccounted, why_no_pass
from mpexp.engine.bench import Bench, Observer
from mpexp.engine.observing import OF_A_SCAN, OF_AN_AUDIT, observe
from mpexp.engine.progress import Progress
from mpexp.engine.serving import serving_figures
from mpexp.engine.subject import AuditedSubject
from mpexp.errors import MpexpError
from mpexp.evidence import Evidence, Run
from mpexp.observations import Unexamined
from mpexp.report import Coverage, Finding, Report, Safe
from mpexp.settings import SCAN_OF_FLOAT32, Execution, Policy
from mpexp.worth import COST_METRICS, Cost

STOPPED = "The audit stopped at a fault before it."
UNTRAINED = (
    "These are the weights with which the script begins to train, and trained ones may lose more in this format. Scan "
    "the model that it saves, or a later call with model.call=2."
)
LEAST_SEARCH_SECONDS, SEARCH_TIMES = 300.0, 20
"""By default a search may take the first, and the second times as long as the baseline and the verdict did."""


def run_audit(
    subject: AuditedSubject,
    policy: Policy,
    checks: Sequence[Check],
    repair: bool,
    progress: Progress,
    obtain_baseline: Callable[[Callable[[], Run]], Run] = lambda train: train(),
    memory: bool = False,
    observers: Sequence[Observer] | None = None,
    search_seconds: float | None = None,
    serving: bool = False,
) -> Report:
    """`obtain_baseline` gets the function that trains it, and may return another job's instead.

    `memory` asks for XLA's analysis even where that compiles each step again. `serving` adds a scan's figures.
    """
    if policy.name == "float32" and not subject.trains:
        raise MpexpError(SCAN_OF_FLOAT32)
    if subject.trains:
        policy.require_trainable()
    rules, began = Rules(checks), time.monotonic()
    observers = [*(observers or (OF_AN_AUDIT if subject.trains else OF_A_SCAN)), *observers_of(checks)]
    with subject.isolated():
        progress.begin("building", None)
        subject.prepare(policy)
        train = partial(subject.train_baseline, progress)
        baseline = obtain_baseline(train) if subject.trains else train()
        subject.follow(baseline)
        report = _empty_report(subject, policy, baseline)
        if not baseline.finite and policy.name != "float32":
            return replace(report, metrics={"baseline": baseline.metrics}, error=_not_finite(baseline))

        start = Evidence(policy, baseline, None, loss_margin=rules.loss_margin, tensor_float32=subject.tensor_float32)
        observed = observe(subject, start, observers, progress)
        diagnosis = rules.diagnose(observed.evidence)
        seconds = LEAST_SEARCH_SECONDS + SEARCH_TIMES * (time.monotonic() - began)
        attempts = Attempts(subject, rules, observers, start, seconds if search_seconds is None else search_seconds)
        on_a_gpu = None
        if diagnosis.passed and observed.bench:
            diagnosis = diagnosis if policy.recipe else _with_memory(diagnosis, subject, observed.bench, memory)
            if subject.feels_tensor_float32(
                observed.bench.candidate, observed.bench.last_weights()[1], diagnosis.evidence, policy.keep_float32
            ):
                on_a_gpu = caution_for_a_gpu(diagnosis, attempts, subject)
        if serving and observed.bench and diagnosis.evidence.rows and not diagnosis.evidence.crash:
            report = replace(
                report, metrics=dict(zip(("baseline", "candidate"), serving_figures(observed.bench), strict=True))
            )
        attempts.can_screen = bool(diagnosis.failed) and attempts.learn_from(diagnosis, observed.bench)
        del observed  # It holds the candidate, whose memory a search needs.
        if diagnosis.failed and not diagnosis.evidence.is_reference:
            diagnosis, outcome = _searched(diagnosis, attempts, subject, progress, repair)
            passed = outcome.confirmation
            report = replace(
                report, repair=outcome.repair, safe=Safe(passed.evidence.policy, passed.patch) if passed else None
            )
        elif diagnosis.passed and not diagnosis.evidence.is_reference:
            report = replace(
                report, safe=Safe(policy, subject.written(policy, diagnosis.evidence).patch if repair else None)
            )
        cautions = [Finding("device", "warn", caution) for caution in (*subject.cautions(policy), on_a_gpu) if caution]
        if diagnosis.cut_short:
            cautions.append(Finding("search", "warn", f"{diagnosis.cut_short} It had found no culprit by then."))
        if subject.widened and diagnosis.evidence.is_reference:
            cautions.append(Finding("reference", "warn", f"{subject.widened} This run kept that in float32."))
        if subject.is_before_training and policy.precision.is_coarse and not subject.trains:
            cautions.append(Finding("weights", "warn", UNTRAINED))
        return _conclude(report, diagnosis, subject, cautions)


def _empty_report(subject: AuditedSubject, policy: Policy, baseline: Run) -> Report:
    seed, device, backend = subject.setting
    return Report("error", policy.name, seed, device, backend, baseline.execution if subject.trains else None).under(
        policy
    )


def _not_finite(baseline: Run) -> str:
    return (
        f"The loss is not finite in float32 either, from step {np.argmin(np.isfinite(baseline.losses))}, so the "
        "precision is not the cause. Lower the learning rate, or check the data and the loss."
    )


def _with_memory(passed: Diagnosis, subject: AuditedSubject, bench: Bench, asked: bool) -> Diagnosis:
    baseline, run = passed.evidence.baseline, passed.evidence.candidate
    if run is None or run.execution != Execution.XLA:
        return passed
    exact, found = (subject.compiled_memory(side, asked) for side in (bench.reference, bench.candidate))
    if not exact or not found:
        return passed
    baseline = replace(baseline, metrics=baseline.metrics | {"compiled_memory_bytes": exact})
    run = replace(run, metrics=run.metrics | {"compiled_memory_bytes": found})
    return replace(passed, evidence=replace(passed.evidence, baseline=baseline, candidate=run))


def _searched(
    failed: Diagnosis, attempts: Attempts, subject: AuditedSubject, progress: Progress, repair: bool
) -> tuple[Diagnosis, Outcome]:
    """Rules out the builder, and searches: for a culprit if no observation names one, and for a repair if asked."""
    if failed.failed != {"dtypes"}:
        subject.require_repeatable(failed.evidence)
    if "dtypes" in failed.failed and not failed.culprits:
        return failed, Outcome(None)
    # A coarse format's harm may be spread over all its layers, and a search would then blame an innocent one.
    lacks_a_culprit = not failed.culprits and not failed.is_of_the_format
    if repair or lacks_a_culprit:
        progress.tell(_verdict_so_far(failed))
    if lacks_a_culprit:
        progress.begin("search", None)
        failed = locate_by_pins(failed, attempts, subject)
    if not repair:
        return failed, Outcome(None)
    progress.begin("repair", None)
    outcome = repair_for_a_gpu(failed, attempts, subject)
    return replace(failed, culprits=(*failed.culprits, *outcome.further_culprits)), outcome


def _verdict_so_far(failed: Diagnosis) -> str:
    policy = failed.evidence.policy.name
    if not failed.culprits:
        sought = "the layers to leave out" if failed.is_of_the_format else "the culprit"
        return f"{policy} fails {', '.join(sorted(failed.failed))}. Searching for {sought}."
    culprit = failed.culprits[0]
    source = culprit.source or failed.evidence.created.get(culprit.where)
    place = f"{culprit.where} ({source})" if source else culprit.where
    return f"{policy} fails at {place}: {culprit.cause}. Searching for a repair."


def _conclude(report: Report, diagnosis: Diagnosis, subject: AuditedSubject, cautions: list[Finding]) -> Report:
    evidence, work, outline = diagnosis.evidence, diagnosis.evidence.work, subject.outline
    missing = [] if evidence.is_reference else unaccounted(evidence, outline)
    report = replace(
        report,
        metrics=report.metrics
        or {
            "baseline": evidence.baseline.metrics,
            "candidate": evidence.candidate.metrics if evidence.candidate else {},
        },
        findings=(*diagnosis.findings, *cautions),
        culprits=tuple(
            replace(one, created_at=evidence.created.get(one.where)) for one in merge_repeats(diagnosis.culprits)
        ),
        evidence=evidence,
        coverage=_coverage(evidence, [part for part in missing if part not in outline.layers], subject.origin),
        cost=Cost(work.misfits, work.casts, work.cast_values) if work else None,
    )
    if evidence.policy.recipe:
        report = _without_costs(report)
    if diagnosis.failed:
        return replace(report, verdict="fail")
    if all(finding.status == "skip" for finding in diagnosis.findings):
        return replace(report, error="None of the chosen checks had anything to compare. Use checks=standard.")
    error = why_no_pass(evidence)
    if missing and not error:
        error = f"mpexp did not observe {', '.join(missing)}, and has no reason. The fault is mpexp's, so report it."
    return replace(report, error=error) if error else replace(report, verdict="pass")


def _without_costs(report: Report) -> Report:
    """An emulation's time and memory say nothing about those of the hardware that it stands for."""

    def kept(metrics: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in metrics.items() if name not in COST_METRICS}

    repair = report.repair and replace(report.repair, metrics=kept(report.repair.metrics))
    return replace(report, metrics={side: kept(one) for side, one in report.metrics.items()}, repair=repair, cost=None)


def _coverage(evidence: Evidence, missing: list[str], origin: str | None) -> Coverage | None:
    if evidence.is_reference:
        return None
    states = set(evidence.baseline.state_names)
    stopped = [Unexamined(part, STOPPED) for part in missing if part not in states]
    work = evidence.work
    return Coverage(
        work.low / work.total if work and work.total else None,
        evidence.rows,
        (*(limits_of_a_scan(evidence.policy) if evidence.is_scan else ()), *evidence.unexamined, *stopped),
        origin,
        sum(quantized_shares(evidence).values()) if evidence.policy.precision.is_for_serving else None,
    )
