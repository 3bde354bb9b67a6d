"""Ends a training with two questions: did a troubled step do harm, and do the trained weights predict soundly?"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from mpexp.app.tasks.audit import save_report
from mpexp.app.tasks.job import Job
from mpexp.auditing.incidents import diagnose_incident
from mpexp.auditing.trained import TrainedScan
from mpexp.keras_support.building import Builder
from mpexp.monitor import PrecisionMonitor
from mpexp.report import FINAL_SCAN, INCIDENT, Finding, Report, failed_checks
from mpexp.reports import messages
from mpexp.reports.audit.composer import audit_document
from mpexp.watching.incident import SUSPECT, Incident

AUDIT_IT = "The same command with task=audit tells whether the precision is the cause, and which layer."


@dataclass(frozen=True)
class Verdict:
    report: Report
    good_steps: int
    """How many steps are not known to have done harm."""
    has_sound_weights: bool
    """Whether nothing speaks against the weights that the training ended with."""
    incident: Incident | None = None
    """The step at which a failed training went wrong."""
    incident_folder: Path | None = None


def with_diagnosis(job: Job, verdict: Verdict, monitor: PrecisionMonitor, build: Builder) -> Verdict:
    """A failed training stays so. One that stayed finite fails if a layer is shown to have computed wrongly."""
    report, incident = verdict.report, monitor.unsaved
    folder = None if incident else monitor.incident
    if incident is None and folder is None:
        return verdict
    is_suspect = incident is not None and incident.reason == SUSPECT
    if incident and is_suspect:
        messages.say(f"A value was not finite at step {incident.step:,}. Replaying it, to see if that did harm.")
    try:
        incident = incident or Incident.load(Path(str(folder)))
        diagnosis = diagnose_incident(build, incident, job.device, True, job)
    except Exception as error:
        folder = folder or _saved(job, incident, monitor)
        diagnosis = _undiagnosed(report, error, folder)
    else:
        if is_suspect and not diagnosis.error and set(failed_checks(diagnosis.findings)) <= {INCIDENT}:
            return verdict
        folder = folder or _saved(job, incident, monitor)
    _save_evidence(job, diagnosis)
    told = Finding(INCIDENT, "fail", diagnosis.error) if diagnosis.error else diagnosis.findings[0]
    if verdict.has_sound_weights and "layer_error" not in failed_checks(diagnosis.findings):
        warned = replace(report, findings=(*report.findings, replace(told, status="warn")))
        return replace(verdict, report=warned, incident_folder=folder)
    good_steps = min(verdict.good_steps, incident.step) if incident else verdict.good_steps
    return Verdict(_failed(report, told, diagnosis), good_steps, False, incident, folder)


def with_scan(job: Job, verdict: Verdict, scan: TrainedScan) -> Verdict:
    """An overflow that leaves the loss finite shows here, wherever in the model and in whichever rows it is."""
    report = verdict.report
    try:
        found = scan.run(job)
        if found.error:
            return _unscanned(verdict, found.error)
        if found.passed:
            rows = found.coverage.rows if found.coverage else 0
            how = "finite values" if found.recipe else "as in float32"
            passed = Finding(FINAL_SCAN, "pass", f"The trained weights predict {how}, on {rows:,} rows.")
            return replace(verdict, report=replace(report, findings=(*report.findings, passed)))
    except Exception as error:
        return _unscanned(verdict, str(error))
    _save_evidence(job, found)
    failed = "At its trained weights, the model does not predict as it does in float32."
    if scan.passes_on_training_rows(job):
        message, good_steps = f"{failed} Only validation rows show it, so the weights are sound.", verdict.good_steps
    else:
        message, good_steps = f"{failed} Training rows show it, so it may have harmed every step.", 0
    details = () if found.culprits else [one for one in found.findings if one.status == "fail"]
    report = replace(report, findings=(*report.findings, *details))
    return replace(verdict, report=_failed(report, Finding(FINAL_SCAN, "fail", message), found), good_steps=good_steps)


def with_advice(verdict: Verdict) -> Verdict:
    """Adds the advice to run an audit to a failure that neither a diagnosis nor a scan has looked into."""
    report = verdict.report
    if report.passed or {INCIDENT, FINAL_SCAN} & {one.check for one in report.findings}:
        return verdict
    first, *others = report.findings
    findings = replace(first, message=f"{first.message} {AUDIT_IT}"), *others
    return replace(verdict, report=replace(report, findings=findings))


def _undiagnosed(report: Report, error: Exception, folder: Path | None) -> Report:
    again = (
        f" To try again, rerun the command with task=diagnose {shlex.quote(f'incident={folder}')}." if folder else ""
    )
    return replace(report, verdict="error", error=f"The diagnosis did not run: {error}{again}")


def _unscanned(verdict: Verdict, reason: str) -> Verdict:
    warning = Finding(FINAL_SCAN, "warn", f"The trained weights could not be compared with float32. {reason}")
    return replace(verdict, report=replace(verdict.report, findings=(*verdict.report.findings, warning)))


def _failed(report: Report, finding: Finding, evidence: Report) -> Report:
    findings = *report.findings, finding
    return replace(report, verdict="fail", findings=findings, culprits=evidence.culprits, repair=evidence.repair)


def _saved(job: Job, incident: Incident | None, monitor: PrecisionMonitor) -> Path | None:
    if incident is None or monitor.incident_dir is None:
        return None
    try:
        return incident.save(monitor.incident_dir)
    except OSError as error:
        job.files.refused[monitor.incident_dir.name] = error
        return None


def _save_evidence(job: Job, found: Report) -> None:
    report = job.scrubbed(found)
    save_report(job, report, audit_document(report, job.run.name), drawn=bool(report.evidence))
