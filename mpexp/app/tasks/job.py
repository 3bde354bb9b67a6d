"""What a task is, what it is given, and how it saves its results."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpexp.app.config.request import Request, variant
from mpexp.app.config.schema.root import Config
from mpexp.calibration.result import Calibration
from mpexp.report import Report, failed_checks, plain
from mpexp.reports import messages, terminal
from mpexp.reports.messages import ProgressBar
from mpexp.settings import MONITORED
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking.store import Store
from mpexp.tracking.tracker import TrackedRun, Tracker
from mpexp.training.reuse import CompiledModels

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
    places: dict[tuple[str, ...], tuple[int, str]] = field(default_factory=dict)
    """Each job's number and id in the sweep, by its overrides."""
    process: int = field(default_factory=os.getpid)
    compiled: CompiledModels = field(default_factory=CompiledModels)


@dataclass
class Job:
    """It is also the `Observer` of its engine."""

    request: Request
    launch: Launch
    overrides: list[str]
    folder: Path
    tracker: Tracker
    run: TrackedRun
    progress: ProgressBar
    stop_if_interrupted: Callable[[], None]
    deferring_interrupts: Callable[[], AbstractContextManager[None]]
    """Inside it, a signal stops the job only at `stop_if_interrupted`."""
    params: dict[str, str]
    """For MLflow, which cannot change one, so they are logged once it is known which of them have an effect."""
    device: "Device" = field(init=False)
    """Selected before the task is called."""
    conditions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    """The device and the library versions, as tags."""
    calibration: Calibration | None = None
    """What `task=calibrate` measured."""
    training: dict[str, Any] = field(default_factory=dict)
    """What `task=train` adds to its result file."""
    stage_runs: dict[str, TrackedRun] = field(default_factory=dict)
    """The run that gets the steps of each stage."""
    _logging_to: TrackedRun | None = None

    @property
    def variant(self) -> list[str]:
        """The swept overrides, other than the policy and the seed."""
        return variant(self.overrides, self.launch.swept)

    def save(self, name: str, content: bytes | str | dict | list) -> None:
        save(self.folder / name, content, self.run)

    def gets_page(self, report: Report) -> bool:
        """Drawing takes longer than a small job, and a sweep's own page covers the jobs that passed."""
        return self.launch.sweep_id is None or not report.passed

    def begin(self, stage: str, steps: int | None) -> None:
        self.stop_if_interrupted()
        self._logging_to = self.stage_runs.get(stage)
        self.progress.begin(stage, steps)
        self.tracker.tick()

    def step(self, index: int, metrics: dict[str, float]) -> None:
        self.stop_if_interrupted()
        if self._logging_to:
            self._logging_to.log_metrics(metrics, index)
        self.progress.step(index, metrics)
        self.tracker.tick()

    def epoch(self, step: int, metrics: dict[str, float]) -> None:
        if self._logging_to:
            log_epoch(self._logging_to, step, metrics)

    def announce(self, outcome: Outcome, print_in_full: Callable[[], None]) -> None:
        """Prints and tags the verdict. Call it before writing, so that a full disk does not cost the verdict."""
        report = outcome.report
        if self.launch.sweep_id is not None:
            terminal.print_job(outcome.name, report)
        elif report.error:
            messages.complain(report.error)
        else:
            print_in_full()
        failed = sorted(failed_checks(report.findings))
        culprit = report.culprits[0].where if report.culprits else None
        self.run.set_tags({"verdict": report.verdict, "execution": report.execution, "error": report.error})
        self.run.set_tags({"failed_checks": ", ".join(failed) or None, "culprit": culprit})


@dataclass(frozen=True)
class Task:
    result: str
    """The name of its result files, without their suffixes."""
    run: Callable[[Job], Report]
    """Called once Keras has started. Raises `MpexpError` if the job cannot run."""
    publish: Callable[[Job, Outcome], Outcome]
    """Announces and saves the outcome, also of a job that could not run. Returns it as stored."""
    summarise: Callable[[Sequence[Outcome], Config, Path, TrackedRun], int]
    """Publishes a sweep's summary. Returns its exit status."""
    earlier_run: Callable[[Request, str | None, Path], str | None] = lambda request, sweep_id, folder: None
    """The MLflow run that a job in this folder goes on with. Outside a sweep, another job's folder is an error."""


def log_epoch(run: TrackedRun, step: int, logs: dict[str, float]) -> None:
    """At the epoch's last step, which has logged its own loss and gradients."""
    run.log_metrics({name: value for name, value in logs.items() if not _is_of_step(name)}, step)


def _is_of_step(name: str) -> bool:
    return name in ("step", "loss") or name.partition("/")[0] in MONITORED


def save(file: Path, content: bytes | str | dict | list, run: TrackedRun) -> None:
    """Writes bytes, text or strict JSON, so that the file is either whole or absent, and logs it."""
    if isinstance(content, dict | list):
        content = json.dumps(plain(content), indent=2, allow_nan=False) + "\n"
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    run.attach(file)


def save_summary(content: dict[str, Any], pages: dict[str, str], folder: Path, run: TrackedRun) -> None:
    """`content` is that of summary.json."""
    verdicts = {f"verdict.{name}": own["verdict"] for name, own in content["policies"].items()}
    run.set_tags({"verdict": content["verdict"], **verdicts})
    save(folder / "summary.json", content, run)
    for name, page in pages.items():
        save(folder / name, page, run)
