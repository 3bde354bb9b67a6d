"""What a task is given: its request, its folder and its run in MLflow."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mpexp.app.request import Request
from mpexp.calibration.result import Calibration
from mpexp.jsonfile import write_json, write_text
from mpexp.report import Report
from mpexp.reports.progress_bar import ProgressBar
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking.store import Store
from mpexp.tracking.tracker import TrackedRun, Tracker

if TYPE_CHECKING:
    from mpexp.backend import Device


@dataclass(frozen=True)
class Launch:
    """What the command hands to each of its jobs, on whichever machine they run."""

    store: Store
    tags: dict[str, str]
    sweep_id: str | None = None
    swept: tuple[str, ...] = ()
    """The keys that take several values."""
    shares_baselines: bool = False
    process: int = field(default_factory=os.getpid)


@dataclass
class Job:
    request: Request
    launch: Launch
    variant: list[str]
    """The swept overrides, other than the policy and the seed."""
    folder: Path
    tracker: Tracker
    run: TrackedRun
    progress: ProgressBar
    device: "Device" = field(init=False)
    """Selected before the task is called."""
    conditions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    """The device and the library versions, as tags."""
    calibration: Calibration | None = None
    """What `task=calibrate` measured."""

    def save(self, name: str, content: str | dict | list) -> None:
        """Writes text or JSON into the output folder, and logs it."""
        if isinstance(content, str):
            write_text(self.folder / name, content)
        else:
            write_json(self.folder / name, content)
        self.run.attach(self.folder / name)


def clear_results(folder: Path, stem: str) -> None:
    """In a folder that is used again, an old pass must not outlive a job that stops before it writes its own result."""
    for name in (f"{stem}.json", f"{stem}.md", f"{stem}.html", f"{stem}.png", "replay.npz", "junit.xml"):
        (folder / name).unlink(missing_ok=True)


def unrun(request: Request, name: str, error: str) -> Outcome:
    """The outcome of a job that could not run."""
    config = request.config
    report = Report("error", config.policy.name, config.seed, config.device, config.backend, error=error)
    return Outcome(config.task, name, report, request.settings)
