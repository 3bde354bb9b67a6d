"""`task=calibrate`: the configured operator through the calibration engine, and its result files."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mpexp.app import interrupts
from mpexp.app.job import Job
from mpexp.app.publishing import announce
from mpexp.calibration.result import Calibration
from mpexp.formats import HALF
from mpexp.jsonfile import write_bytes, write_json, write_text
from mpexp.report import Report
from mpexp.reports.calibration_terminal import print_calibration, print_calibrations
from mpexp.reports.junit import calibrations_junit, report_junit
from mpexp.reports.markdown import calibrations_markdown
from mpexp.sweeps.calibrations import summarise_calibrations, summary_dict
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history
from mpexp.tracking.tracker import TrackedRun


class TrialProgress:
    def __init__(self, job: Job) -> None:
        self._bar = job.progress

    def begin(self, stage: str, steps: int | None) -> None:
        self._bar.begin(stage, steps)

    def step(self, index: int, metrics: dict[str, float]) -> None:
        interrupts.raise_if_interrupted()
        self._bar.advance()


def calibrate(job: Job) -> Report:
    from mpexp.calibration import calibrating
    from mpexp.calibration.accumulation import accumulation_errors

    request, config = job.request, job.request.config
    policy, operator, progress = config.policy.policy(), request.call("operator"), TrialProgress(job)
    name = request.params.get("operator", type(operator).__name__)
    result = calibrating.calibrate(name, operator, policy, config.calibration_plan(), job.device, progress)
    if policy.compute_dtype in HALF:
        progress.begin("probing the accumulators", None)
        result = replace(result, accumulation=accumulation_errors(policy.compute_dtype, job.device))
    job.calibration = result
    where = (result.device, result.backend, result.execution)
    return Report(result.verdict, result.policy, result.seed, *where, findings=result.findings)


def publish_calibration(job: Job, outcome: Outcome) -> Outcome:
    report, request = outcome.report, job.request
    setting = (request.params.get("operator", ""), report.policy, report.seed, request.config.trials, report.device)
    result = job.calibration or Calibration(*setting, request.config.backend, error=report.error)
    announce(job, outcome, partial(print_calibration, result))
    content = {**result.to_dict(), "run_id": report.run_id}
    outcome = replace(outcome, calibration=content)
    job.run.set_tags({"judgement": result.given.judgement if result.given else None})
    job.run.log_metrics(_metrics(result))
    job.save("calibration.json", content)
    job.save(history.OUTCOME_FILE, outcome.to_json())
    job.save("junit.xml", report_junit(report))
    for name, data in _binary_files(result).items():
        write_bytes(job.folder / name, data)
        job.run.attach(job.folder / name)
    return outcome


def _metrics(result: Calibration) -> dict[str, float]:
    metrics = {}
    for name, quantity in result.quantities.items():
        metrics.update({f"error/{name}": quantity.error, f"sensitivity/{name}": quantity.sensitivity})
    if result.tolerance:
        metrics.update(rtol=result.tolerance.rtol, atol=result.tolerance.atol)
    for prefix, validation in (("", result.validation), ("given/", result.given and result.given.validation)):
        if validation:
            metrics.update({prefix + name: validation.to_dict()[name] for name in ("flake_rate", "flake_rate_bound")})
            metrics.update({f"{prefix}caught/{name}": share for name, share in validation.mutants.items()})
    return metrics


def _binary_files(result: Calibration) -> dict[str, bytes]:
    from mpexp.reports.calibration_chart import calibration_png

    files = {"calibration.png": calibration_png(result)}
    if result.replayed:
        stream = io.BytesIO()
        np.savez(stream, allow_pickle=False, **result.replayed)
        files["replay.npz"] = stream.getvalue()
    return {name: data for name, data in files.items() if data}


def publish_calibrations(outcomes: Sequence[Outcome], folder: Path, run: TrackedRun) -> None:
    """A sweep's summary."""
    rows = summarise_calibrations(outcomes)
    print_calibrations(rows)
    content = summary_dict(rows, run.id)
    verdicts = {f"verdict.{name}": own["verdict"] for name, own in content["policies"].items()}
    run.set_tags({"verdict": content["verdict"], **verdicts})
    write_json(folder / "summary.json", content)
    write_text(folder / "summary.md", calibrations_markdown(rows))
    write_text(folder / "junit.xml", calibrations_junit(rows))
    for name in ("summary.json", "summary.md", "junit.xml"):
        run.attach(folder / name)
