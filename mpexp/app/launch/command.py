"""One command: a single job, or a sweep whose jobs are all checked first and train each baseline once."""

import uuid
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from mpexp.app.config.composer import Composer
from mpexp.app.config.fingerprint import digest
from mpexp.app.config.request import BASELINE_KEYS, Request, key_of, read_request, run_name, run_params, variant
from mpexp.app.config.schema.root import Config
from mpexp.app.launch import endings, framework
from mpexp.app.launch.jobs import clear_results, run_job, unrun
from mpexp.app.tasks import JOB_TASKS
from mpexp.app.tasks.compare import compare
from mpexp.app.tasks.job import Launch
from mpexp.errors import MpexpError
from mpexp.reports import messages, terminal
from mpexp.sweeps.outcome import EXIT_STATUS, Outcome
from mpexp.tracking import history
from mpexp.tracking.store import Store, open_store
from mpexp.tracking.tracker import TrackedRun, Tracker, provenance

OF_THE_WHOLE_SWEEP = ("task", "tracking", "margin", "strict", "compare")


@dataclass(frozen=True)
class PlannedJob:
    name: str
    overrides: list[str]
    request: Request


@dataclass(frozen=True)
class SweepPlan:
    first: list[PlannedJob]
    """One job for each baseline, which trains it: the float32 job where there is one."""
    second: list[PlannedJob]
    swept: dict[str, list[str]]
    """The values of each key that takes several."""

    @property
    def jobs(self) -> list[PlannedJob]:
        return self.first + self.second


def plan_sweep(composer: Composer, sweep: DictConfig) -> SweepPlan:
    grid = composer.expand(sweep)
    if not grid:
        raise MpexpError("The sweep has no jobs: one of its ranges or globs is empty.")
    columns = [list(dict.fromkeys(column)) for column in zip(*grid, strict=True)]
    swept = {key_of(column[0]): [one.partition("=")[2] for one in column] for column in columns if len(column) > 1}
    jobs = []
    for overrides in map(list, dict.fromkeys(map(tuple, grid))):
        composed = composer.compose_job(sweep, overrides)
        composer.refuse_shadowed(composed)
        request = read_request(composed, composed.hydra.runtime.choices)
        name = run_name(request, request.config.policy.name, variant(overrides, tuple(swept)))
        jobs.append(PlannedJob(name, overrides, request))
    _require_one_sweep([job.request for job in jobs], sweep.hydra.launcher._target_)
    if jobs[0].request.config.task != "audit":
        return SweepPlan(jobs, [], swept)
    trainers: dict[str, PlannedJob] = {}
    for job in sorted(jobs, key=lambda job: job.request.config.policy.name != "float32"):
        trainers.setdefault(digest(job.request.section(*BASELINE_KEYS, "seed")), job)
    first = set(map(id, trainers.values()))
    return SweepPlan(
        _in_order([job for job in jobs if id(job) in first]),
        _in_order([job for job in jobs if id(job) not in first]),
        swept,
    )


def _in_order(jobs: list[PlannedJob]) -> list[PlannedJob]:
    """The seeds of one comparison side by side, so that they can share what was compiled."""
    keys = [digest(job.request.settings) for job in jobs]
    return [jobs[index] for index in sorted(range(len(jobs)), key=lambda index: keys.index(keys[index]))]


def _require_one_sweep(requests: list[Request], launcher: str) -> None:
    def varies(key: str) -> bool:
        return any(request.resolved[key] != requests[0].resolved[key] for request in requests)

    for key in filter(varies, OF_THE_WHOLE_SWEEP):
        raise MpexpError(f"{key} belongs to the sweep as a whole, so it cannot be swept. Give it one value.")
    if requests[0].config.task == "compare":
        raise MpexpError("task=compare reads stored runs and has nothing to sweep. Leave out -m.")
    # Only submitit gives every job a new process.
    if varies("backend") and "submitit" not in launcher:
        raise MpexpError(
            "backend cannot be swept in one process, because Keras keeps the backend it starts with. Run one command "
            "for each backend and then task=compare, or use a submitit launcher."
        )


def run_single(composer: Composer, composed: DictConfig) -> int:
    composer.refuse_shadowed(composed)
    config = read_request(composed, composed.hydra.runtime.choices).config
    folder = Path(composed.hydra.run.dir).absolute()
    clear_results(folder, "summary" if config.task == "compare" else JOB_TASKS[config.task].result)
    store = _open_store(config)
    if config.task == "compare":
        return composer.run(composed, partial(compare, store))
    report = composer.run(composed, partial(run_job, Launch(store, provenance()))).report
    if report.verdict != "error":
        messages.say_where(folder, "report.html", store.how_to_view())
    return EXIT_STATUS[report.verdict]


def run_sweep(composer: Composer, sweep: DictConfig) -> int:
    plan = plan_sweep(composer, sweep)
    config = plan.jobs[0].request.config
    folder = Path(sweep.hydra.sweep.dir).absolute()
    clear_results(folder, "summary")
    store = _open_store(config)
    tags = provenance()
    tracker = Tracker(store, tags)
    status, parent = "KILLED", None
    try:
        parent = _start_parent(tracker, plan)
        if parent.id:
            tags = {**tags, history.PARENT: parent.id}
        launch = Launch(store, tags, parent.id or uuid.uuid4().hex, tuple(plan.swept), bool(plan.second))
        messages.say(f"Sweep {launch.sweep_id}: {len(plan.jobs)} jobs")
        waves = [{tuple(job.overrides): job.request.composed for job in wave} for wave in (plan.first, plan.second)]
        outcomes = _collect(store, launch, plan, composer.launch(sweep, waves, partial(run_job, launch)))
        status = "FAILED"
        exit_status = JOB_TASKS[config.task].summarise(outcomes, config, folder, parent)
        # The summary lets one run of a repeated seed stand for the others. The status does not.
        if any(outcome.report.verdict == "error" for outcome in outcomes):
            exit_status = EXIT_STATUS["error"]
        else:
            status = "FINISHED"
    finally:
        if parent and parent.id:
            history.end_children(store, parent.id, "KILLED")
        if unlogged := tracker.close(status):
            messages.warn(f"{unlogged}\nThe result files are in {folder}.")
        if status == "KILLED" and parent and parent.id and config.task == "audit":
            messages.say(f"To summarise the jobs that finished: mpexp task=compare 'compare.sweeps=[\"{parent.id}\"]'")
    messages.say_where(folder, "summary.html", store.how_to_view())
    return exit_status


def _open_store(config: Config) -> Store:
    with framework.loading_for_good("mlflow"):
        store = open_store(config.tracking.uri, config.tracking.experiment, create=config.task != "compare")
    for note in store.notes:
        messages.warn(note)
    return store


def _start_parent(tracker: Tracker, plan: SweepPlan) -> TrackedRun:
    first, *others = (job.request.params for job in plan.jobs)
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    swept = {f"swept.{key}": ",".join(values) for key, values in plan.swept.items()}
    subject = shared.get("operator") or shared.get("model")
    name = " ".join(filter(None, ["sweep", subject, " x ".join(plan.swept), f"({len(plan.jobs)} jobs)"]))
    return tracker.start(name, {**run_params(shared), **swept}, {history.ROLE: "sweep"})


def _collect(store: Store, launch: Launch, plan: SweepPlan, results: list[Any]) -> list[Outcome]:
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
            outcomes.append(replace(unrun(job.request, job.name, endings.describe_lost(result)), number=number))
            terminal.print_job(job.name, outcomes[-1].report)
    return outcomes
