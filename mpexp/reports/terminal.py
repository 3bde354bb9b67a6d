"""Verdicts in the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from mpexp.calibration.findings import percent
from mpexp.calibration.result import Calibration
from mpexp.report import Finding, Report, failed_checks
from mpexp.reports import wording
from mpexp.reports.messages import literal, open_console, say
from mpexp.reports.wording import number
from mpexp.sweeps.calibrations import CalibrationRow, table
from mpexp.sweeps.summary import Summary
from mpexp.worth import WORTH

STYLES = {"pass": "green", "warn": "yellow", "inconclusive": "yellow", "skip": "dim", "fail": "red", "error": "red"}
ROUNDED_ONCE = 2
"""A sum that is kept in float32 and rounded at the end stays within this many roundoffs."""


def _badge(status: str) -> Text:
    return literal(status.upper(), f"bold {STYLES[status.lower()]}")


def _print_table(
    console: Console,
    header: list[str],
    rows: Iterable[Sequence[str]],
    numbers: range | None = None,
    badged: bool = False,
) -> None:
    """`numbers` are the columns to align right: by default, all but the first. With `badged`, that holds a status."""
    right = numbers or range(1, len(header))
    columns = [
        Column(literal(name, "dim"), justify="right" if index in right else "left", overflow="fold")
        for index, name in enumerate(header)
    ]
    grid = Table(*columns, box=None, pad_edge=False, header_style="")
    for first, *cells in rows:
        grid.add_row(_badge(first) if badged else literal(first), *map(literal, cells))
    if grid.row_count:
        _print_trimmed(console, grid)
        console.print()


def _print_trimmed(console: Console, renderable: Table | Padding) -> None:
    """Without the spaces that pad each line to the table's width, which clutter logs."""
    for segments in console.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def _paragraph(console: Console, title: Text, body: str) -> None:
    console.print(title, soft_wrap=True)
    _print_trimmed(console, Padding(literal(body), (0, 0, 0, 2)))


def _print_finding(console: Console, finding: Finding, preposition: str) -> None:
    place = f" {preposition} {finding.where}" if finding.where else ""
    _paragraph(console, Text.assemble(_badge(finding.status), literal(f" {finding.check}{place}")), finding.message)


def print_job(name: str, report: Report) -> None:
    """One line, for a job of a sweep."""
    reason = (report.error or "").partition("\n")[0] or ", ".join(culprit.where for culprit in report.culprits[:1])
    reason = reason or ", ".join(failed_checks(report.findings))
    padding = " " * (7 - len(report.verdict))
    detail = literal(f": {reason}" if reason else "", "dim")
    open_console().print(Text.assemble(_badge(report.verdict), padding, literal(name), detail), soft_wrap=True)


def print_report(report: Report) -> None:
    console = open_console()
    findings = [
        (one.status, one.check, number(one.value), number(one.limit), one.where or "")
        for one in wording.by_severity(report)
    ]
    _print_table(console, ["", "check", "value", "limit", "where"], findings, range(2, 4), badged=True)
    sides = list(dict.fromkeys(["float32", report.policy]))
    _print_table(console, ["", *sides], [row[: 1 + len(sides)] for row in wording.metric_rows(report)])
    _explain(console, report)
    heading = f"  {report.policy}, {wording.setting(report)}: {wording.extent(report)}"
    console.print(Text.assemble(_badge(report.verdict), literal(heading, "bold")), soft_wrap=True)
    if not report.passed:
        say(wording.next_step(report))


def print_training(report: Report, epochs: int) -> None:
    console = open_console()
    _explain(console, report)
    heading = f"  {report.policy}, {wording.setting(report)}, {epochs} epoch{'s' * (epochs != 1)}: "
    summary = literal(heading + wording.logs_line(report.metrics["candidate"]), "bold")
    console.print(Text.assemble(_badge(report.verdict), summary), soft_wrap=True)


