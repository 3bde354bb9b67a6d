"""What is left of a sweep that was begun before in the same folder."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig, OmegaConf, read_write

from mpexp.app.config.fingerprint import files_digest
from mpexp.app.launch.planning import PlannedJob, SweepPlan
from mpexp.errors import MpexpError
from mpexp.reports import messages
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.roster import ROSTER_FILE, Roster
from mpexp.tracking import history
from mpexp.tracking.store import Store

JOB_NUMBER = re.compile(r"\$\{hydra[.:]job\.(num|id)\}")


@dataclass(frozen=True)
class Earlier:
    jobs: list[PlannedJob]
    """All of the plan's, in the order of their numbers."""
    sweep_id: str | None = None
    finished: dict[str | None, Outcome] = field(default_factory=dict)
    """By the job's id."""
    seen: frozenset[float] = frozenset()
    """When each stored outcome was finished, which tells it from a new one of the same job."""


def require_fixed_folder(hydra: DictConfig, kind: str) -> None:
    """`kind` is `run` or `sweep`."""
    if "${now:" in str(OmegaConf.to_container(hydra[kind])):
        raise MpexpError(
            f"resume=true needs the folder to go on in, and each command gets a new one. Add hydra.{kind}.dir=FOLDER."
        )


def find_earlier(plan: SweepPlan, folder: Path, store: Store) -> Earlier:
    file = folder / ROSTER_FILE
    if not file.exists():
        messages.say(f"There is no {ROSTER_FILE} in {folder}, so the sweep starts from the beginning.")
        return Earlier(plan.jobs)
    try:
        roster = Roster.from_json(file.read_bytes())
    except (ValueError, KeyError, TypeError) as error:
        raise MpexpError(f"{file} cannot be read ({error}). Leave out resume=true to start again.") from None
    planned, numbers = {job.id: job for job in plan.jobs}, {one.job: number for number, one in enumerate(roster.jobs)}
    for entry in roster.jobs:
        if entry.job not in planned:
            now = next((job for job in plan.jobs if job.name == entry.name), plan.jobs[0]).request.settings
            keys = ", ".join(sorted({key for key, _ in now.items() ^ entry.settings.items()})[:5])
            raise MpexpError(
                f"The sweep in {folder} has the job {entry.name}, and this command does not"
                f"{f' (they differ in {keys})' * bool(keys)}. Resume with the same command, to which you may add "
                "values, or choose another hydra.sweep.dir."
            )
    outcomes, _ = history.read_outcomes(store, roster.task, [roster.sweep_id])
    ran = [one for one in outcomes if one.job in planned and one.report.verdict != "error"]
    finished = {
        one.job: one for one in ran if one.conditions.get("files") == files_digest(planned[one.job or ""].request)
    }
    if stale := {one.job for one in ran} - finished.keys():
        messages.warn(
            f"{len(stale)} finished jobs run again, because a file that their model or dataset names has changed."
        )
    jobs = sorted(plan.jobs, key=lambda job: numbers.get(job.id, len(numbers)))
    return Earlier(jobs, roster.sweep_id, finished, frozenset(one.finished for one in outcomes))


def in_own_folder(job: PlannedJob, number: int) -> list[str]:
    """Its overrides. A launcher numbers the jobs that it is given from 0, which would put them in others' folders."""
    sweep = job.request.composed.hydra.sweep
    written = str(OmegaConf.to_container(sweep)["subdir"])  # type: ignore[call-overload,index]
    subdir = JOB_NUMBER.sub(str(number), written)
    if subdir == written:
        return job.overrides
    with read_write(sweep):
        sweep.subdir = subdir
    return [*job.overrides, f"hydra.sweep.subdir='{subdir}'"]
