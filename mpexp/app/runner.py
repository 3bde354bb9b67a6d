"""Runs one job of any task, so that it leaves an outcome, its files and closed runs however it ends."""

import os
import pkgutil
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mpexp.app import failures, framework, interrupts
from mpexp.app.calibrate import publish_calibration
from mpexp.app.fingerprint import files_digest
from mpexp.app.job import Job, Launch, clear_results, unrun
from mpexp.app.naming import run_name, run_params, variant
from mpexp.app.publishing import publish_audit
from mpexp.app.request import read_request
from mpexp.app.tasks import JOB_TASKS, RESULT_FILES
from mpexp.report import Report
from mpexp.reports import messages
from mpexp.reports.progress_bar import ProgressBar
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history
from mpexp.tracking.address import redacted
from mpexp.tracking.tracker import Tracker


def import_from_here() -> None:
    """`python -m` can import modules in the current folder. The console script and the workers must too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def run_job(launch: Launch, composed: DictConfig) -> Outcome:
    """Hydra's task function."""
    hydra = HydraConfig.get()
    if Path(hydra.runtime.cwd).is_dir():
        # Relative paths mean what they meant on the command line, in a worker and under hydra.job.chdir too.
        os.chdir(hydra.runtime.cwd)
    import_from_here()
    request = read_request(composed, hydra.runtime.choices)
    overrides = variant(list(hydra.overrides.task), launch.swept)
    name = run_name(request, request.config.policy.name, overrides)
    folder = Path(hydra.runtime.output_dir)
    bar = ProgressBar(name, animate=os.getpid() == launch.process, log_stages=not launch.sweep_id)
    tracker = Tracker(launch.store, launch.tags)
    status = "KILLED"
    with interrupts.interruptible():
        try:
            run = tracker.start(name, run_params(request.params), {history.ROLE: request.config.task})
            job = Job(request, launch, overrides, folder, tracker, run, bar)
            outcome = _publish(job, _attempt(job), hydra.job.num if launch.sweep_id else 0)
            status = "FAILED" if outcome.report.verdict == "error" else "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            if unlogged := tracker.close(status):
                messages.warn(f"{unlogged}\nThe result files are in {folder}.")
    return outcome


def _attempt(job: Job) -> Report:
    config = job.request.config
    try:
        clear_results(job.folder, RESULT_FILES[config.task])
        job.save("config.yaml", redacted(yaml.safe_dump(job.request.resolved, sort_keys=False, allow_unicode=True)))
        job.tracker.flush()
        with job.progress, framework.quiet(job.folder / "backend.log"):
            job.progress.begin(f"starting {config.backend}", None)
            framework.start_keras(config.backend)
            _select_device(job)
            report = pkgutil.resolve_name(JOB_TASKS[config.task])(job)
    except (Exception, SystemExit) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, SystemExit) and frames[-1].f_globals["__name__"].startswith("submitit."):
            # The job is out of time or pre-empted, and submitit has queued it again.
            raise
        report = unrun(job.request, job.run.name, failures.describe(error)).report
    interrupts.raise_if_interrupted()
    return report


def _select_device(job: Job) -> None:
    from mpexp.backend import select_device, versions

    job.device = select_device(job.request.config.device)
    for warning in job.device.warnings:
        messages.warn_once(warning)
    job.conditions = {"device": job.device.kind, "files": files_digest(job.request)}
    job.environment = {"device": job.device.name, **{f"version.{name}": text for name, text in versions().items()}}
    job.run.set_tags(job.environment)


def _publish(job: Job, report: Report, number: int) -> Outcome:
    evidence, report = report.evidence, replace(report, evidence=None, run_id=job.run.id)
    request = job.request
    outcome = Outcome(request.config.task, job.run.name, report, request.settings, job.conditions, number)
    if request.config.task == "calibrate":
        return publish_calibration(job, outcome)
    return publish_audit(job, outcome, evidence)
