"""`task=train`: one training under the policy, its checkpoints and its model."""

import shlex
from dataclasses import replace
from functools import partial

from mpexp.app.tasks.compare import summarise_sweep
from mpexp.app.tasks.job import Job, Task, of_the_epoch
from mpexp.app.tasks.training.continuation import EVERYTHING, Beginning, find_start, holds_a_training
from mpexp.app.tasks.training.record import PAGE_FILE, RECORD_FILE, Record
from mpexp.errors import CannotResumeError
from mpexp.report import Report
from mpexp.reports import messages, wording
from mpexp.reports.audit.brief import report_suite
from mpexp.reports.audit.composer import training_document
from mpexp.reports.audit.repair import rerun_arguments
from mpexp.reports.document import Document
from mpexp.reports.traces import training_curves
from mpexp.reports.writers.html import page
from mpexp.reports.writers.junit import junit
from mpexp.reports.writers.terminal import print_document
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history


def _start(job: Job) -> None:
    """Starts recording, unless the folder holds an earlier training.

    In such a folder, nothing is recorded until every reason to refuse is past.
    """
    if holds_a_training(job.folder):
        find_start(job.request, job.launch.sweep_id, job.folder)  # It refuses what it can before Keras starts.
    else:
        job.start_recording(EVERYTHING)


def _train(job: Job) -> Report:
    from mpexp.app.tasks.training.attempt import Attempt

    start = find_start(job.request, job.launch.sweep_id, job.folder)
    if isinstance(start, Beginning):
        reason = start.reason
    else:
        try:
            return Attempt(job, start).run()
        except CannotResumeError as error:
            # After such an edit the sweep's finished jobs run again too.
            if not (job.launch.sweep_id and start.is_edited):
                raise
            reason = error.reason
    if reason:
        tell = messages.warn if job.launch.sweep_id else messages.say
        tell(f"{reason} So {job.name} starts from the beginning.")
    return Attempt(job, None).run()


def _publish(job: Job, outcome: Outcome) -> Outcome:
    report = outcome.report
    record = replace(job.training.get("record") or Record(report, []), report=report)
    outcome = replace(outcome, model=record.model and str((job.folder / record.model).absolute()))
    logs = {step: dict(values) for step, values in job.training.get("drawn", {}).items()}
    outcome = replace(
        outcome, curves=training_curves({step: one["loss"] for step, one in logs.items() if "loss" in one})
    )
    for epoch in record.epochs if logs else ():
        logs.setdefault(int(epoch["step"]), {}).update(of_the_epoch(epoch))
    document = training_document(report, outcome.name, len(record.epochs), logs)
    job.announce(outcome, partial(_print, job, record, document))
    job.save(history.OUTCOME_FILE, outcome.to_json())
    job.save("junit.xml", junit(report_suite(report, name=outcome.name, seconds=outcome.seconds)))
    if logs and not report.error and job.gets_page(report):
        job.save(PAGE_FILE, page(document))
    # Last of the results, so that a folder that has it has the others.
    job.save(RECORD_FILE, record.to_dict())
    for name in filter(None, {record.model, record.last_good}):
        job.run.attach(job.folder / name)
    if report.passed and record.model and record.model.endswith(".keras"):
        step = int(record.epochs[-1]["step"]) if record.epochs else 0
        job.run.log_model(job.folder / record.model, step, job.request.config.backend)
    return outcome


def _print(job: Job, record: Record, document: Document) -> None:
    report, folder = record.report, wording.nearby(str(job.folder))
    print_document(document, job.request.config.verbose)
    if record.last_good:
        messages.say(f"The last good weights are in {folder}/{record.last_good}.")
    if report.repair and report.repair.override:
        place = shlex.quote(f"hydra.run.dir={folder}")
        repair = rerun_arguments(report, report.repair)
        messages.say(f"To go on with the repair, rerun the command with: {repair} {place} resume=true")


TASK = Task(_start, _train, _publish, summarise_sweep)
