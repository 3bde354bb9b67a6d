"""Reading back what jobs have logged. Filters hold only mpexp's own words and hexadecimal ids, never a user's text."""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpexp.errors import MpexpError
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.roster import ROSTER_FILE, Roster
from mpexp.tracking import address
from mpexp.tracking.provenance import commit_of
from mpexp.tracking.store import Store, open_run, reason

ROLE = "mpexp.role"
"""Tags each run with its task, or as a `baseline` or a `sweep`."""
PARENT = "mlflow.parentRunId"
BASELINE_KEY = "mpexp.baseline_key"
DATA_KEY, FINGERPRINT = "mpexp.data_key", "mpexp.data_fingerprint"
OUTCOME_FILE = "outcome.json"
BASELINE_FILE = "baseline.npz"
PAGE = 1000
ENDED = ("FINISHED", "FAILED")


def _search(store: Store, condition: str) -> Iterator[Any]:
    address.probe(store.uri)
    token = None
    while True:
        page = store.client.search_runs([store.experiment_id], condition, max_results=PAGE, page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def _runs(store: Store, condition: str) -> list[Any]:
    try:
        return list(_search(store, condition))
    except Exception as error:
        raise MpexpError(f"The tracking store {store.name} cannot be read: {reason(error)}.") from None


@dataclass(frozen=True)
class Sweep:
    id: str
    task: str
    roster: Roster | None = None
    unnamed: int = 0
    """The jobs that are missing from a sweep that has no roster."""


def read_sweeps(store: Store, ids: Sequence[str] = ()) -> list[Sweep]:
    """Reads the sweeps whose ids begin with one of `ids`, or all if there are none.

    Only a sweep that did not end well comes with its roster.
    """
    runs = _runs(store, f"tags.`{ROLE}` = 'sweep'")
    for start in ids:
        known = any(run.info.run_id.startswith(start) for run in runs)
        if not known and not (start.isalnum() and _runs(store, f"tags.`{PARENT}` LIKE '{start}%'")):
            raise MpexpError(f"The tracking store {store.name} holds no job of a sweep {start!r} in this experiment.")
    return [_sweep(run, store) for run in runs if not ids or run.info.run_id.startswith(tuple(ids))]


def _sweep(run: Any, store: Store) -> Sweep:
    sweep = Sweep(run.info.run_id, run.data.params.get("task", "audit"))
    if run.info.status == "FINISHED":
        return sweep
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:
        return replace(sweep, roster=Roster.from_json(_download(run, ROSTER_FILE, folder, store).read_bytes()))
    planned = math.prod(len(values.split(",")) for key, values in run.data.params.items() if key.startswith("swept."))
    counted = re.search(r"\((\d+) jobs\)$", run.info.run_name)
    if counted:
        planned = int(counted[1])
    jobs = _runs(store, f"tags.`{PARENT}` = '{sweep.id}' AND tags.`{ROLE}` != 'baseline'")
    return replace(sweep, unnamed=max(planned - sum(job.info.status in ENDED for job in jobs), 0))


def read_outcomes(store: Store, task: str, sweeps: Sequence[str] = ()) -> tuple[list[Outcome], list[str]]:
    """Reads the outcomes of a task's jobs, and a note on each run that has none.

    `sweeps` are ids or their beginnings.
    """
    condition = f"tags.`{ROLE}` = '{task}'"
    if len(sweeps) == 1 and sweeps[0].isalnum():
        condition += f" AND tags.`{PARENT}` LIKE '{sweeps[0]}%'"
    outcomes, notes = [], []
    for run in reversed(_runs(store, condition)):
        if sweeps and not run.data.tags.get(PARENT, "").startswith(tuple(sweeps)):
            continue
        left_out = f"Left out {run.info.run_name} (run {run.info.run_id})"
        if run.info.status == "KILLED":
            notes.append(f"{left_out}: it was interrupted.")
        elif run.info.status not in ENDED:
            notes.append(f"{left_out}: it is unfinished, so still running or killed without warning.")
        else:
            try:
                outcomes.append(_outcome(run, store))
            except Exception as error:
                unreadable = f"its {OUTCOME_FILE} cannot be read: {reason(error)}."
                if run.data.tags.get("verdict") == "fail":
                    raise MpexpError(
                        f"{run.info.run_name} (run {run.info.run_id}) failed its audit, and {unreadable} A summary "
                        "without it could pass wrongly. Restore its artifacts, or delete the run and repeat it."
                    ) from None
                notes.append(f"{left_out}: {unreadable}")
    return outcomes, notes


def _download(run: Any, name: str, folder: str | Path, store: Store) -> Path:
    from mlflow.artifacts import download_artifacts

    return Path(download_artifacts(f"{run.info.artifact_uri}/{name}", dst_path=str(folder), tracking_uri=store.uri))


def _outcome(run: Any, store: Store) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        outcome = Outcome.from_json(_download(run, OUTCOME_FILE, folder, store).read_text(encoding="utf-8"))
    return replace(outcome, commit=commit_of(run.data.tags))


@dataclass(frozen=True)
class StoredJob:
    experiment: str
    tags: dict[str, str]
    files: dict[str, bytes]
    children: dict[str, str]
    """For a sweep, this holds the name of each of its runs by its id."""


def read_job(uri: str | None, run_id: str, names: Sequence[str]) -> StoredJob:
    """Reads a run's tags, and those of the named files that it has."""
    store, run = open_run(uri, run_id)
    try:
        stored = [file.path for file in store.client.list_artifacts(run_id) if file.path in names]
        with tempfile.TemporaryDirectory() as folder:
            files = {name: _download(run, name, folder, store).read_bytes() for name in stored}
        children = {one.info.run_id: one.info.run_name for one in _search(store, f"tags.`{PARENT}` = '{run_id}'")}
    except Exception as error:
        raise MpexpError(f"The files of the run {run_id} cannot be read: {reason(error)}.") from None
    return StoredJob(store.experiment_name, dict(run.data.tags), files, children)


def has_finished(store: Store, run_id: str) -> bool:
    """Tells whether the experiment holds that run, complete."""
    with suppress(Exception):
        address.probe(store.uri)
        info = store.client.get_run(run_id).info
        return (info.status, info.lifecycle_stage, info.experiment_id) == ("FINISHED", "active", store.experiment_id)
    return False


def artifact_address(store: Store, run_id: str, name: str) -> str | None:
    """Gives the address at which the run keeps that file, or None if it has no such file."""
    with suppress(Exception):
        if any(file.path == name for file in store.client.list_artifacts(run_id)):
            return f"{store.client.get_run(run_id).info.artifact_uri}/{name}".removeprefix("file://")
    return None


def fetch_baseline(store: Store, key: str, folder: Path) -> tuple[str, Path] | None:
    """Gives the id of a finished baseline with this key, and its file. Gives None if the job has to train its own."""
    with suppress(Exception):
        for run in _search(store, f"tags.`{BASELINE_KEY}` = '{key}'"):
            return run.info.run_id, _download(run, BASELINE_FILE, folder, store)
    return None


def other_data(store: Store, key: str, fingerprint: str) -> str | None:
    """Gives the name of a run that should have had the same data, and did not."""
    with suppress(Exception):
        for run in _search(store, f"tags.`{DATA_KEY}` = '{key}' AND tags.`{FINGERPRINT}` != '{fingerprint}'"):
            return str(run.info.run_name)
    return None


def end_children(store: Store, parent_id: str, status: str) -> None:
    """Closes the runs of workers that a launcher killed before they could do it themselves."""
    with suppress(Exception):
        for run in list(_search(store, f"tags.`{PARENT}` = '{parent_id}' AND attributes.status = 'RUNNING'")):
            store.client.set_terminated(run.info.run_id, status)
