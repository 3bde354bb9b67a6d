"""Verdicts in the terminal."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from mpexp.report import Report
from mpexp.reports import wording
from mpexp.reports.messages import literal, open_console, say
from mpexp.sweeps.summary import Summary

STYLES = {"pass": "green", "warn": "yellow", "inconclusive": "yellow", "skip": "dim", "fail": "red", "error": "red"}


def badge(status: str) -> Text:
    return literal(status.upper(), f"bold {STYLES[status.lower()]}")


def new_table(header: list[str], numbers: range) -> Table:
    columns = [
        Column(literal(name, "dim"), justify="right" if index in numbers else "left", overflow="fold")
        for index, name in enumerate(header)
    ]
    return Table(*columns, box=None, pad_edge=False, header_style="")


def print_trimmed(console: Console, renderable: Table | Padding) -> None:
    """Without the spaces that pad each line to the table's width, which clutter logs."""
    for segments in console.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def paragraph(console: Console, title: Text, body: str) -> None:
    console.print(title, soft_wrap=True)
    print_trimmed(console, Padding(literal(body), (0, 0, 0, 2)))


def print_job(name: str, report: Report) -> None:
    """One line, for a job of a sweep."""
    reason = (report.error or "").partition("\n")[0] or ", ".join(culprit.where for culprit in report.culprits[:1])
    reason = reason or ", ".join(dict.fromkeys(one.check for one in report.findings if one.status == "fail"))
    padding = " " * (7 - len(report.verdict))
    line = Text.assemble(badge(report.verdict), padding, literal(name), literal(f": {reason}" if reason else "", "dim"))
    open_console().print(line, soft_wrap=True)


def print_report(report: Report) -> None:
    console = open_console()
    findings = wording.by_severity(report)
    table = new_table(["", "check", "value", "limit", "where"], range(2, 4))
    for finding in findings:
        cells = (finding.check, wording.number(finding.value), wording.number(finding.limit), finding.where or "")
        table.add_row(badge(finding.status), *map(literal, cells))
    if findings:
        print_trimmed(console, table)
        console.print()
    if rows := wording.metric_rows(report):
        sides = list(dict.fromkeys(["float32", report.policy]))
        table = new_table(["", *sides], range(1, 3))
        for row in rows:
            table.add_row(*map(literal, row[: 1 + len(sides)]))
        print_trimmed(console, table)
        console.print()
    _explain(console, report)
    heading = f"  {report.policy}, {wording.setting(report)}: {wording.tally(report)}"
    console.print(Text.assemble(badge(report.verdict), literal(heading, "bold")), soft_wrap=True)
    if not report.passed:
        say(wording.next_step(report))


def _explain(console: Console, report: Report) -> None:
    told = {culprit.message for culprit in report.culprits}
    alarms = [finding for finding in wording.by_severity(report) if finding.status in ("fail", "warn")]
    for finding in alarms:
        if finding.message not in told:
            place = f" at {finding.where}" if finding.where else ""
            title = Text.assemble(badge(finding.status), literal(f" {finding.check}{place}"))
            paragraph(console, title, finding.message)
    for culprit in report.culprits:
        source = f" ({wording.nearby(culprit.source)})" if culprit.source else ""
        paragraph(console, literal(f"Culprit {culprit.where}{source}: {culprit.cause}", "bold"), culprit.message)
    if repair := report.repair:
        console.print(literal("Repair, confirmed by training" if repair.verified else "Repair, not confirmed", "bold"))
        for line in wording.repair_lines(repair):
            say(f"  {line}")
    if alarms or report.culprits or report.repair:
        console.print()


def print_summary(summary: Summary) -> None:
    console = open_console()
    header, rows = wording.summary_table(summary)
    table = new_table(["", *header[1:]], range(2, len(header)))
    for verdict, *cells in rows:
        table.add_row(badge(verdict), *map(literal, cells))
    console.print()
    print_trimmed(console, table)
    console.print()
    for comparison in summary.comparisons:
        if comparison.verdict != "pass":
            paragraph(console, literal(comparison.name, "bold"), wording.explanation(comparison))
    for note in (wording.summary_method(summary), *summary.notes):
        print_trimmed(console, Padding(literal(note, "dim"), 0))
    console.print()
    headline = literal(f"  {wording.summary_headline(summary)}", "bold")
    console.print(Text.assemble(badge(summary.verdict), headline), soft_wrap=True)
