"""One audit or scan, from a builder and data to a report."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.auditing.builder import require_repeatable, whose_fault
from mpexp.auditing.coverage import coverage_of
from mpexp.auditing.gathering import Screen, gather
from mpexp.checks.check import Check, Needs, apply_checks, needs_of
from mpexp.diagnosis.blame import find_culprits, merge_repeats
from mpexp.diagnosis.halving import Diagnosis, SearchEnded, bounded, locate_by_pins
from mpexp.diagnosis.tensor_float32 import caution_for_a_gpu, repair_for_a_gpu
from mpexp.errors import MpexpError, raise_if_out_of_memory, tolerated
from mpexp.evidence import Evidence, Run
from mpexp.keras_support import internals
from mpexp.keras_support.building import check_pins, preserved_random_state
from mpexp.keras_support.float8 import require_quantized, without_scales
from mpexp.replay.snapshots import Snapshot
from mpexp.report import Finding, Report
from mpexp.settings import SCAN_OF_FLOAT32, Policy
from mpexp.training.draws import paired_draws
from mpexp.training.paired import PairedTrainer
from mpexp.training.progress import Observer, Silent
from mpexp.worth import Cost

NO_UPDATE = (
    "The loss scaler skipped every step, so no training under the policy was seen. Train for longer (epochs), until "
    "the scale has come down, or scale the loss or the targets down."
)


def run_audit(
    trainer: PairedTrainer,
    policy: Policy,
    checks: Sequence[Check],
    repair: bool,
    observer: Observer,
    obtain_baseline: Callable[[Callable[[], Run]], Run] = lambda train: train(),
    memory: bool = False,
) -> Report:
    """`obtain_baseline` is given the function that trains it, and may return another job's instead.

    `memory` asks for XLA's analysis even where that compiles each step again.
    """
    device, needs = trainer.device, needs_of(checks)
    if policy.name == "float32" and not trainer.feed.trains:
        raise MpexpError(SCAN_OF_FLOAT32)

    def train_baseline() -> Run:
        with _float32_errors(trainer):
            observer.begin("baseline", len(trainer.schedule))
            return trainer.train_baseline(observer)

    def diagnose(evidence: Evidence) -> Diagnosis:
        findings = apply_checks(checks, evidence)
        return Diagnosis(evidence, findings, tuple(find_culprits(evidence, findings, needs.layer_limits)))

    @cache
    def attempt(tensor_float32: bool, changed: Policy) -> Diagnosis:
        # The snapshots hold this policy's loss scales, which say nothing about a policy that scales otherwise.
        scales_alike = (changed.name, changed.loss_scale) == (policy.name, policy.loss_scale)
        first = screen if scales_alike else Screen()
        found = diagnose(gather(trainer, baseline, changed, needs, Silent(), first, tensor_float32)[0])
        # A search makes many attempts, and needs none of their weights.
        run = found.evidence.candidate and replace(found.evidence.candidate, final_state={}, last_update={})
        return replace(found, evidence=replace(found.evidence, candidate=run))

    with _isolated(device, trainer.masks_in) as stand_ins:
        observer.begin("building", None)
        with _float32_errors(trainer):
            check_pins(policy, trainer.reference.model)
        if policy.name == "float8":
            _require_float8_layers(trainer)
        baseline = obtain_baseline(train_baseline) if trainer.feed.trains else trainer.untrained()
        trainer.follow(baseline)
        execution = baseline.execution if trainer.feed.trains else None
        report = Report("error", policy.name, trainer.training.seed, device.name, keras.backend.backend(), execution)
        report = replace(report, keep_float32=policy.keep_float32, keep_bfloat16=policy.keep_bfloat16)
        if not baseline.finite and policy.name != "float32":
            return replace(report, metrics={"baseline": baseline.metrics}, error=_not_finite(baseline))
        wanted = replace(needs, memory=memory or needs.memory or backend.active().analyses_freely)
        evidence, snapshots = gather(trainer, baseline, policy, wanted, observer, Screen(), device.tensor_float32)
        diagnosis = diagnose(evidence)
        screen = _screen(diagnosis, snapshots, needs, diagnose)
        parameters = sum(weight.size for weight in baseline.initial_state.values())
        if diagnosis.failed - {"dtypes"} and not evidence.is_reference:
            require_repeatable(trainer, evidence)
            if not diagnosis.culprits and "dtypes" not in diagnosis.failed:
                observer.begin("search", None)
                with suppress(SearchEnded):
                    diagnosis = locate_by_pins(diagnosis, bounded(partial(attempt, device.tensor_float32), parameters))
        if repair and diagnosis.failed:
            observer.begin("repair", None)
            report = replace(report, repair=repair_for_a_gpu(diagnosis, attempt, trainer, parameters))
        on_a_gpu = caution_for_a_gpu(diagnosis, attempt) if diagnosis.passed else None
        report = replace(report, coverage=coverage_of(evidence, trainer.reference, needs))
    cautions = [*device.warnings, *sorted(stand_ins), device.slow_path(policy.lowest_dtype), on_a_gpu]
    return _conclude(report, diagnosis, cautions)


def _require_float8_layers(trainer: PairedTrainer) -> None:
    """A crash is left for the audit to explain."""
    built = None
    with tolerated():
        built = trainer.build_again(Policy("float8"))
    if built:
        require_quantized(built.model)


def _screen(
    failed: Diagnosis, snapshots: list[Snapshot], needs: Needs, diagnose: Callable[[Evidence], Diagnosis]
) -> Screen:
    """Whatever showed the harm without training."""
    probes = {grade.replay.probe for grade in needs.layer_limits.failures(failed.evidence)}
    # A pin changes what later float8 layers get, so their scales are set anew.
    harmed = tuple(replace(one, state=without_scales(one.state)) for one in snapshots if one.name in probes)
    if "predictions" not in failed.failed or failed.evidence.is_scan:
        return Screen(harmed)
    return Screen(harmed, lambda evidence: "predictions" in diagnose(evidence).failed)


def _not_finite(baseline: Run) -> str:
    return (
        f"The loss is not finite in float32 either, from step {np.argmin(np.isfinite(baseline.losses))}, so the "
        "precision is not the cause. Lower the learning rate, or check the data and the loss."
    )


def _conclude(report: Report, diagnosis: Diagnosis, cautions: list[str | None]) -> Report:
    runs = {"baseline": diagnosis.evidence.baseline, "candidate": diagnosis.evidence.candidate}
    work = diagnosis.evidence.work
    report = replace(
        report,
        metrics={side: run.metrics if run else {} for side, run in runs.items()},
        findings=(*diagnosis.findings, *(Finding("device", "warn", caution) for caution in cautions if caution)),
        culprits=merge_repeats(diagnosis.culprits),
        evidence=diagnosis.evidence,
        cost=Cost(work.misfits, work.casts, work.cast_values) if work else None,
    )
    if all(finding.status == "skip" for finding in diagnosis.findings):
        return replace(report, error="None of the chosen checks had anything to compare. Use checks=standard.")
    if not diagnosis.failed and not diagnosis.passed:
        unseen = "".join(f" {one.reason}" for one in diagnosis.evidence.unexamined if one.where == "predict_step")
        return replace(
            report,
            error=f"The scan could not compare predict.{unseen}"
            if unseen and diagnosis.evidence.is_scan
            else NO_UPDATE,
        )
    return replace(report, verdict="pass" if diagnosis.passed else "fail")


@contextmanager
def _isolated(device: backend.Device, masks_in: str) -> Iterator[set[str]]:
    """Everything global that an audit sets, put back afterwards. Gives the backend's cautions."""
    with (
        preserved_random_state(),
        backend.preserved_seeds(),
        internals.audit_scope(),
        backend.active().running_on(device.kind) as cautions,
        backend.active().on_one_device(),
        paired_draws(masks_in),
        np.errstate(all="ignore"),
        _each_warning_once(),
        internals.operations_at_their_lines(),
    ):
        try:
            yield cautions
        except Exception as error:
            raise_if_out_of_memory(error)
            raise


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """An audit calls every layer many times over."""
    show, shown = warnings.showwarning, set()

    def show_new(message: Warning | str, *place: Any, **options: Any) -> None:
        # Keras warns of "unbuilt state" just before the crash that the report explains.
        if str(message) not in shown and "looks like it has unbuilt state" not in str(message):
            shown.add(str(message))
            show(message, *place, **options)

    with warnings.catch_warnings():
        warnings.showwarning = show_new
        yield


@contextmanager
def _float32_errors(trainer: PairedTrainer) -> Iterator[None]:
    try:
        yield
    except MpexpError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise whose_fault(trainer, error) from error
