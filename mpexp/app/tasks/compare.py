"""`task=compare`: a sweep's summary, from the runs in the tracking store."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mpexp.app.config.request import read_request
from mpexp.app.config.schema.root import Config
from mpexp.app.config.schema.sections import COMPARED_TASKS
from mpexp.app.tasks.folder import owned, set_aside
from mpexp.app.tasks.origin import HYDRA_FOLDER, origin_tags, write_hydra_files
from mpexp.app.tasks.results import SUMMARY_FILES, ResultFiles
from mpexp.app.tasks.training.record import with_own_model
from mpexp.errors import MpexpError
from mpexp.reports import messages
from mpexp.reports.summaries.cases import summary_suite
from mpexp.reports.summaries.sweep import summary_document
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.ranking import require_direction
from mpexp.sweeps.summary import Summary, summarise
from mpexp.tracking import history
from mpexp.tracking.store import Store
from mpexp.tracking.tracker import Tracker

NOUNS = {"audit": "audit", "train": "training", "scan": "scan"}
CUT_SHORT = (
    "To finish a sweep, rerun its command with its hydra.sweep.dir and resume=true. To leave it out, name the others "
    "in compare.sweeps, or delete its parent run."
)


def compare(store: Store, composed: DictConfig) -> int:
    """Serves as Hydra's task function, and returns the exit status."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    with owned(folder):
        return _compare(store, composed, hydra, folder)


def _compare(store: Store, composed: DictConfig, hydra: Any, folder: Path) -> int:
    config = read_request(composed, hydra.runtime.choices).config
    sweeps = history.read_sweeps(store, config.compare.sweeps)
    task, outcomes, notes = _read(store, config, sweeps)
    finished, unnamed = len(outcomes), []
    for sweep in (sweep for sweep in sweeps if sweep.task == task):
        outcomes += sweep.roster.missing(outcomes) if sweep.roster else []
        if sweep.unnamed:
            unnamed.append(f"{sweep.unnamed} of the sweep {sweep.id}")
    if not outcomes:
        nothing = f"The experiment {store.experiment_name!r} has no finished {NOUNS[task]} to compare."
        raise MpexpError("\n".join([f"{nothing} Run one first, or set tracking.experiment.", *notes]))
    require_direction(config.rank.metric, config.rank.mode, [outcome.directions for outcome in outcomes])
    set_aside(folder, (*SUMMARY_FILES, HYDRA_FOLDER))
    write_hydra_files(folder, composed, hydra)
    tracker = Tracker(store, origin_tags())
    status = "KILLED"
    try:
        params = {"margin": str(config.margin), "compare.sweeps": ",".join(config.compare.sweeps)}
        run = tracker.start(
            f"compare ({finished} {NOUNS[task]}s)", params, {history.ROLE: "compare"}, store.given_run_id
        )
        outcomes = [with_own_model(outcome, store) for outcome in outcomes]
        summary = summarise(outcomes, config.margin, notes, run.id, (config.rank.metric, config.rank.mode), unnamed)
        if summary.missing:
            summary = replace(summary, notes=(CUT_SHORT, *summary.notes))
        status = "FAILED"
        exit_status = publish_summary(summary, config.strict, ResultFiles(folder, run))
        status = "FINISHED"
    finally:
        unlogged = tracker.close(status)
        if unlogged:
            messages.warn(unlogged)
    messages.say_where(folder, "summary.html", store.how_to_view(None, [outcome.report.run_id for outcome in outcomes]))
    return exit_status


def _read(store: Store, config: Config, sweeps: list[history.Sweep]) -> tuple[str, list[Outcome], list[str]]:
    """Gives the task, its outcomes, and notes on what is left out."""
    tasks = [config.compare.task] if config.compare.task else COMPARED_TASKS
    found = {task: history.read_outcomes(store, task, config.compare.sweeps) for task in tasks}
    begun = [task for task in tasks if found[task][0] or any(one.task == task and one.roster for one in sweeps)]
    task, *others = begun or tasks[:1]
    outcomes, notes = found[task]
    return task, outcomes, notes + [f"Left out the {NOUNS[one]}s. For those, add compare.task={one}." for one in others]


def summarise_sweep(outcomes: Sequence[Outcome], config: Config, files: ResultFiles) -> int:
    summary = summarise(outcomes, config.margin, (), files.run.id, (config.rank.metric, config.rank.mode))
    return publish_summary(summary, config.strict, files)


def publish_summary(summary: Summary, strict: bool, files: ResultFiles) -> int:
    """Returns the exit status."""
    files.publish_summary(summary.to_dict(), summary_document(summary), summary_suite(summary, strict))
    return files.exit_status(summary.exit_status(strict))
