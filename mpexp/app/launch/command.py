"""One command: a single job or a sweep."""

import shlex
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from mpexp.app.config.composer import Composer
from mpexp.app.config.effects import unread_by, warn_unused_keys
from mpexp.app.config.request import key_of, overrides_of, run_params
from mpexp.app.config.schema.root import Config
from mpexp.app.config.secrets import override_without_secrets
from mpexp.app.launch import endings, framework
from mpexp.app.launch.jobs import run_job, unrun
from mpexp.app.launch.planning import PlannedJob, SweepPlan, plan_sweep
from mpexp.app.launch.repeating import Command
from mpexp.app.launch.resuming import Earlier, find_earlier, in_own_folder, require_fixed_folder
from mpexp.app.tasks import JOB_TASKS
from mpexp.app.tasks.compare import compare
from mpexp.app.tasks.folder import owned, require_no_running_job, set_aside
from mpexp.app.tasks.job import Launch
from mpexp.app.tasks.origin import MULTIRUN_FILE, write_multirun_file
from mpexp.app.tasks.results import SUMMARY_FILES, ResultFiles, write
from mpexp.errors import MpexpError
from mpexp.reports import messages, wording
from mpexp.reports.audit.brief import job_verdict
from mpexp.reports.writers.terminal import print_verdict
from mpexp.sweeps.outcome import EXIT_STATUS, Outcome
from mpexp.sweeps.roster import NOT_FINISHED, ROSTER_FILE, Roster
from mpexp.tracking import history
from mpexp.tracking.store import Store, open_store
from mpexp.tracking.tracker import TrackedRun, Tracker

MOST_LISTED = 10


def run_single(command: Command, composer: Composer, composed: DictConfig) -> int:
    request = composer.preview(composed)
    config = request.config
    given = map(key_of, overrides_of(composed.hydra))
    warn_unused_keys(unread_by(config.task, sweep=False), given, (), request.written)
    folder = Path(composed.hydra.run.dir).absolute()
    if config.resume and config.task == "train":
        require_fixed_folder(composed.hydra, "run")
    store = _open_store(config)
    if config.task == "compare":
        return composer.run(composed, partial(compare, store))
    try:
        outcome = composer.run(composed, partial(run_job, command.launch(store)))
    except KeyboardInterrupt:
        if config.task == "train":
            _say_how_to_resume("run", folder)
        raise
    if outcome.report.verdict != "error":
        page = "training.html" if config.task == "train" else "report.html"
        if outcome.model and outcome.report.passed:
            messages.say(f"Model:   {wording.nearby(outcome.model)}")
        messages.say_where(folder, page, store.how_to_view_run(outcome.report.run_id))
    return EXIT_STATUS[outcome.report.verdict]


def run_sweep(command: Command, composer: Composer, sweep: DictConfig) -> int:
    if sweep.get("resume"):
        require_fixed_folder(sweep.hydra, "sweep")
    # Before any job is composed: each gets a copy of what `${now:...}` has resolved to so far.
    folder = Path(sweep.hydra.sweep.dir).absolute()
    plan = plan_sweep(composer, sweep, command.fixed)
    config = plan.jobs[0].request.config
    if config.task == "diagnose":
        raise MpexpError("task=diagnose replays one incident, so it cannot be swept. Leave out -m.")
    store = _open_store(config)
    with owned(folder):
        require_no_running_job(folder)
        return _sweep_in(folder, composer, sweep, plan, command.launch(store))


def _sweep_in(folder: Path, composer: Composer, sweep: DictConfig, plan: SweepPlan, launch: Launch) -> int:
    config, store = plan.jobs[0].request.config, launch.store
    earlier = find_earlier(plan, folder, store) if config.resume else Earlier(plan.jobs)
    set_aside(folder, SUMMARY_FILES if earlier.sweep_id else (*SUMMARY_FILES, ROSTER_FILE, MULTIRUN_FILE))
    write_multirun_file(folder, sweep)
    tracker = Tracker(store, launch.tags)
    status, roster = "KILLED", None
    try:
        parent = _start_parent(tracker, plan, earlier.sweep_id or store.given_run_id)
        if earlier.sweep_id and parent.id != earlier.sweep_id:
            messages.warn(f"The experiment no longer holds the sweep {earlier.sweep_id}, so every job runs again.")
            earlier = Earlier(earlier.jobs)
        roster = Roster(parent.id or uuid.uuid4().hex, config.task, tuple(job.entry for job in earlier.jobs))
        write(folder / ROSTER_FILE, roster.to_dict())
        parent.attach(folder / ROSTER_FILE)
        tracker.flush()
        tags = launch.tags | ({history.PARENT: parent.id} if parent.id else {})
        launch = replace(launch, tags=tags, sweep_id=roster.sweep_id, swept=tuple(plan.swept))
        outcomes = _run_jobs(composer, sweep, plan, earlier, launch)
        status = "FAILED"
        parent.set_params(_shared(outcome.params for outcome in outcomes if outcome.params))
        exit_status = JOB_TASKS[config.task].summarise(outcomes, config, ResultFiles(folder, parent))
        # The summary lets one run of a repeated seed stand for the others. The status does not.
        if any(outcome.report.verdict == "error" for outcome in outcomes):
            exit_status = EXIT_STATUS["error"]
        else:
            status = "FINISHED"
    finally:
        if roster:
            history.end_children(store, roster.sweep_id, "KILLED")
        unlogged = tracker.close(status)
        if unlogged:
            messages.warn(f"{unlogged}\nThe result files are in {folder}.")
        if roster and status == "KILLED":
            _say_missing(store, roster)
        if roster and status != "FINISHED":
            _say_how_to_resume("sweep", folder)
    messages.say_where(folder, "summary.html", store.how_to_view(parent.id, [one.report.run_id for one in outcomes]))
    return exit_status


