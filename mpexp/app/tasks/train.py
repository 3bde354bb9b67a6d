"""`task=train`: one training under the policy, its checkpoints and its model."""

import itertools
import os
import shlex
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mpexp.app.config.fingerprint import files_digest
from mpexp.app.config.request import Request
from mpexp.app.tasks.audit import save_report
from mpexp.app.tasks.compare import summarise_sweep
from mpexp.app.tasks.job import Job, Task, log_epoch
from mpexp.errors import DataError, MpexpError
from mpexp.report import INCIDENT, SCHEMA_VERSION, Finding, Report, failed_checks
from mpexp.reports import messages, terminal, wording
from mpexp.reports.junit import report_junit
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history
from mpexp.training.checkpoints import CHECKPOINT_FILE, Checkpoint
from mpexp.watching.incident import Incident

KEPT = (CHECKPOINT_FILE, "model.keras", "model.weights.h5", "report.json", "report.md", "report.html")
LOGGED_STEPS = 2000
"""About this many of a run's steps go to MLflow, and the last of each epoch."""
UNCOUNTED_STRIDE = 10
"""One in this many, while the run's length is unknown."""


def _train(job: Job) -> Report:
    from mpexp.app.tasks import data
    from mpexp.app.tasks.parts import Parts
    from mpexp.training import fitting, saving
    from mpexp.training.batches import is_stream
    from mpexp.training.resuming import Keeping

    config, policy = job.request.config, job.request.config.policy.policy()
    earlier = _checkpoint(job.request, job.launch.sweep_id, job.folder, arrays=True)
    with fitting.isolated(job.device), ExitStack() as distribution:
        dataset = data.load_dataset(job)
        fit, parts = fitting.Fitting(dataset, config.training(), config.train.shuffle), Parts(job, dataset)
        prints = data.fingerprints(dataset, [fit.train.first], [fit.validation.first] if fit.validation else [])
        owner = {**_owner(job.request, job.launch.sweep_id), "run_id": job.run.id, "data": prints}
        complaint = data.unlike_others(job, prints)
        if earlier and earlier.owner["data"] != prints:
            complaint = f"The data differs from that of the checkpoint in {job.folder}. {data.SEED_IT}"
        if complaint and not (is_stream(dataset.train) or is_stream(dataset.validation)):
            raise DataError(complaint)
        if complaint:  # The first batch of a stream may differ by its order or its augmentation alone.
            messages.warn(complaint)
        job.begin("building", None)
        parts.steps = fit.steps
        if config.train.distribute:
            devices = distribution.enter_context(fit.on_every_device(job.device))
            job.run.set_tags({"devices": str(devices)})
            if devices == 1:
                messages.warn_once("train.distribute has no effect: there is only one device.")
        model = fit.build(parts.model, policy)
        _make_way(job, earlier, owner)
        seconds, exact = config.checkpoint.seconds, config.checkpoint.exact
        keeping = Keeping(job.folder / CHECKPOINT_FILE, owner, seconds, job.stop_if_interrupted, earlier, exact)
        log = _Log(job, fit.steps)
        # A killed job may not have sent its last epochs. The run drops those that it has.
        for logs in earlier.callbacks[-1]["epochs"] if earlier else ():
            log.send(int(logs["step"]), logs)
        job.begin("training", fit.steps)
        monitor, callbacks = parts.monitor_and_callbacks()
        with job.deferring_interrupts():
            fitted = fit.fit(model, monitor, callbacks, keeping, log)
        job.run.log_metrics(fitted.metrics)
        parts.warn_of_unlogged_metrics(fitted.metrics)
        job.training = {"epochs": fitted.epochs, "drawn": log.drawn}
        job.save("dtypes.json", saving.dtypes_of(model))
        passed = all(finding.status == "pass" for finding in fitted.findings)
        if passed:
            job.begin("saving", None)
            file, caution = saving.save_model(model, policy, job.folder)
            job.run.attach(file)
            job.training["model"] = str(file.absolute())
            if caution:
                messages.warn(caution)
    where = job.device.name, config.backend, fitted.execution
    metrics = {"candidate": fitted.metrics}
    report = Report("pass" if passed else "fail", policy.name, config.seed, *where, metrics, fitted.findings)
    folder = monitor.incident
    if folder is None and monitor.suspect and monitor.incident_dir:
        messages.say(f"A value was not finite at step {monitor.suspect.step:,}. Replaying it, to see if that did harm.")
        folder = monitor.suspect.save(monitor.incident_dir)
    if folder is None:
        return report
    job.training["incident"] = folder
    job.run.set_tags({"incident": str(folder)})
    diagnosis = _diagnosis(job, report, parts.model, folder)
    if folder != monitor.incident and not diagnosis.error and set(failed_checks(diagnosis.findings)) <= {INCIDENT}:
        shutil.rmtree(job.training.pop("incident"))
        job.run.set_tags({"incident": ""})
        return report
    findings = tuple(replace(one, message=one.message.removesuffix(f" {fitting.AUDIT_IT}")) for one in report.findings)
    return _with_diagnosis(job, replace(report, findings=findings), diagnosis)


