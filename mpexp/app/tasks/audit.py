"""`task=audit` and `task=scan`: the configured model and data through the audit engine, and its result files."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpexp.app.config.effects import is_under
from mpexp.app.config.fingerprint import digest
from mpexp.app.config.keys import BASELINE_KEYS
from mpexp.app.config.request import key_of, run_name, run_params
from mpexp.app.tasks.compare import summarise_sweep
from mpexp.app.tasks.job import PATCH_FILE, REPORT_FILES, Job, Task, of_the_epoch, recording_at_once
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError
from mpexp.evidence import Run
from mpexp.report import Report
from mpexp.reports import messages
from mpexp.reports.audit.brief import report_suite
from mpexp.reports.audit.composer import audit_document
from mpexp.reports.document import Document
from mpexp.reports.writers.html import page
from mpexp.reports.writers.junit import junit
from mpexp.reports.writers.markdown import markdown
from mpexp.reports.writers.terminal import print_document
from mpexp.subject.reuse import load_run, save_run
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history
from mpexp.tracking.tracker import TrackedRun

if TYPE_CHECKING:
    from mpexp.app.tasks.parts import Parts
    from mpexp.subject.keras_subject import KerasSubject


def _audit(job: Job) -> Report:
    from mpexp.app.tasks import data, products
    from mpexp.app.tasks.parts import Parts
    from mpexp.auditing.procedure import run_audit

    request, config = job.request, job.request.config
    job.stage_runs["candidate"] = job.run
    dataset = data.load_dataset(job)
    parts = Parts(job, dataset)
    trainer = _subject(job, parts, dataset)
    parts.steps = len(trainer.schedule)
    prints = data.fingerprints(dataset, trainer.schedule.batches, trainer.feed.validation)
    complaint = data.unlike_others(job, prints)
    if complaint:
        raise DataError(complaint)
    baseline_id = None

    def obtain_baseline(train: Callable[[], Run]) -> Run:
        nonlocal baseline_id
        baseline, baseline_id = _baseline(job, train, prints)
        job.run.set_tags({"baseline_run_id": baseline_id})
        parts.warn_of_unlogged_metrics(baseline.epochs[-1])
        return baseline

    report = run_audit(
        trainer,
        config.policy.policy(),
        request.checks,
        config.repair,
        job,
        obtain_baseline,
        config.memory,
        search_seconds=config.search_seconds,
        serving=config.task == "scan",
    )
    job.run.log_metrics(report.metrics.get("candidate", {}))
    if report.evidence:
        job.save_dtypes([asdict(layer) for layer in report.evidence.dtypes])
    return replace(products.deliver(job, trainer, report), baseline_run_id=baseline_id)


def _subject(job: Job, parts: "Parts", dataset: Dataset) -> "KerasSubject":
    from mpexp.app.tasks import products, scripts
    from mpexp.subject.keras_subject import KerasSubject
    from mpexp.subject.scripted import ScriptSubject

    request, config = job.request, job.request.config
    trains = config.task == "audit"
    options: dict[str, Any] = {"trains": trains}
    options |= {"callbacks": parts.callbacks} if trains else {"method": config.scan.method}
    if job.script:
        parts.settle(job.script.first.model)
        data_of = partial(scripts.data_of, request)
        return ScriptSubject(job.script, parts.model, data_of, config.training(), job.device, **options)
    reuse = partial(job.launch.compiled.runners, digest(request.section(*BASELINE_KEYS, "scan"), job.conditions))
    program = products.function_program(request)
    return KerasSubject(parts.model, dataset, config.training(), job.device, reuse, program=program, **options)


def _baseline(job: Job, train: Callable[[], Run], prints: dict[str, str]) -> tuple[Run, str | None]:
    """Gives the float32 run and its id: another job's if one has finished exactly this, else trained here."""
    from mpexp.app.tasks.data import log_data

    request, sweep_id = job.request, job.launch.sweep_id
    key = digest(sweep_id, request.section(*BASELINE_KEYS, "seed"), job.conditions, job.environment, prints)
    is_float32 = request.config.policy.name == "float32"
    if sweep_id:
        with tempfile.TemporaryDirectory() as folder:
            found = history.fetch_baseline(job.launch.store, key, Path(folder))
            if found:
                baseline = load_run(found[1])
                if is_float32:
                    _log_steps(job.run, baseline)
                return baseline, found[0]
    run = job.stage_runs["baseline"] = job.run if is_float32 else _start_baseline_run(job)
    if not is_float32:
        log_data(job, run, prints)
    baseline = train()
    if sweep_id:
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
    """Logs a finished training's steps and epochs to `run`.

    This serves a float32 job that trains nothing, because it differs from another only in, say, its checks.
    """
    from mpexp.backend.protocol import StepGradients
    from mpexp.monitor import step_metrics

    skipped = np.cumsum(training.skipped)
    for step, loss in enumerate(training.losses):
        gradients = StepGradients(training.gradient_norms[step], training.loss_scales[step], training.skipped[step])
        run.log_metrics({"loss": loss, **step_metrics(gradients, training.weight_names, skipped[step])}, step)
    for number, logs in enumerate(training.epochs, 1):
        run.log_metrics(of_the_epoch({"epoch": number, **logs}), number * training.steps_per_epoch - 1)


def _start_baseline_run(job: Job) -> TrackedRun:
    request = job.request
    overrides = [one for one in job.variant if key_of(one).partition(".")[0] in BASELINE_KEYS]
    params = run_params(
        {key: value for key, value in job.params.items() if is_under(key, (*BASELINE_KEYS, "seed", "experiment"))}
    )
    tags = {history.ROLE: "baseline", **job.environment, **job.launch.colour_tags("float32")}
    name = run_name(request, "float32", overrides, job.launch.swept)
    run = job.tracker.start(name, {**params, "policy": "float32"}, tags)
    job.attach_setup(run)
    return run


def _publish(job: Job, outcome: Outcome) -> Outcome:
    evidence, report = outcome.report.evidence, replace(outcome.report, evidence=None, safe=None)
    if evidence:
        outcome = replace(outcome, report=report).with_evidence(evidence)
    document = audit_document(report, outcome.name, outcome.traces)
    job.announce(outcome, partial(print_document, document, job.request.config.verbose))
    for line in job.closing_lines if job.launch.sweep_id is None else ():
        messages.say(line)
    job.save(history.OUTCOME_FILE, outcome.to_json())
    job.save("junit.xml", junit(report_suite(report, name=outcome.name, seconds=outcome.seconds)))
    save_report(job, report, document, drawn=bool(evidence) and job.gets_page(report))
    return outcome


def save_report(job: Job, report: Report, document: Document, *, drawn: bool) -> None:
    job.save("report.json", report.to_dict())
    job.save("report.md", markdown(document))
    if drawn:
        job.save("report.html", page(document))


TASK = Task(recording_at_once(*REPORT_FILES, PATCH_FILE, history.BASELINE_FILE), _audit, _publish, summarise_sweep)
