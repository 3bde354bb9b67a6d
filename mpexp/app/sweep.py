"""`--multirun`: one parent run, its jobs in two waves, and a summary built from the tracking store."""

import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from mpexp.app import failures
from mpexp.app.calibrate import publish_calibrations
from mpexp.app.compare import publish_summary
from mpexp.app.composer import Composer
from mpexp.app.job import Launch, clear_results, unrun
from mpexp.app.naming import run_params
from mpexp.app.plan import Plan, plan_sweep
from mpexp.app.runner import run_job
from mpexp.errors import MpexpError
from mpexp.reports import messages, terminal
from mpexp.sweeps.outcome import EXIT_STATUS, Outcome, worst
from mpexp.sweeps.summary import summarise
from mpexp.tracking import history
from mpexp.tracking.provenance import provenance
from mpexp.tracking.store import Store, open_store
from mpexp.tracking.tracker import TrackedRun, Tracker


def run_sweep(composer: Composer, sweep: DictConfig) -> int:
    plan = plan_sweep(composer, sweep)
    config = plan.jobs[0].request.config
    folder = Path(sweep.hydra.sweep.dir).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    clear_results(folder, "summary")
    store = open_store(config.tracking.uri, config.tracking.experiment)
    for note in store.notes:
        messages.warn(note)
    tags = provenance()
    tracker = Tracker(store, tags)
    status, parent = "KILLED", None
    try:
        parent = _start_parent(tracker, plan)
        if parent.id:
            tags = {**tags, history.PARENT: parent.id}
        launch = Launch(store, tags, parent.id or uuid.uuid4().hex, tuple(plan.swept), bool(plan.second))
        messages.say(f"Sweep {launch.sweep_id}: {len(plan.jobs)} jobs")
        waves = [[job.overrides for job in wave] for wave in (plan.first, plan.second)]
        outcomes = _collect(store, launch, plan, composer.launch(sweep, waves, partial(run_job, launch)))
        status = "FAILED"
        verdict = worst(outcome.report.verdict for outcome in outcomes)
        exit_status = EXIT_STATUS[verdict]
        if config.task == "audit":
            summary = summarise(outcomes, config.margin, run_id=parent.id)
            publish_summary(summary, config.strict, folder, parent)
            # The summary lets one run of a repeated seed stand for the others. The status does not.
            exit_status = 1 if verdict == "error" else summary.exit_status(config.strict)
        else:
            publish_calibrations(outcomes, folder, parent)
        status = "FAILED" if verdict == "error" else "FINISHED"
    finally:
        if parent and parent.id:
            history.end_children(store, parent.id, "KILLED")
        if unlogged := tracker.close(status):
            messages.warn(f"{unlogged}\nThe result files are in {folder}.")
        if status == "KILLED" and parent and parent.id and config.task == "audit":
            messages.say(f"To summarise the jobs that finished: mpexp task=compare 'compare.sweeps=[\"{parent.id}\"]'")
    messages.say_where(folder, "summary.html", store.how_to_view())
    return exit_status


def _start_parent(tracker: Tracker, plan: Plan) -> TrackedRun:
    first, *others = (job.request.params for job in plan.jobs)
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    swept = {f"swept.{key}": ",".join(values) for key, values in plan.swept.items()}
    subject = shared.get("operator") or shared.get("model")
    name = " ".join(filter(None, ["sweep", subject, " x ".join(plan.swept), f"({len(plan.jobs)} jobs)"]))
    return tracker.start(name, {**run_params(shared), **swept}, {history.ROLE: "sweep"})


def _collect(store: Store, launch: Launch, plan: Plan, results: list[Any]) -> list[Outcome]:
    """An outcome for every planned job: the store's, else the launcher's, else an error. None is ever dropped."""
    try:
        stored, _ = history.read_outcomes(store, plan.jobs[0].request.config.task, [launch.sweep_id or ""])
    except MpexpError as error:
        messages.warn(f"{error} The summary uses what the jobs returned.")
        stored = []
    by_number = {outcome.number: outcome for outcome in stored}
    outcomes = []
    for number, (job, result) in enumerate(zip(plan.jobs, results, strict=True)):
        if number in by_number:
            outcomes.append(by_number[number])
        elif isinstance(result, Outcome):
            outcomes.append(result)
        else:
            outcomes.append(replace(unrun(job.request, job.name, failures.describe_lost(result)), number=number))
            terminal.print_job(job.name, outcomes[-1].report)
    return outcomes