def _diagnosis(job: Job, report: Report, build: Callable[[], Any], folder: Path) -> Report:
    from mpexp.auditing.incidents import diagnose_incident

    try:
        return diagnose_incident(build, Incident.load(folder), job.device, True, job)
    except Exception as error:
        again = f"To try again, rerun the command with task=diagnose {shlex.quote(f'incident={folder}')}."
        return replace(report, verdict="error", error=f"The diagnosis did not run: {error} {again}")


def _with_diagnosis(job: Job, report: Report, diagnosis: Report) -> Report:
    """A failed training stays so. One that stayed finite fails if a layer is shown to have computed wrongly."""
    outcome = Outcome("diagnose", job.run.name, replace(diagnosis, evidence=None), {})
    evidence = diagnosis.evidence
    save_report(job, outcome.with_evidence(evidence) if evidence else outcome, drawn=bool(evidence))
    told = Finding(INCIDENT, "fail", diagnosis.error) if diagnosis.error else diagnosis.findings[0]
    if report.passed and "layer_error" not in failed_checks(diagnosis.findings):
        return replace(report, findings=(*report.findings, replace(told, status="warn")))
    findings = *report.findings, told
    return replace(report, verdict="fail", findings=findings, culprits=diagnosis.culprits, repair=diagnosis.repair)


