"""Calibrations in the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from mpexp.calibration.findings import percent
from mpexp.calibration.result import Calibration
from mpexp.reports.messages import literal, open_console, say
from mpexp.reports.terminal import badge, new_table, paragraph, print_trimmed
from mpexp.reports.wording import number
from mpexp.sweeps.calibrations import CalibrationRow, table

ROUNDED_ONCE = 2
"""A sum that is kept in float32 and rounded at the end stays within this many roundoffs."""


def _print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = new_table(list(header), range(1, len(header)))
    for row in rows:
        grid.add_row(*map(literal, row))
    if grid.row_count:
        print_trimmed(console, grid)
        console.print()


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
            place = f" of {finding.where}" if finding.where else ""
            paragraph(
                console, Text.assemble(badge(finding.status), literal(f" {finding.check}{place}")), finding.message
            )
    for failure in result.failures:
        say("\n".join(["", *failure.lines()]))
    how = ", ".join(filter(None, (result.backend, result.execution)))
    heading = f"  {result.operator}, {result.policy}, seed {result.seed}, {result.device} ({how}): "
    console.print()
    summary = literal(heading + str(result.tolerance or "no tolerance"), "bold")
    console.print(Text.assemble(badge(result.verdict), summary), soft_wrap=True)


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
    header, lines = table(rows)
    grid = new_table(header, range(2, len(header)))
    for verdict, *cells in lines:
        grid.add_row(badge(verdict), *map(literal, cells))
    console.print()
    print_trimmed(console, grid)
    console.print()
    for row in rows:
        if row.verdict != "pass":
            paragraph(console, literal(row.name, "bold"), row.message)