def _explain(console: Console, report: Report) -> None:
    told = {culprit.message for culprit in report.culprits}
    alarms = [finding for finding in wording.by_severity(report) if finding.status in ("fail", "warn")]
    for finding in alarms:
        if finding.message not in told:
            _print_finding(console, finding, "at")
    for culprit in report.culprits:
        source = f" ({wording.nearby(culprit.source)})" if culprit.source else ""
        _paragraph(console, literal(f"Culprit {culprit.where}{source}: {culprit.cause}", "bold"), culprit.message)
    if repair := report.repair:
        console.print(literal(f"Repair, {report.confirmation}", "bold"))
        for line in wording.repair_lines(repair, report.policy):
            say(f"  {line}")
    # A failed audit stops at its first fault, and the verdict line says as much.
    if unexamined := wording.unexamined_lines(report) * report.passed:
        _paragraph(console, literal("Not examined", "bold"), "\n".join(unexamined))
    if worth := report.worth():
        _paragraph(console, literal(WORTH, "bold"), "\n".join(worth))
    if alarms or report.culprits or report.repair or unexamined or worth:
        console.print()


def _print_verdicts(console: Console, header: list[str], rows: list[list[str]]) -> None:
    console.print()
    _print_table(console, ["", *header[1:]], rows, range(2, len(header)), badged=True)


def print_summary(summary: Summary) -> None:
    console = open_console()
    header, rows = wording.summary_table(summary)
    _print_verdicts(console, header, rows)
    for comparison in summary.comparisons:
        if comparison.verdict != "pass":
            _paragraph(console, literal(comparison.name, "bold"), wording.explanation(comparison))
    if summary.missing:
        _paragraph(console, literal("Missing jobs", "bold"), "\n".join(summary.missing))
    header, rows = wording.ranking_table(summary)
    _print_table(console, header, rows, range(2, len(header)))
    for line in wording.ranking_lines(summary):
        say(line)
    for note in (wording.summary_method(summary), *summary.notes):
        _print_trimmed(console, Padding(literal(note, "dim"), 0))
    console.print()
    headline = literal(f"  {wording.summary_headline(summary)}", "bold")
    console.print(Text.assemble(_badge(summary.verdict), headline), soft_wrap=True)


def print_calibration(result: Calibration) -> None:
    console = open_console()
    rows = []
    for name, one in result.quantities.items():
        pair = [f"{one.tolerance.rtol:g}", f"{one.tolerance.atol:g}"] if one.tolerance else [one.condition, ""]
        rows.append([name, *pair, *map(number, (one.error, one.sensitivity, one.limit))])
    _print_table(console, ["", "rtol", "atol", "error in roundoffs", "sensitivity", "limit"], rows)
    shares = {"caught": result.mutants, "caught by yours": result.given.validation.mutants if result.given else {}}
    shares = {title: column for title, column in shares.items() if column}
    bugs = dict.fromkeys(name for column in shares.values() for name in column)
    rows = [[bug, *(percent(column[bug]) if bug in column else "" for column in shares.values())] for bug in bugs]
    _print_table(console, ["planted bug", *shares], rows)
    _print_accumulation(console, result)
    for finding in result.findings:
        if finding.status != "pass" or finding.where is None:
            _print_finding(console, finding, "of")
    for failure in result.failures:
        say("\n".join(["", *failure.lines()]))
    how = ", ".join(filter(None, (result.backend, result.execution)))
    heading = f"  {result.operator}, {result.policy}, seed {result.seed}, {result.device} ({how}): "
    console.print()
    summary = literal(heading + str(result.tolerance or "no tolerance"), "bold")
    console.print(Text.assemble(_badge(result.verdict), summary), soft_wrap=True)


def _print_accumulation(console: Console, result: Calibration) -> None:
    def cell(error: float | None) -> str:
        if error is None:
            return "cannot run"
        return f"{'wide' if error <= ROUNDED_ONCE else 'half'} ({number(error)})"

    modes = next(iter(result.accumulation.values()), {})
    rows = [[name, *map(cell, errors.values())] for name, errors in result.accumulation.items()]
    _print_table(console, ["accumulator (error in roundoffs)", *modes], rows)


def print_calibrations(rows: list[CalibrationRow]) -> None:
    console = open_console()
    _print_verdicts(console, *table(rows))
    for row in rows:
        if row.verdict != "pass":
            _paragraph(console, literal(row.name, "bold"), row.message)
