"""`task=compare`: a sweep's summary, from the runs in the tracking store."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mpexp.app.config.request import read_request
from mpexp.app.tasks.job import save, save_summary
from mpexp.errors import MpexpError
from mpexp.reports import messages, terminal
from mpexp.reports.junit import summary_junit
from mpexp.reports.markdown import summary_markdown
from mpexp.sweeps.summary import Summary, summarise
from mpexp.tracking import history
from mpexp.tracking.store import Store
from mpexp.tracking.tracker import TrackedRun, Tracker, provenance


def compare(store: Store, composed: DictConfig) -> int:
    """Hydra's task function. Returns the exit status."""
    hydra = HydraConfig.get()
    config = read_request(composed, hydra.runtime.choices).config
    outcomes, left_out = history.read_outcomes(store, "audit", config.compare.sweeps)
    if not outcomes:
        nothing = f"The experiment {config.tracking.experiment!r} has no finished audit to compare."
        raise MpexpError("\n".join([f"{nothing} Run one first, or set tracking.experiment.", *left_out]))
    folder = Path(hydra.runtime.output_dir)
    tracker = Tracker(store, provenance())
    status = "KILLED"
    try:
        params = {"margin": str(config.margin), "compare.sweeps": ",".join(config.compare.sweeps)}
        run = tracker.start(f"compare ({len(outcomes)} audits)", params, {history.ROLE: "compare"})
        summary = summarise(outcomes, config.margin, left_out, run.id)
        status = "FAILED"
        exit_status = publish_summary(summary, config.strict, folder, run)
        status = "FINISHED"
    finally:
        if unlogged := tracker.close(status):
            messages.warn(unlogged)
    messages.say_where(folder, "summary.html", store.how_to_view())
    return exit_status


def publish_summary(summary: Summary, strict: bool, folder: Path, run: TrackedRun) -> int:
    """Returns the exit status."""
    from mpexp.reports.html import summary_html

    terminal.print_summary(summary)
    pages = {"summary.md": summary_markdown(summary), "junit.xml": summary_junit(summary, strict)}
    save_summary(summary.to_dict(), pages, folder, run)
    save(folder / "summary.html", summary_html(summary), run)
    return summary.exit_status(strict)
