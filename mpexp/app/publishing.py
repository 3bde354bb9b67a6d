"""A job's verdict, in the terminal, in its folder and in MLflow."""

from collections.abc import Callable
from functools import partial

from mpexp.app.job import Job
from mpexp.evidence import Evidence
from mpexp.reports import messages, terminal
from mpexp.reports.junit import report_junit
from mpexp.reports.markdown import report_markdown
from mpexp.sweeps.outcome import Outcome
from mpexp.tracking import history


def announce(job: Job, outcome: Outcome, print_in_full: Callable[[], None]) -> None:
    """Prints and tags the verdict. Call it before writing, so that a full disk does not cost the user the verdict."""
    report = outcome.report
    if job.launch.sweep_id is not None:
        terminal.print_job(outcome.name, report)
    elif report.error:
        messages.complain(report.error)
    else:
        print_in_full()
    failed = sorted({finding.check for finding in report.findings if finding.status == "fail"})
    job.run.set_tags(
        {
            "verdict": report.verdict,
            "execution": report.execution,
            "failed_checks": ", ".join(failed) or None,
            "culprit": report.culprits[0].where if report.culprits else None,
            "error": report.error,
        }
    )


def publish_audit(job: Job, outcome: Outcome, evidence: Evidence | None) -> Outcome:
    report = outcome.report
    if evidence:
        outcome = outcome.with_evidence(evidence)
    announce(job, outcome, partial(terminal.print_report, report))
    job.save("report.json", report.to_dict())
    job.save(history.OUTCOME_FILE, outcome.to_json())
    job.save("report.md", report_markdown(report))
    job.save("junit.xml", report_junit(report))
    # Drawing takes longer than a small audit, and the sweep's own page covers the jobs that passed.
    if evidence and not (job.launch.sweep_id is not None and report.passed):
        from mpexp.reports.html import report_html

        job.save("report.html", report_html(outcome))
    return outcome
