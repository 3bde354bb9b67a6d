"""`task=calibrate`: the configured operator through the calibration engine, and its result files."""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpexp.app.config.request import run_params
from mpexp.app.config.schema.root import Config
from mpexp.app.tasks.job import Job, Task, recording_at_once
from mpexp.app.tasks.results import ResultFiles
from mpexp.calibration.result import Calibration
from mpexp.formats.floats import HALF
from mpexp.report import Report
from mpexp.reports.audit.brief import report_suite
from mpexp.reports.summaries.calibrations import calibration_document, calibrations_document
from mpexp.reports.summaries.cases import calibrations_suite
from mpexp.reports.writers.junit import junit
from mpexp.reports.writers.terminal import print_document
from mpexp.sweeps.calibrations import summarise_calibrations, summary_dict
from mpexp.sweeps.outcome import EXIT_STATUS, Outcome, worst
from mpexp.tracking import history


def _calibrate(job: Job) -> Report:
    from mpexp.calibration import calibrating
    from mpexp.calibration.accumulation import accumulation_errors

    request, config = job.request, job.request.config
    job.run.set_params(run_params(job.params))
    policy, operator = config.policy.policy(), request.call("operator")
    name = request.params.get("operator", type(operator).__name__)
    result = calibrating.calibrate(name, operator, policy, config.calibration_plan(), job.device, job)
    if policy.compute_dtype in HALF:
        job.begin("probing the accumulators", None)
        result = replace(result, accumulation=accumulation_errors(policy.compute_dtype, job.device))
    job.calibration = result
    where = (result.device, result.backend, result.execution)
    return Report(result.verdict, result.policy, result.seed, *where, findings=result.findings)


def _publish(job: Job, outcome: Outcome) -> Outcome:
    from mpexp.reports.summaries.charts import calibration_png

    report, request = outcome.report, job.request
    setting = (request.params.get("operator", ""), report.policy, report.seed, request.config.trials, report.device)
    result = job.calibration or Calibration(*setting, request.config.backend, error=report.error)
    job.announce(outcome, lambda: print_document(calibration_document(result)))
    content = {**result.to_dict(), "run_id": report.run_id}
    outcome = replace(outcome, calibration=content)
    job.run.set_tags({"judgement": result.given.judgement if result.given else None})
    job.run.log_metrics(_metrics(result))
    job.save("calibration.json", content)
    job.save(history.OUTCOME_FILE, outcome.to_json())
    job.save("junit.xml", junit(report_suite(report, name=outcome.name, seconds=outcome.seconds)))
    picture = calibration_png(result)
    if picture:
        job.save("calibration.png", picture)
    if result.replayed:
        stream = io.BytesIO()
        np.savez(stream, allow_pickle=False, **result.replayed)
        job.save("replay.npz", stream.getvalue())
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


def _summarise(outcomes: Sequence[Outcome], config: Config, files: ResultFiles) -> int:
    rows = summarise_calibrations(outcomes)
    files.publish_summary(summary_dict(rows, files.run.id), calibrations_document(rows), calibrations_suite(rows))
    return files.exit_status(EXIT_STATUS[worst(outcome.report.verdict for outcome in outcomes)])


TASK = Task(recording_at_once("calibration.json", "calibration.png", "replay.npz"), _calibrate, _publish, _summarise)