def _open_store(config: Config) -> Store:
    with framework.loading_for_good("mlflow"):
        store = open_store(config.tracking.uri, config.tracking.experiment, create=config.task != "compare")
    for note in store.notes:
        messages.warn(note)
    return store


def _start_parent(tracker: Tracker, plan: SweepPlan, run_id: str | None) -> TrackedRun:
    """Starts the sweep's parent run.

    It gets the other params that its jobs share later, once they have shown which had an effect.
    """
    shared = _shared(job.request.params for job in plan.jobs)
    swept = {f"swept.{key}": ",".join(_shown(key, value) for value in values) for key, values in plan.swept.items()}
    subject = shared.get("operator") or shared.get("model")
    name = " ".join(filter(None, ["sweep", subject, " x ".join(plan.swept), f"({len(plan.jobs)} jobs)"]))
    return tracker.start(name, {"task": shared["task"], **swept}, {history.ROLE: "sweep"}, run_id)


def _shown(key: str, value: str) -> str:
    return override_without_secrets(f"{key}={value}").partition("=")[2]


def _shared(all_params: Iterable[dict[str, str]]) -> dict[str, str]:
    first, *others = [*all_params] or [{}]
    return run_params({key: value for key, value in first.items() if all(one.get(key) == value for one in others)})


def _run_jobs(
    composer: Composer, sweep: DictConfig, plan: SweepPlan, earlier: Earlier, launch: Launch
) -> list[Outcome]:
    """Runs the jobs, and gives an outcome for every planned job: the launcher's, else the store's, else an error.

    None is ever dropped.
    """
    numbers = {tuple(job.overrides): number for number, job in enumerate(earlier.jobs)}
    places = {
        tuple(overrides_of(job.request.composed.hydra)): (number, job.id) for number, job in enumerate(earlier.jobs)
    }
    waves = [[numbers[tuple(job.overrides)] for job in wave] for wave in (plan.first, plan.second)]
    waves = [[number for number in wave if earlier.jobs[number].id not in earlier.finished] for wave in waves]
    left = [number for wave in waves for number in wave]
    announcement = f"Sweep {launch.sweep_id}: {len(plan.jobs)} jobs"
    if earlier.sweep_id:
        announcement += f", of which {len(plan.jobs) - len(left)} finished before"
    messages.say(announcement)
    if earlier.sweep_id:
        history.end_children(launch.store, earlier.sweep_id, "KILLED")

    def overrides(number: int) -> tuple[str, ...]:
        job = earlier.jobs[number]
        return tuple(in_own_folder(job, number) if job.request.config.resume else job.overrides)

    jobs = [{overrides(number): earlier.jobs[number].request.composed for number in wave} for wave in waves]
    results = composer.launch(sweep, jobs, partial(run_job, replace(launch, places=places)))
    returned = dict(zip(left, results, strict=True))
    lost = [number for number, result in returned.items() if not isinstance(result, Outcome)]
    stored = {one.number: one for one in (_stored(launch, plan) if lost else ()) if one.finished not in earlier.seen}
    for number in lost:
        returned[number] = stored.get(number) or replace(_lost(earlier.jobs[number], returned[number]), number=number)
    return [returned.get(number) or earlier.finished[job.id] for number, job in enumerate(earlier.jobs)]


def _lost(job: PlannedJob, error: BaseException) -> Outcome:
    """Gives the outcome of a job that left none."""
    if isinstance(error, endings.JobInterruptedError):
        messages.warn(f"{job.name} has not finished. {error}")
        return unrun(job.request, job.name, NOT_FINISHED)
    outcome = unrun(job.request, job.name, job.request.concealed.scrubbed(endings.describe_lost(error)))
    print_verdict(job_verdict(job.name, outcome.report))
    return outcome


def _stored(launch: Launch, plan: SweepPlan) -> list[Outcome]:
    """Reads the sweep's outcomes from the store.

    One dead worker costs a launcher the results of jobs that did finish.
    """
    try:
        return history.read_outcomes(launch.store, plan.jobs[0].request.config.task, [launch.sweep_id or ""])[0]
    except MpexpError as error:
        messages.warn(f"{error} The summary uses what the jobs returned.")
        return []


def _say_missing(store: Store, roster: Roster) -> None:
    with suppress(MpexpError):
        names = [one.name for one in roster.missing(history.read_outcomes(store, roster.task, [roster.sweep_id])[0])]
        lines = [f"{len(names)} of {len(roster.jobs)} jobs are missing:", *names[:MOST_LISTED]]
        if len(names) > MOST_LISTED:
            lines.append(f"and {len(names) - MOST_LISTED} more")
        messages.say("\n  ".join(lines))


def _say_how_to_resume(kind: str, folder: Path) -> None:
    place = shlex.quote(f"hydra.{kind}.dir={wording.nearby(str(folder))}")
    messages.say(f"To go on, rerun the command with: {place} resume=true")
