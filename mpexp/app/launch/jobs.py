"""Runs one job of any task, so that it leaves an outcome, its files and closed runs however it ends."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mpexp.app.config.fingerprint import files_digest
from mpexp.app.config.request import Request, job_name, overrides_of, read_request, run_name, run_params, variant
from mpexp.app.launch import endings, framework
from mpexp.app.tasks import JOB_TASKS
from mpexp.app.tasks.folder import owned
from mpexp.app.tasks.job import Job, Launch, Task
from mpexp.app.tasks.results import ResultFiles
from mpexp.report import Report
from mpexp.reports import messages
from mpexp.reports.messages import ProgressBar
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history, provenance
from mpexp.tracking.redaction import redacted
from mpexp.tracking.tracker import Tracker


def import_from_here() -> None:
    """`python -m` can import modules in the current folder. The console script and the workers must too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def run_job(launch: Launch, composed: DictConfig) -> Outcome:
    """Runs one job. This is Hydra's task function."""
    hydra = HydraConfig.get()
    if Path(hydra.runtime.cwd).is_dir():
        # Relative paths mean what they meant on the command line, in a worker and under hydra.job.chdir too.
        os.chdir(hydra.runtime.cwd)
    import_from_here()
    request, folder = read_request(composed, hydra.runtime.choices), Path(hydra.runtime.output_dir)
    with endings.stopping_for_the_launcher(), owned(folder):
        job = _new_job(request, launch, hydra, folder)
        status = "KILLED"
        try:
            outcome = _finish(job, JOB_TASKS[request.config.task])
            status = "FAILED" if outcome.report.verdict == "error" else "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            job.run.set_params(run_params(job.params))
            unlogged = job.tracker.close(status)
            if unlogged:
                messages.warn(f"{unlogged}\nThe result files are in {folder}.")
    return outcome


def _new_job(request: Request, launch: Launch, hydra: Any, folder: Path) -> Job:
    policy, overrides = request.config.policy.name, variant(overrides_of(hydra), launch.swept)
    name = job_name(request, policy, overrides)
    bar = ProgressBar(name, animate=os.getpid() == launch.process, log_stages=not launch.sweep_id)
    tracker = Tracker(launch.store, launch.tags, held=True)
    given = None if launch.sweep_id else launch.store.given_run_id
    tags = {history.ROLE: request.config.task, **launch.colour_tags(policy)}
    files = ResultFiles(folder, tracker.start(run_name(request, policy, overrides, launch.swept), {}, tags, given))
    signals = endings.raise_if_interrupted, endings.deferring
    return Job(name, request, launch, hydra, files, tracker, bar, *signals, request.params)


def _finish(job: Job, task: Task) -> Outcome:
    """Runs the task, and publishes what came of it."""
    started = time.monotonic()
    report = job.scrubbed(_attempt(job, task))
    number, job_id = job.launch.places.get(tuple(job.overrides), (0, None))
    outcome = Outcome(
        task=job.request.config.task,
        name=job.name,
        report=replace(report, run_id=job.run.id or report.run_id),
        settings=job.request.settings,
        conditions=job.conditions,
        number=number,
        seconds=time.monotonic() - started,
        job=job_id,
        params={key: redacted(value) for key, value in run_params(job.params).items()},
        patch=job.patch,
        directions=job.directions,
        loss=job.loss,
        overridden=job.request.overridden,
    )
    with endings.deferring():  # A signal must not leave half of the result files.
        outcome = task.publish(job, outcome)
    complaint = job.files.complaint()
    if complaint:
        messages.complain(complaint)
    if complaint and outcome.report.passed:
        outcome = replace(outcome, report=replace(outcome.report, verdict="error", error=complaint))
        job.run.set_tags({"verdict": "error", "error": complaint})
        job.run.attach_content(history.OUTCOME_FILE, outcome.to_json().encode())
    return outcome


def _attempt(job: Job, task: Task) -> Report:
    config = job.request.config
    try:
        task.start(job)
        with job.progress, job.native_log.collecting(), messages.plain_warnings():
            job.progress.begin(f"starting {config.backend}", None)
            framework.start_keras(config.backend)
            _select_device(job)
            report = task.run(job)
    except (Exception, SystemExit) as error:
        report = unrun(job.request, job.name, endings.describe(error)).report
    # A signal is never a verdict, whatever error a framework has made of it.
    endings.raise_if_interrupted()
    return report


def _select_device(job: Job) -> None:
    from mpexp.backend import select_device, versions

    job.device = select_device(job.request.config.device)
    for warning in job.device.warnings:
        messages.warn_once(warning)
    job.conditions = {"device": job.device.kind, "files": files_digest(job.request)}
    job.environment = {"device": job.device.name, **{f"version.{name}": text for name, text in versions().items()}}
    tags = {**job.environment, provenance.FILES: job.conditions["files"]}
    job.run.set_tags(tags)
    earlier = job.launch.repeats
    differences = provenance.differences(earlier, job.launch.tags | tags) if earlier is not None else []
    if differences:
        messages.warn_once(f"This differs from the run that it repeats: {'; '.join(differences)}.")


def unrun(request: Request, name: str, error: str) -> Outcome:
    """Gives the outcome of a job that could not run."""
    config = request.config
    report = Report("error", config.policy.name, config.seed, config.device, config.backend, error=error)
    recipe = config.policy.policy().recipe
    report = replace(report, recipe=recipe.to_dict() if recipe else None)
    return Outcome(config.task, name, report, request.settings, overridden=request.overridden)
