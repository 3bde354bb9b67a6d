"""The files of a training, and reading back the result of an earlier one."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpexp.app.tasks.folder import EARLIER_FOLDERS
from mpexp.app.tasks.job import COMMON_RESULTS, REPORT_FILES
from mpexp.report import SCHEMA_VERSION, Report
from mpexp.sweeps.outcome import Outcome, read_report
from mpexp.tracking import history
from mpexp.tracking.store import Store
from mpexp.watching.incident import FOLDER_NAME

RECORD_FILE, PAGE_FILE, INCIDENTS = "training.json", "training.html", "incidents"
MODEL, LAST_GOOD = "model", "last_good"
MODEL_FILES = tuple(f"{stem}{suffix}" for stem in (MODEL, LAST_GOOD) for suffix in (".keras", ".weights.h5"))
RESULTS = (RECORD_FILE, PAGE_FILE, *MODEL_FILES, *REPORT_FILES, *COMMON_RESULTS)
"""What a training writes when it ends."""
OF_THE_REPORT = (
    "verdict",
    "policy",
    "seed",
    "device",
    "backend",
    "execution",
    "findings",
    "culprits",
    "repair",
    "error",
    "run_id",
    "keep_float32",
    "keep_bfloat16",
    "recipe",
    "emulated",
)


@dataclass(frozen=True)
class Record:
    """The content of training.json. Its paths start from its own folder."""

    report: Report
    epochs: list[dict[str, float]]
    model: str | None = None
    incident: str | None = None
    good_steps: int | None = None
    """The number of steps that a failed training took before the first that did harm."""
    last_good: str | None = None
    """The file with the weights after those steps."""
    changes: tuple[dict[str, Any], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        shared = {name: value for name, value in self.report.to_dict().items() if name in OF_THE_REPORT}
        attributes = {name: value for name, value in vars(self).items() if name != "report"}
        return {
            "schema_version": SCHEMA_VERSION,
            **shared,
            "metrics": self.report.metrics.get("candidate", {}),
            **attributes,
        }

    @staticmethod
    def read(folder: Path) -> "Record | None":
        """Reads the folder's record, or gives None if it has none that can be read."""
        try:
            content = {"culprits": [], "repair": None, "incident": None} | json.loads(
                (folder / RECORD_FILE).read_bytes()
            )
            return Record(
                report=read_report(content | {"metrics": {"candidate": content["metrics"]}}),
                epochs=content["epochs"],
                model=content["model"],
                incident=content["incident"],
                good_steps=content.get("good_steps", _step_of(content["incident"])),
                last_good=content.get("last_good"),
                changes=tuple(content.get("changes", ())),
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None


def _step_of(incident: str | None) -> int | None:
    named = FOLDER_NAME.fullmatch(Path(incident).name) if incident else None
    return int(named[1]) if named else None


def with_own_model(outcome: Outcome, store: Store) -> Outcome:
    """A later training in the same folder sets a model aside. The outcome then names the place where it is now."""
    run_id = outcome.report.run_id
    if not (outcome.model and run_id):
        return outcome
    file = Path(outcome.model)
    earlier = sorted(file.parent.glob(EARLIER_FOLDERS), key=lambda path: (len(path.name), path.name), reverse=True)
    for folder in (file.parent, *earlier):
        record = Record.read(folder)
        if record and record.report.run_id == run_id and (folder / file.name).exists():
            return replace(outcome, model=str(folder / file.name))
    return replace(outcome, model=history.artifact_address(store, run_id, file.name))
