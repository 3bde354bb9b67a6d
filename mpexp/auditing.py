"""One audit, from a builder and data to a report."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mpexp import backend, keras_internals
from mpexp.backend import Device
from mpexp.building import Builder, preserved_random_state
from mpexp.checks import STANDARD, Check
from mpexp.checks.execution import report_crash
from mpexp.data.dataset import Dataset
from mpexp.diagnosis.blame import find_culprits, merge_repeats
from mpexp.diagnosis.examination import Examination
from mpexp.diagnosis.places import summarise
from mpexp.diagnosis.repair import Outcome, find_repair
from mpexp.errors import ModelError, MpexpError
from mpexp.evidence import Evidence, Run
from mpexp.progress import Observer, Silent
from mpexp.report import Finding, Report
from mpexp.settings import Policy, Training
from mpexp.training.bench import Bench
from mpexp.training.draws import paired_draws


class Auditor:
    """Audits policies for one model, dataset and seed.

    Auditors with the same `reuse_key` share compiled models. It must identify everything but the seed and the policy.
    """

    def __init__(
        self,
        build: Builder,
        dataset: Dataset,
        training: Training,
        *,
        device: Device,
        observer: Observer | None = None,
        reuse_key: str | None = None,
    ) -> None:
        self._observer = observer or Silent()
        self._warned: set[str] = set()
        with preserved_random_state():
            self._bench = Bench(build, dataset, training, device, reuse_key)

    def check_pins(self, policy: Policy) -> None:
        """Refuses a pin that names no layer, before anything is trained."""
        with self._scope(), _float32_errors():
            self._bench.check_pins(policy)

    def train_baseline(self) -> Run:
        with self._scope(), _float32_errors():
            self._observer.begin("baseline", len(self._bench.schedule))
            return self._bench.train_baseline(self._observer)

    def audit(self, policy: Policy, baseline: Run, checks: Sequence[Check] = STANDARD, repair: bool = False) -> Report:
        """`baseline` may come from another process, if it had the same configuration and seed."""
        self.check_pins(policy)
        bench = self._bench
        report = Report(
            "error", policy.name, bench.training.seed, bench.device.name, keras.backend.backend(), baseline.execution
        )
        if not baseline.finite and policy.name != "float32":
            step = int(np.argmin(np.isfinite(baseline.losses)))
            error = (
                f"The loss is not finite in float32 either, from step {step}, so the precision is not the cause. "
                "Lower the learning rate, or check the data and the loss."
            )
            return replace(report, metrics={"baseline": baseline.metrics}, error=error)
        with self._scope() as stand_ins:
            examination = Examination(bench, baseline, checks, self._observer)

            def judge(evidence: Evidence) -> Outcome:
                findings = (*report_crash(evidence), *(finding for check in checks for finding in check(evidence)))
                return Outcome(evidence, findings, tuple(find_culprits(evidence, findings, examination.layer_error)))

            outcome = judge(
                examination.of_reference(policy) if policy.name == "float32" else examination.examine(policy)
            )
            if repair and not outcome.passed:
                self._observer.begin("repair", None)
                found = find_repair(outcome, lambda changed: judge(examination.examine(changed)))
                report = replace(report, repair=found)
        return self._conclude(report, outcome, sorted(stand_ins))

    def _conclude(self, report: Report, outcome: Outcome, stand_ins: list[str]) -> Report:
        evidence, device = outcome.evidence, self._bench.device
        runs = {"baseline": evidence.baseline, "candidate": evidence.candidate}
        cautions = filter(None, [*device.warnings, *stand_ins, device.slow_path(evidence.policy.compute_dtype)])
        report = replace(
            report,
            metrics={side: run.metrics if run else {} for side, run in runs.items()},
            findings=(*outcome.findings, *(Finding("device", "warn", caution) for caution in cautions)),
            culprits=merge_repeats(outcome.culprits),
            evidence=evidence,
        )
        if all(finding.status == "skip" for finding in outcome.findings):
            return replace(report, error="None of the chosen checks had anything to compare. Use checks=standard.")
        return replace(report, verdict="pass" if outcome.passed else "fail")

    @contextmanager
    def _scope(self) -> Iterator[set[str]]:
        with (
            preserved_random_state(),
            keras_internals.audit_scope(),
            backend.running_on(self._bench.device) as cautions,
            paired_draws(),
            np.errstate(all="ignore"),
            self._each_warning_once(),
        ):
            yield cautions

    @contextmanager
    def _each_warning_once(self) -> Iterator[None]:
        """An audit calls every layer many times over."""
        show = warnings.showwarning

        def show_new(message: Warning | str, *place: Any, **options: Any) -> None:
            # Keras warns of "unbuilt state" just before the crash that the report explains.
            if str(message) not in self._warned and "looks like it has unbuilt state" not in str(message):
                self._warned.add(str(message))
                show(message, *place, **options)

        with warnings.catch_warnings():
            warnings.showwarning = show_new
            yield


@contextmanager
def _float32_errors() -> Iterator[None]:
    try:
        yield
    except MpexpError:
        raise
    except Exception as error:
        raise ModelError(f"The model does not run even in float32. {summarise(error)}") from error
