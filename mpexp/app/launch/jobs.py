"""Runs one job of any task, so that it leaves an outcome, its files and closed runs however it ends."""

import os
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mpexp.app.config.fingerprint import files_digest
from mpexp.app.config.request import Request, overrides_of, read_request, run_name, run_params, variant
from mpexp.app.launch import endings, framework
from mpexp.app.tasks import JOB_TASKS
from mpexp.app.tasks.job import Job, Launch, Task
from mpexp.report import Report
from mpexp.reports import messages
from mpexp.reports.messages import ProgressBar
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history
from mpexp.tracking.redaction import redacted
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
    task, overrides = JOB_TASKS[request.config.task], overrides_of(hydra)
    name = run_name(request, request.config.policy.name, variant(overrides, launch.swept))
    number, job_id = launch.places.get(tuple(overrides), (0, None))
    folder = Path(hydra.runtime.output_dir)
    bar = ProgressBar(name, animate=os.getpid() == launch.process, log_stages=not launch.sweep_id)
    tracker = Tracker(launch.store, launch.tags)
    status, job, started = "KILLED", None, time.monotonic()
    with endings.interruptible():
        try:
            given = None if launch.sweep_id else launch.store.given_run_id
            run_id = task.earlier_run(request, launch.sweep_id, folder) or given
            run = tracker.start(name, {}, {history.ROLE: request.config.task}, run_id)
            signals = endings.raise_if_interrupted, endings.deferring
            job = Job(request, launch, overrides, folder, tracker, run, bar, *signals, request.params)
            report = replace(_attempt(job, task), run_id=run.id)
            outcome = Outcome(request.config.task, run.name, report, request.settings, job.conditions, number)
            params = {key: redacted(value) for key, value in run_params(job.params).items()}
            outcome = replace(outcome, job=job_id, params=params, seconds=time.monotonic() - started)
            outcome = task.publish(job, outcome)
            status = "FAILED" if outcome.report.verdict == "error" else "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            if job:
                job.run.set_params(run_params(job.params))
            if unlogged := tracker.close(status):
                messages.warn(f"{unlogged}\nThe result files are in {folder}.")
    return outcome


def _attempt(job: Job, task: Task) -> Report:
    config = job.request.config
    try:
        clear_results(job.folder, task.result)
        job.save("config.yaml", redacted(yaml.safe_dump(job.request.resolved, sort_keys=False, allow_unicode=True)))
        job.tracker.flush()
        with job.progress, framework.quiet(job.folder / "backend.log"), messages.plain_warnings():
            job.progress.begin(f"starting {config.backend}", None)
            framework.start_keras(config.backend)
            _select_device(job)
            report = task.run(job)
    except (Exception, SystemExit) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, SystemExit) and frames[-1].f_globals["__name__"].startswith("submitit."):
            # The job is out of time or pre-empted, and submitit has queued it again.
            raise
        report = unrun(job.request, job.run.name, endings.describe(error)).report
    endings.raise_if_interrupted()
    return report


def _select_device(job: Job) -> None:
    from mpexp.backend import select_device, versions

    job.device = select_device(job.request.config.device)
    for warning in job.device.warnings:
        messages.warn_once(warning)
    job.conditions = {"device": job.device.kind, "files": files_digest(job.request)}
    job.environment = {"device": job.device.name, **{f"version.{name}": text for name, text in versions().items()}}
    job.run.set_tags(job.environment)


def clear_results(folder: Path, stem: str) -> None:
    """In a folder that is used again, an old pass must not outlive a job that stops before it writes its own result."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (f"{stem}.json", f"{stem}.md", f"{stem}.html", f"{stem}.png", "replay.npz", "junit.xml"):
        (folder / name).unlink(missing_ok=True)


def unrun(request: Request, name: str, error: str) -> Outcome:
    """The outcome of a job that could not run."""
    config = request.config
    report = Report("error", config.policy.name, config.seed, config.device, config.backend, error=error)
    return Outcome(config.task, name, report, request.settings)
