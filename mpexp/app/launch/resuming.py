"""What is left of a sweep that was begun before in the same folder."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf, read_write

from mpexp.app.config.fingerprint import digest, files_digest
from mpexp.app.launch.planning import PlannedJob, SweepPlan
from mpexp.app.tasks.training.changes import is_no_narrower, is_of_the_policy
from mpexp.app.tasks.training.record import with_own_model
from mpexp.errors import MpexpError
from mpexp.reports import messages
from mpexp.sweeps.matching import differing_keys
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.roster import ROSTER_FILE, Entry, Roster
from mpexp.tracking import history
from mpexp.tracking.store import Store

JOB_NUMBER = re.compile(r"\$\{hydra[.:]job\.(num|id)\}")


@dataclass(frozen=True)
class Earlier:
    jobs: list[PlannedJob]
    """All the jobs of the plan, in the order of their numbers."""
    sweep_id: str | None = None
    finished: dict[str | None, Outcome] = field(default_factory=dict)
    """The outcomes of the jobs that need not run again, by the job's id."""
    seen: frozenset[float] = frozenset()
    """When each stored outcome was finished, which tells it from a new one of the same job."""


def require_fixed_folder(hydra: DictConfig, kind: str) -> None:
    """Refuses to resume in a folder that is named after the time. `kind` is `run` or `sweep`."""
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
    stored = _match(roster, plan, folder)
    taken = {tuple(job.overrides) for job in stored}
    added = [job for job in plan.jobs if tuple(job.overrides) not in taken]
    outcomes = [with_own_model(one, store) for one in history.read_outcomes(store, roster.task, [roster.sweep_id])[0]]
    finished = _finished({job.id: job for job in stored}, outcomes)
    return Earlier(stored + added, roster.sweep_id, finished, frozenset(one.finished for one in outcomes))


def _match(roster: Roster, plan: SweepPlan, folder: Path) -> list[PlannedJob]:
    """Finds for each job of the roster the planned job that is the same, or else that goes on with its training."""
    free, matches = list(plan.jobs), {}
    for fits in (_is_the_same, _goes_on_from):
        for entry in (entry for entry in roster.jobs if entry.job not in matches):
            job = next((job for job in free if fits(job, entry, roster.task)), None)
            if job:
                matches[entry.job] = replace(job, id=entry.job)
                free = [other for other in free if other is not job]
    for entry in (entry for entry in roster.jobs if entry.job not in matches):
        now = next((job for job in plan.jobs if job.name == entry.name), plan.jobs[0]).request
        keys = ", ".join(differing_keys(now, entry)[:5])
        difference = f" (they differ in {keys})" if keys else ""
        raise MpexpError(
            f"The sweep in {folder} has the job {entry.name}, and this command does not{difference}. Resume with the "
            "same command, to which you may add values, or choose another hydra.sweep.dir."
        )
    return [matches[entry.job] for entry in roster.jobs]


def _is_the_same(job: PlannedJob, entry: Entry, task: str) -> bool:
    """The ids do not tell, since a later release has more keys and a training may have been repaired."""
    config = job.request.config
    if (config.task, config.seed) != (task, entry.seed) or differing_keys(job.request, entry):
        return False
    if task == "train":
        return True
    if entry.repair is None:  # Version 1 has it only in the id.
        return entry.job == digest(job.request.identity_with(entry.settings))
    return entry.repair == config.repair


def _goes_on_from(job: PlannedJob, entry: Entry, task: str) -> bool:
    config = job.request.config
    if (config.task, task, config.seed) != ("train", "train", entry.seed):
        return False
    keys = differing_keys(job.request, entry)
    return all(map(is_of_the_policy, keys)) and is_no_narrower(config.policy.policy(), entry.settings)


def _finished(jobs: dict[str, PlannedJob], outcomes: list[Outcome]) -> dict[str | None, Outcome]:
    """Gives the outcomes of the jobs that need not run again. The outcomes come oldest first."""
    ran = [one for one in outcomes if one.job in jobs and one.report.verdict != "error"]
    finished = {one.job: one for one in ran if one.conditions.get("files") == files_digest(jobs[one.job or ""].request)}
    stale = {one.job for one in ran} - finished.keys()
    if stale:
        messages.warn(
            f"{len(stale)} finished jobs run again, because a file that their model or dataset names has changed."
        )
    repaired = [one for one in finished.values() if differing_keys(one, jobs[one.job or ""].request)]
    kept = [one for one in repaired if one.report.passed]
    if kept:
        messages.warn(f"{len(kept)} jobs passed under the earlier precision, and keep their results.")
    failed = {one.job for one in repaired if not one.report.passed}
    return {job: one for job, one in finished.items() if job not in failed}


def in_own_folder(job: PlannedJob, number: int) -> list[str]:
    """Gives the job's overrides, with its output folder fixed by its `number` in the whole sweep.

    A launcher numbers the jobs that it is given from 0, which would put them in others' folders.
    """
    sweep = job.request.composed.hydra.sweep
    written = str(OmegaConf.to_container(sweep)["subdir"])  # type: ignore[call-overload,index]
    subdir = JOB_NUMBER.sub(str(number), written)
    if subdir == written:
        return job.overrides
    with read_write(sweep):
        sweep.subdir = subdir
    return [*job.overrides, f"hydra.sweep.subdir='{subdir}'"]