class _Log:
    """An `Observer` that leaves interrupts to the checkpointer, so that they land between two steps."""

    def __init__(self, job: Job, steps: int | None) -> None:
        self._job, self.begin = job, job.begin
        self._stride = max(steps // LOGGED_STEPS, 1) if steps else UNCOUNTED_STRIDE
        self._logged = -self._stride
        self._unlogged: tuple[dict[str, float], int] | None = None
        self.drawn: dict[int, dict[str, float]] = {}
        """By step."""

    def step(self, index: int, metrics: dict[str, float]) -> None:
        if self._unlogged and "headroom" in metrics:  # A dip between two logged steps must show.
            metrics = metrics | {"headroom": min(metrics["headroom"], self._unlogged[0]["headroom"])}
        self._unlogged = metrics, index
        if index >= self._logged + self._stride:
            self._send_step()
        self._job.progress.step(index, metrics)
        self._job.tracker.tick()

    def epoch(self, step: int, metrics: dict[str, float]) -> None:
        self._send_step()
        self.send(step, metrics)
        if self._job.launch.sweep_id is None:
            epochs = self._job.request.config.train.epochs
            messages.say(f"Epoch {metrics['epoch']}/{epochs}: {wording.logs_line(metrics)}")

    def send(self, step: int, metrics: dict[str, float]) -> None:
        log_epoch(self._job.run, step, metrics)
        self.drawn.setdefault(step, _drawn(metrics))

    def _send_step(self) -> None:
        if self._unlogged:
            self._job.run.log_metrics(*self._unlogged)
            self.drawn[self._unlogged[1]] = _drawn(self._unlogged[0])
            self._logged, self._unlogged = self._unlogged[1], None


def _drawn(metrics: dict[str, float]) -> dict[str, float]:
    return {name: metrics[name] for name in ("loss", "headroom") if name in metrics}


def _owner(request: Request, sweep_id: str | None) -> dict[str, Any]:
    return {"params": request.identity, "files": files_digest(request), "sweep_id": sweep_id}


def _checkpoint(request: Request, sweep_id: str | None, folder: Path, *, arrays: bool) -> Checkpoint | None:
    """The one to go on from. In a sweep that is the job's own, also when a scheduler has queued it again."""
    path, owner = folder / CHECKPOINT_FILE, _owner(request, sweep_id)
    if not path.exists() or not (request.config.resume or sweep_id):
        return None
    if sweep_id:
        with suppress(MpexpError):
            if owner.items() <= Checkpoint.load(path, arrays=False).owner.items():
                return Checkpoint.load(path, arrays=arrays)
        return None
    checkpoint = Checkpoint.load(path, arrays=arrays)
    then, now = checkpoint.owner["params"], owner["params"]
    for key in sorted({key for key, _ in then.items() ^ now.items()} - {"train.epochs", "device"}):
        raise MpexpError(
            f"The checkpoint in {folder} is of a training with {key}={then.get(key, 'its default')}, and this one has "
            f"{key}={now.get(key, 'its default')}. Resume with the same settings, or choose another hydra.run.dir."
        )
    if checkpoint.epoch >= request.config.train.epochs:
        raise MpexpError(f"The checkpoint in {folder} is of epoch {checkpoint.epoch + 1}. Raise train.epochs.")
    return checkpoint


def _earlier_run(request: Request, sweep_id: str | None, folder: Path) -> str | None:
    checkpoint = _checkpoint(request, sweep_id, folder, arrays=False)
    return checkpoint.owner["run_id"] if checkpoint else None


def _make_way(job: Job, earlier: Checkpoint | None, owner: dict[str, Any]) -> None:
    """An older training's files must neither pass for this one's nor be lost."""
    if earlier:
        place = "after" if earlier.batch is None else f"after batch {earlier.batch + 1:,} of"
        messages.say(f"{job.run.name}: resuming {place} epoch {earlier.epoch + 1}")
        job.run.set_tags({"error": ""})  # Of the attempt before.
        if earlier.owner["files"] != owner["files"]:
            messages.warn("The files that the model or the dataset names have changed since the checkpoint.")
    elif job.request.config.resume and job.launch.sweep_id is None:
        messages.say(f"There is no checkpoint in {job.folder}, so the training starts from the beginning.")
    older = [file for name in KEPT[bool(earlier) :] if (file := job.folder / name).exists()]
    if older:
        aside = next(path for count in itertools.count(1) if not (path := job.folder / f"previous-{count}").exists())
        aside.mkdir()
        for file in older:
            file.rename(aside / file.name)
        messages.say(f"Moved the earlier {' and '.join(file.name for file in older)} to {aside}")


def _publish(job: Job, outcome: Outcome) -> Outcome:
    report, epochs = outcome.report, job.training.get("epochs", [])
    outcome = replace(outcome, model=job.training.get("model"))
    job.announce(outcome, partial(terminal.print_training, report, len(epochs)))
    shared = (
        "verdict",
        "policy",
        "seed",
        "device",
        "backend",
        "execution",
        "findings",
        "culprits",
        "repair",
        "error",
        "run_id",
    )
    content = {name: value for name, value in report.to_dict().items() if name in shared}
    own = {
        "metrics": report.metrics.get("candidate", {}),
        "epochs": epochs,
        "model": outcome.model and Path(outcome.model).name,
        "incident": (incident := job.training.get("incident")) and os.path.relpath(incident, job.folder),
    }
    job.save("training.json", {"schema_version": SCHEMA_VERSION, **content, **own})
    job.save(history.OUTCOME_FILE, outcome.to_json())
    job.save("junit.xml", report_junit(report, name=outcome.name, seconds=outcome.seconds))
    if job.training.get("drawn") and not report.error and job.gets_page(report):
        from mpexp.reports.html import training_html

        job.save("training.html", training_html(outcome.name, report, job.training["drawn"]))
    return outcome


TASK = Task("training", _train, _publish, summarise_sweep, _earlier_run)
