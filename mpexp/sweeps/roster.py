"""The jobs that a sweep set out to run, so that one that was cut short can be told and resumed."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from mpexp.report import Report
from mpexp.sweeps.outcome import Outcome

ROSTER_FILE = "sweep.json"
VERSION = 2
NOT_FINISHED = "The job has not finished."


@dataclass(frozen=True)
class Entry:
    """Version 1 lacks the fields that have a default."""

    job: str
    """The job's id, as in its outcome."""
    name: str
    policy: str
    seed: int
    settings: dict[str, str]
    overridden: list[str] | None = None
    repair: bool | None = None


@dataclass(frozen=True)
class Roster:
    sweep_id: str
    task: str
    jobs: tuple[Entry, ...]
    """The sweep's jobs, in the order of their numbers."""

    def missing(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Gives an error in the place of each job that left no outcome."""
        done = {outcome.job for outcome in outcomes}
        return [self._unfinished(entry) for entry in self.jobs if entry.job not in done]

    def _unfinished(self, entry: Entry) -> Outcome:
        report = Report("error", entry.policy, entry.seed, "", error=NOT_FINISHED)
        return Outcome(self.task, entry.name, report, entry.settings, overridden=entry.overridden)

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": VERSION, **asdict(self)}

    @staticmethod
    def from_json(text: str | bytes) -> "Roster":
        content = json.loads(text)
        if content["schema_version"] not in range(1, VERSION + 1):
            raise ValueError(f"its schema_version is {content['schema_version']}, not 1 to {VERSION}")
        return Roster(content["sweep_id"], content["task"], tuple(Entry(**one) for one in content["jobs"]))
