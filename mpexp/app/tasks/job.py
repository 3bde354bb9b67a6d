"""What a task is, and what it is given."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from mpexp.app.config.flattening import flatten
from mpexp.app.config.request import Request, overrides_of, variant
from mpexp.app.config.schema.root import Config
from mpexp.app.tasks.dtypes import dtype_params
from mpexp.app.tasks.folder import files_named, set_aside
from mpexp.app.tasks.native_log import NativeLog
from mpexp.app.tasks.origin import COMMAND_FILE, CONFIG_FILE, HYDRA_FOLDER, as_yaml, command_record, write_hydra_files
from mpexp.app.tasks.results import Content, ResultFiles, write
from mpexp.calibration.result import Calibration
from mpexp.report import Report, failed_checks
from mpexp.reports import messages
from mpexp.reports.audit.brief import job_verdict
from mpexp.reports.colours import policy_colour
from mpexp.reports.messages import ProgressBar
from mpexp.reports.writers.terminal import print_verdict
from mpexp.settings import MONITORED
from mpexp.subject.reuse import CompiledModels
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history, links
from mpexp.tracking.store import Store
from mpexp.tracking.tracker import TrackedRun, Tracker

if TYPE_CHECKING:
    from mpexp.backend import Device
    from mpexp.script.programs import ScriptProgram

LOG_FILE = "backend.log"
SETUP_FILES = (CONFIG_FILE, COMMAND_FILE, HYDRA_FOLDER)
COMMON_RESULTS = (history.OUTCOME_FILE, "junit.xml", "dtypes.json")
REPORT_FILES = ("report.json", "report.md", "report.html")
PATCH_FILE = "repair.patch"
VERDICT_TAGS = ("verdict", "error", "failed_checks", "culprit", "incident")


@dataclass(frozen=True)
class Launch:
    """What the command hands to each of its jobs, on whichever machine they run."""

    store: Store
    tags: dict[str, str]
    flags: dict[str, str | None] = field(default_factory=dict)
    """The flags that name the user's configuration files."""
    repeats: dict[str, str] | None = None
    """The tags of the run that the command repeats."""
    sweep_id: str | None = None
    swept: tuple[str, ...] = ()
    """The keys that take several values."""
    places: dict[tuple[str, ...], tuple[int, str]] = field(default_factory=dict)
    """Each job's number and id in the sweep, by its overrides."""
    process: int = field(default_factory=os.getpid)
    compiled: CompiledModels = field(default_factory=CompiledModels)

    def colour_tags(self, policy: str) -> dict[str, str]:
        """A sweep of something else than the policy keeps MLflow's own colours, which tell its runs apart."""
        is_of_other_keys = "policy" not in self.swept and set(self.swept) - {"seed"}
        return {} if is_of_other_keys else {links.COLOUR: policy_colour(policy)}


