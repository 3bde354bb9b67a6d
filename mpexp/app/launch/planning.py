"""The jobs of a sweep: all checked first, and in an order that trains each baseline once."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from omegaconf import DictConfig

from mpexp.app.config.composer import Composer
from mpexp.app.config.effects import unread_by, warn_unused_keys
from mpexp.app.config.fingerprint import digest
from mpexp.app.config.keys import BASELINE_KEYS, keys_of_the_command
from mpexp.app.config.request import Request, job_name, key_of, variant
from mpexp.app.launch.scripts import settings_of_the_script
from mpexp.errors import MpexpError
from mpexp.sweeps.roster import Entry


@dataclass(frozen=True)
class PlannedJob:
    name: str
    overrides: list[str]
    request: Request
    id: str
    """What tells it from the other jobs of its sweep. A resumed job keeps the one that it began with."""

    @property
    def entry(self) -> Entry:
        request = self.request
        config = request.config
        return Entry(
            self.id, self.name, config.policy.name, config.seed, request.settings, request.overridden, config.repair
        )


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


def plan_sweep(composer: Composer, sweep: DictConfig, fixed: Sequence[str] = ()) -> SweepPlan:
    """A script does not change the `fixed` keys."""
    grid = composer.expand(sweep)
    if not grid:
        raise MpexpError("The sweep has no jobs: one of its ranges or globs is empty.")
    columns = [list(dict.fromkeys(column)) for column in zip(*grid, strict=True)]
    swept = {key_of(column[0]): [one.partition("=")[2] for one in column] for column in columns if len(column) > 1}
    jobs = []
    for overrides in map(list, dict.fromkeys(map(tuple, grid))):
        request = composer.preview(composer.compose_job(sweep, overrides))
        further = settings_of_the_script(request, [*overrides, *fixed], is_sweep=True)
        if further:
            overrides = [*overrides, *further]
            request = composer.preview(composer.compose_job(sweep, overrides))
        name = job_name(request, request.config.policy.name, variant(overrides, tuple(swept)))
        jobs.append(PlannedJob(name, overrides, request, digest(request.identity)))
    _require_one_sweep([job.request for job in jobs], sweep.hydra.launcher._target_)
    task = jobs[0].request.config.task
    warn_unused_keys(unread_by(task, sweep=True), map(key_of, grid[0]), swept, jobs[0].request.written)
    if task != "audit":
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
    """Puts the seeds of one comparison side by side, so that they can share what was compiled."""
    keys = [digest(job.request.settings) for job in jobs]
    return [jobs[index] for index in sorted(range(len(jobs)), key=lambda index: keys.index(keys[index]))]


def _require_one_sweep(requests: list[Request], launcher: str) -> None:
    def varies(key: str) -> bool:
        values = [attrgetter(key)(request.config) for request in requests]
        return any(value != values[0] for value in values)

    for key in filter(varies, keys_of_the_command()):
        raise MpexpError(f"{key} belongs to the sweep as a whole, so it cannot be swept. Give it one value.")
    if requests[0].config.task == "compare":
        raise MpexpError("task=compare reads stored runs and has nothing to sweep. Leave out -m.")
    # Only submitit gives every job a new process.
    if varies("backend") and "submitit" not in launcher:
        raise MpexpError(
            "backend cannot be swept in one process, because Keras keeps the backend it starts with. Run one command "
            "for each backend and then task=compare, or use a submitit launcher."
        )
