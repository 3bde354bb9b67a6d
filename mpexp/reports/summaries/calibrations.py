"""This module composes the document of one calibration, and that of a sweep of them."""

from collections.abc import Sequence
from functools import partial

from mpexp.calibration.findings import percent
from mpexp.calibration.result import Calibration
from mpexp.reports.audit.composer import finding_card
from mpexp.reports.document import (
    Badge,
    Block,
    Code,
    Column,
    Document,
    Drawing,
    Figure,
    Heading,
    Paragraph,
    Row,
    Section,
    Table,
    Verdict,
    badge,
)
from mpexp.reports.summaries.sweep import problem_card
from mpexp.reports.wording import number, setting
from mpexp.sweeps.calibrations import CalibrationRow
from mpexp.sweeps.outcome import worst

ROUNDED_ONCE = 2
"""A sum that is kept in float32 and rounded at the end stays within this many roundoffs."""
MEANING = (
    "Each tolerance is the largest that any of its seeds called for, and holds for the output on the device that "
    "measured it."
)
CONFIDENCE = "With 95% confidence, a test with that tolerance fails a correct layer no more often than the flake bound."


def calibration_document(result: Calibration) -> Document:
    where = setting(result.seed, result.device, result.backend, result.execution)
    subject = f"{result.operator}, {result.policy}, {where}"
    cards = [finding_card(one, "of") for one in result.findings if one.status != "pass" or one.where is None]
    sections = [
        Section([*cards, *(Code(["", *failure.lines()]) for failure in result.failures)]),
        Section([_quantities(result), _caught(result), _accumulators(result)]),
    ]
    return Document(Verdict(result.verdict, subject, str(result.tolerance or "no tolerance")), sections)


def calibrations_document(rows: Sequence[CalibrationRow]) -> Document:
    passed = sum(row.verdict == "pass" for row in rows)
    subject = f"{passed} of {len(rows)} calibrations passed"
    sections = [
        Section([problem_card(row.name, row.verdict, row.message) for row in rows if row.verdict != "pass"]),
        Section([_tolerances(rows), Paragraph(CONFIDENCE, quiet=True)]),
        Section([Drawing(partial(_draw_tolerances, rows)), Drawing(partial(_planted_bugs, rows))]),
    ]
    return Document(Verdict(worst(row.verdict for row in rows), subject, advice=MEANING), sections)


def _numbers(*titles: str) -> list[Column]:
    return [Column(title, "number") for title in titles]


def _quantities(result: Calibration) -> Table:
    rows = []
    for name, one in result.quantities.items():
        pair = [f"{one.tolerance.rtol:g}", f"{one.tolerance.atol:g}"] if one.tolerance else [one.condition, ""]
        rows.append(Row([name, *pair, *map(number, (one.error, one.sensitivity, one.limit))]))
    return Table([Column(), *_numbers("rtol", "atol", "error in roundoffs", "sensitivity", "limit")], rows)


def _caught(result: Calibration) -> Table:
    shares = {"caught": result.mutants, "caught by yours": result.given.validation.mutants if result.given else {}}
    shares = {title: column for title, column in shares.items() if column}
    bugs = dict.fromkeys(name for column in shares.values() for name in column)
    rows = [Row([bug, *(percent(column[bug]) if bug in column else "" for column in shares.values())]) for bug in bugs]
    return Table([Column("planted bug"), *_numbers(*shares)], rows)


def _accumulators(result: Calibration) -> Table:
    def cell(error: float | None) -> str:
        if error is None:
            return "cannot run"
        return f"{'wide' if error <= ROUNDED_ONCE else 'half'} ({number(error)})"

    modes = next(iter(result.accumulation.values()), {})
    rows = [Row([name, *map(cell, errors.values())]) for name, errors in result.accumulation.items()]
    return Table([Column("accumulator (error in roundoffs)"), *_numbers(*modes)], rows)


def _tolerances(rows: Sequence[CalibrationRow]) -> Table:
    columns = [Column(), Column("calibration", "name")]
    columns += _numbers("seeds", "rtol", "atol", "flake bound", "bugs always caught")
    if any(row.judgement for row in rows):
        columns += _numbers("given tolerance")
    return Table(columns, [Row(_tolerance_cells(row)[: len(columns)]) for row in rows])


def _tolerance_cells(row: CalibrationRow) -> list[str | Badge]:
    figures = ["", "", "", ""]
    if row.tolerance and row.flake_rate_bound:
        caught = f"{sum(share == 1 for share in row.mutants.values())} of {len(row.mutants)}"
        figures = [*(f"{value:g}" for value in row.tolerance.values()), percent(row.flake_rate_bound), caught]
    return [badge(row.verdict), row.name, str(len(row.seeds)), *figures, row.judgement or ""]


def _draw_tolerances(rows: Sequence[CalibrationRow]) -> list[Block]:
    from mpexp.reports.charts import canvas
    from mpexp.reports.summaries.charts import tolerance_chart

    with canvas.styled():
        chart = tolerance_chart(rows)
    if chart is None:
        return []
    caption = "One mark for each seed. A tolerance of zero, which an exact result gets, is not drawn."
    return [Heading("Tolerances"), Paragraph(caption, quiet=True), Figure(chart)]


def _planted_bugs(rows: Sequence[CalibrationRow]) -> list[Block]:
    lines = []
    for row in rows:
        for index, (bug, share) in enumerate(sorted(row.mutants.items(), key=lambda item: item[1])):
            caught = Badge(percent(share), "warn") if share < 1 else percent(share)
            lines.append(Row([row.name if index == 0 else "", bug, caught]))
    if not lines:
        return []
    caption = "The share of trials on which the tolerance caught each bug, on the seed where it did worst."
    columns = [Column("calibration", "name"), Column("bug", "name"), Column("caught", "number")]
    return [Heading("Planted bugs"), Paragraph(caption, quiet=True), Table(columns, lines)]
