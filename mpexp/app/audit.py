"""`task=audit`: the configured model and data through the audit engine, logged as it trains."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from mpexp.app import interrupts
from mpexp.app.fingerprint import digest
from mpexp.app.job import Job
from mpexp.app.naming import key_of, run_name, run_params
from mpexp.app.request import BASELINE_KEYS
from mpexp.auditing import Auditor
from mpexp.backend.observed import StepGradients
from mpexp.evidence import Run
from mpexp.monitor import step_metrics
from mpexp.report import Report
from mpexp.settings import Training
from mpexp.tracking import history
from mpexp.tracking.tracker import TrackedRun
from mpexp.training.runfile import load_run, save_run


class LiveLog:
    """Sends the engine's progress to the bar, and each training's steps to its run."""

    def __init__(self, job: Job) -> None:
        self.runs = {"candidate": job.run}
        self._job = job
        self._run: TrackedRun | None = None

    def begin(self, stage: str, steps: int | None) -> None:
        interrupts.raise_if_interrupted()
        self._run = self.runs.get(stage)
        self._job.progress.begin(stage, steps)
        self._job.tracker.tick()

    def step(self, index: int, metrics: dict[str, float]) -> None:
        interrupts.raise_if_interrupted()
        if self._run:
            self._run.log_metrics(metrics, index)
        self._job.progress.advance(f"loss {metrics['loss']:.4g}")
        self._job.tracker.tick()


def audit(job: Job) -> Report:
    request, config = job.request, job.request.config
    log = LiveLog(job)
    log.begin("loading data", None)
    dataset = request.call("dataset")
    # Only mpexp's own models are known to be the same computation whatever the seed.
    built_in = request.params["model._target_"].startswith("mpexp.") and "model.source" not in request.params
    auditor = Auditor(
        lambda: request.call("model", dataset, request.call("optimizer")),
        dataset,
        Training(config.seed, config.train.epochs, config.train.batch_size, config.train.execution),
        device=job.device,
        observer=log,
        reuse_key=digest(request.section(*BASELINE_KEYS), job.conditions) if built_in else None,
    )
    policy = config.policy.policy()
    auditor.check_pins(policy)
    baseline, baseline_id = _baseline(job, auditor, log)
    job.run.set_tags({"baseline_run_id": baseline_id})
    report = auditor.audit(policy, baseline, checks=list(request.checks), repair=config.repair)
    job.run.log_metrics(report.metrics.get("candidate", {}))
    if report.evidence:
        job.save("dtypes.json", [asdict(layer) for layer in report.evidence.dtypes])
    return replace(report, baseline_run_id=baseline_id)


def _baseline(job: Job, auditor: Auditor, log: LiveLog) -> tuple[Run, str | None]:
    """The float32 run and its id: another job's if one has finished exactly this, else trained here."""
    request = job.request
    key = digest(job.launch.sweep_id, request.section(*BASELINE_KEYS, "seed"), job.conditions, job.environment)
    is_float32 = request.config.policy.name == "float32"
    if job.launch.shares_baselines:
        with tempfile.TemporaryDirectory() as folder:
            if found := history.fetch_baseline(job.launch.store, key, Path(folder)):
                baseline = load_run(found[1])
                if is_float32:
                    _log_steps(job.run, baseline)
                return baseline, found[0]
    run = log.runs["baseline"] = job.run if is_float32 else _start_baseline_run(job)
    baseline = auditor.train_baseline()
    if job.launch.shares_baselines:
        save_run(baseline, job.folder / history.BASELINE_FILE)
        run.attach(job.folder / history.BASELINE_FILE)
        run.set_tags({history.BASELINE_KEY: key})
    if not is_float32:
        run.log_metrics(baseline.metrics)
        run.set_tags({"execution": baseline.execution, "candidate_run_id": job.run.id})
        run.end("FINISHED")
        job.tracker.flush()
    return baseline, run.id


def _log_steps(run: TrackedRun, training: Run) -> None:
    """For a float32 job that trains nothing, because it differs from another only in, say, its checks."""
    skipped = np.cumsum(training.skipped)
    for step, loss in enumerate(training.losses):
        gradients = StepGradients(training.gradient_norms[step], training.loss_scales[step], training.skipped[step])
        run.log_metrics({"loss": loss, **step_metrics(gradients, training.weight_names, skipped[step])}, step)


def _start_baseline_run(job: Job) -> TrackedRun:
    request = job.request
    overrides = [one for one in job.variant if key_of(one).partition(".")[0] in BASELINE_KEYS]
    params = run_params(request.section(*BASELINE_KEYS, "seed", "experiment"))
    tags = {history.ROLE: "baseline", **job.environment}
    run = job.tracker.start(run_name(request, "float32", overrides), {**params, "policy": "float32"}, tags)
    run.attach(job.folder / "config.yaml")
    return run