@dataclass
class Job:
    """A job holds what a task works with, and is also the `Progress` that its engine reports to.

    Until `start_recording`, it changes no file and nothing in MLflow.
    """

    name: str
    request: Request
    launch: Launch
    hydra: DictConfig
    files: ResultFiles
    tracker: Tracker
    progress: ProgressBar
    stop_if_interrupted: Callable[[], None]
    deferring_interrupts: Callable[[], AbstractContextManager[None]]
    """Gives a context in which a signal stops the job only at `stop_if_interrupted`."""
    params: dict[str, str]
    """The params for MLflow. It cannot change one, so they are logged once it is known which of them have an effect."""
    device: "Device" = field(init=False)
    """The device that the job runs on, which is selected before the task is called."""
    native_log: NativeLog = field(default_factory=NativeLog)
    is_recording: bool = False
    conditions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    """The device and the library versions, as tags."""
    directions: dict[str, str | None] = field(default_factory=dict)
    loss: str | None = None
    """This and `directions` mean the same as in `Outcome`."""
    script: "ScriptProgram | None" = None
    """The job's script, once it has run for its data."""
    patch: dict[str, str] | None = None
    closing_lines: list[str] = field(default_factory=list)
    """What to say after the verdict."""
    calibration: Calibration | None = None
    """What `task=calibrate` measured."""
    training: dict[str, Any] = field(default_factory=dict)
    """What `task=train` adds to its result file."""
    stage_runs: dict[str, TrackedRun] = field(default_factory=dict)
    """The run that gets the steps of each stage."""
    _logging_to: TrackedRun | None = None

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def run(self) -> TrackedRun:
        return self.files.run

    @property
    def overrides(self) -> list[str]:
        return overrides_of(self.hydra)

    @property
    def variant(self) -> list[str]:
        """Gives the swept overrides, other than the policy and the seed."""
        return variant(self.overrides, self.launch.swept)

    def start_recording(self, earlier: Iterable[str], run_id: str | None = None) -> Path | None:
        """Sets aside the `earlier` files and returns their new folder. With `run_id`, goes on in that MLflow run."""
        self.stop_if_interrupted()
        options = dict(flatten(self.request.resolved.get("callbacks") or {}))
        aside = set_aside(self.folder, earlier, files_named(options.values(), self.folder))
        self.is_recording = True
        if run_id:
            self.run.resume(run_id, without_tags=VERDICT_TAGS)
        self.tracker.release()
        self.native_log.keep_in(self.folder / LOG_FILE)
        write_hydra_files(self.folder, self.request.composed, self.hydra)
        write(self.folder / CONFIG_FILE, as_yaml(self.request.stored))
        write(self.folder / COMMAND_FILE, command_record(self.overrides, self.launch.flags))
        self.attach_setup(self.run)
        self.tracker.flush()
        return aside

    def attach_setup(self, run: TrackedRun) -> None:
        for name in (CONFIG_FILE, COMMAND_FILE):
            run.attach(self.folder / name)

    def save_dtypes(self, layers: list[dict[str, Any]]) -> None:
        """They become params too, which MLflow's UI can compare between runs."""
        self.save("dtypes.json", layers)
        self.run.set_params(dtype_params(layers))
        baseline = self.stage_runs.get("baseline", self.run)
        if baseline is not self.run:
            baseline.set_params(dtype_params([one | {"compute": "float32", "variable": None} for one in layers]))

    def save(self, name: str, content: Content) -> None:
        if self.is_recording:
            self.files.save(name, content)

    def scrubbed(self, report: Report) -> Report:
        """Gives the report without secrets.

        Its messages may quote an error that holds one, and a pin may come from the environment.
        """
        scrub = self.request.concealed.scrubbed
        return replace(
            report,
            error=report.error and scrub(report.error),
            findings=tuple(replace(one, message=scrub(one.message)) for one in report.findings),
            culprits=tuple(replace(one, message=scrub(one.message)) for one in report.culprits),
            keep_float32=tuple(map(scrub, report.keep_float32)),
            keep_bfloat16=tuple(map(scrub, report.keep_bfloat16)),
        )

    def gets_page(self, report: Report) -> bool:
        """Drawing takes longer than a small job, and a sweep's own page covers the jobs that passed."""
        return self.is_recording and (self.launch.sweep_id is None or not report.passed)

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
            self._logging_to.log_metrics(of_the_epoch(metrics), step)

    def tell(self, verdict: str) -> None:
        self.progress.tell(verdict)

    def announce(self, outcome: Outcome, print_in_full: Callable[[], None]) -> None:
        """Prints and tags the verdict."""
        report = outcome.report
        if self.launch.sweep_id is not None:
            print_verdict(job_verdict(outcome.name, report))
        elif report.error:
            messages.complain(report.error)
        else:
            print_in_full()
        failed = sorted(failed_checks(report.findings))
        culprit = report.culprits[0].where if report.culprits else None
        self.run.set_tags({"verdict": report.verdict, "execution": report.execution, "error": report.error})
        self.run.set_tags({"failed_checks": ", ".join(failed) or None, "culprit": culprit})
        self.run.set_tags({"emulated": "true" if report.emulated else None})
        if report.verdict == "fail":
            self.run.mark_failed()


@dataclass(frozen=True)
class Task:
    start: Callable[[Job], object]
    """This is called before Keras starts. It has the job start recording, unless it leaves that to `run`."""
    run: Callable[[Job], Report]
    """Raises `MpexpError` if the job cannot run."""
    publish: Callable[[Job, Outcome], Outcome]
    """Announces and saves the outcome, also of a job that could not run. Returns it as stored."""
    summarise: Callable[[Sequence[Outcome], Config, ResultFiles], int]
    """Publishes a sweep's summary. Returns its exit status."""


def recording_at_once(*results: str) -> Callable[[Job], object]:
    """Gives the `start` of a task that writes these files. An old pass then cannot outlive a job that stops early."""
    return lambda job: job.start_recording((*results, *COMMON_RESULTS, *SETUP_FILES))


def of_the_epoch(logs: dict[str, float]) -> dict[str, float]:
    """An epoch is logged at its last step, which has logged its own loss and gradients."""
    return {name: value for name, value in logs.items() if not _is_of_step(name)}


def _is_of_step(name: str) -> bool:
    return name in ("step", "loss") or name.partition("/")[0] in MONITORED
