"""This module composes the document of an audit, a scan, a diagnosis or a training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpexp.formats.recipes import Recipe
from mpexp.parts.catalogue import CAUSES
from mpexp.reports import wording
from mpexp.reports.audit import phrases
from mpexp.reports.audit.gain import gain_lines
from mpexp.reports.audit.repair import repair_card
from mpexp.reports.audit.trade import trade_blocks
from mpexp.reports.document import (
    Badge,
    Block,
    Card,
    Code,
    Column,
    Document,
    Drawing,
    Fold,
    FoldedRows,
    Items,
    Link,
    More,
    Paragraph,
    Piece,
    Row,
    Section,
    Span,
    Table,
    Verdict,
    badge,
    with_operations,
)
from mpexp.reports.traces import Traces, traces_of
from mpexp.worth import CPU_TIMINGS

if TYPE_CHECKING:
    from mpexp.report import Culprit, Finding, Report

CULPRITS_IN_VIEW = 4
ALARMS_IN_VIEW = 8
ALARMS = ("fail", "warn")
QUALITY_METRICS = {
    "final_loss": "training loss, last epoch",
    "val_loss": "validation loss",
    "val_accuracy": "validation accuracy",
}
SERVING_METRICS = {
    "top_agreement": "same top prediction",
    "largest_probability_change": "largest change in a probability",
    "predict_seconds": "latency of a batch, here",
    "weight_bytes": "size of the weights",
}
COST_METRICS = {"step_seconds": "step time", "peak_memory_bytes": "peak memory"}
CHECK_COLUMNS = Column(), Column("check"), Column("value", "number"), Column("limit", "number"), Column("where", "name")


def audit_document(report: Report, name: str = "", traces: Traces | None = None) -> Document:
    """Composes the document of a report.

    `name` is the job's. The charts are of `traces`, or else of the evidence that the report still holds.
    """

    def draw() -> list[Block]:
        from mpexp.reports.audit.drawings import audit_drawings

        drawn = traces or (traces_of(report.evidence) if report.evidence else Traces())
        return audit_drawings(report, drawn)

    verdict = Verdict(
        status=report.verdict,
        subject=phrases.subject(report),
        facts=phrases.facts(report),
        advice=phrases.next_step(report),
        is_urgent=not report.passed,
        name=phrases.pinned(name or report.policy, report),
    )
    sections = [
        Section(_causes(report), "left"),
        Section(_alarms(report), "left"),
        Section([*trade_blocks(report), *_emulation(report), *_unexamined(report), *_gain(report)], "left"),
        Section([_checks(report)], "right", is_detail=True),
        Section(_metrics(report), "right"),
        Section([Drawing(draw)]),
    ]
    return Document(verdict, sections)


def training_document(report: Report, name: str, epochs: int, logs: dict[int, dict[str, float]]) -> Document:
    """Composes the document of a training. `logs` are by step."""

    def draw() -> list[Block]:
        from mpexp.reports.audit.drawings import training_drawings

        return training_drawings(logs)

    verdict = Verdict(
        status=report.verdict,
        subject=f"{phrases.subject(report)}, {epochs} {'epoch' if epochs == 1 else 'epochs'}",
        facts=wording.logs_line(report.metrics.get("candidate", {})),
        name=phrases.pinned(name, report),
    )
    # A training's first failure says at which step it went wrong, which its culprit does not.
    alarms = _alarms(report, failures_in_view=1)
    return Document(
        verdict, [Section(_causes(report)), Section([*alarms, *_emulation(report)]), Section([Drawing(draw)])]
    )


def finding_card(finding: Finding, preposition: str = "at") -> Card:
    title: list[Piece] = [badge(finding.status), " ", Span(finding.check, "strong")]
    if finding.where:
        title += [f" {preposition} ", Span(finding.where, "quiet")]
    return Card(tuple(title), [Paragraph(finding.message)], finding.status)


def _causes(report: Report) -> list[Block]:
    blocks: list[Block] = [Code([report.error])] if report.error else []
    blocks += _first_few([_culprit_card(one) for one in report.culprits], CULPRITS_IN_VIEW, "more culprits")
    if report.repair:
        blocks.append(repair_card(report, report.repair))
    return blocks


def _culprit_card(culprit: Culprit) -> Card:
    title: list[Piece] = [Span("Culprit", "strong"), " ", Span(culprit.where, "name")]
    places = [wording.nearby(culprit.source)] if culprit.source else []
    if culprit.created_at and culprit.created_at != culprit.source:
        file, _, line = culprit.created_at.rpartition(":")
        is_same_file = (culprit.source or "").startswith(f"{file}:")
        places.append(f"created in line {line}" if is_same_file else f"created at {wording.nearby(culprit.created_at)}")
    if places:
        title += [" ", Span(f"({', '.join(places)})", "quiet")]
    blocks = [Paragraph(text) for text in (with_operations(culprit.message, culprit.where), culprit.remedy) if text]
    return Card((*title, f": {culprit.cause}"), [*blocks, manual_link(culprit)], "fail")


def manual_link(culprit: Culprit) -> Paragraph:
    return Paragraph(("An example and its fix: ", Link(CAUSES, culprit.section)), quiet=True, wraps=False)


def _alarms(report: Report, failures_in_view: int = 0) -> list[Block]:
    """A failure or a warning gets a card, unless a culprit's card has its message already."""
    alarms = [one for one in _by_severity(report) if one.status in ALARMS]
    alarms = [one for one in alarms if not any(_tells(culprit, one) for culprit in report.culprits)]
    # One fault fails many checks, and its culprit is what to act on.
    failed = [one for one in alarms if one.status == "fail" and report.culprits][failures_in_view:]
    cards = _first_few([finding_card(one) for one in alarms if one not in failed], ALARMS_IN_VIEW, "more messages")
    names = ", ".join(dict.fromkeys(one.check for one in failed))
    folded = [More(f"It also fails {names}", list(map(finding_card, failed)))] if failed else []
    return [*cards[:failures_in_view], *folded, *cards[failures_in_view:]]


def _tells(culprit: Culprit, finding: Finding) -> bool:
    is_quoted = culprit.where == finding.where and finding.message in culprit.message
    return is_quoted or culprit.message == finding.message


def _first_few(cards: Sequence[Block], count: int, rest: str) -> list[Block]:
    if len(cards) <= count:
        return list(cards)
    return [*cards[:count], More(f"{len(cards) - count} {rest}", cards[count:])]


def _unexamined(report: Report) -> list[Block]:
    places: dict[str, list[str]] = {}
    for one in report.coverage.unexamined if report.coverage else ():
        places.setdefault(one.reason, []).append(one.where)
    lines = [f"{', '.join(names)}: {reason}" for reason, names in places.items()]
    # A failed audit stops at its first fault, and the verdict line says as much.
    return [Fold("Not examined", [Items(lines)], is_open=report.passed)] if lines else []


def _emulation(report: Report) -> list[Block]:
    if report.recipe is None:
        return []
    told = (
        f"{report.policy} is emulated: the operands of each dense layer's products are rounded, and summed in float32."
    )
    return [Paragraph(f"{told} {Recipe.from_dict(report.recipe)}", quiet=True)]


def _gain(report: Report) -> list[Block]:
    lines = gain_lines(report)
    return [Fold("Is it worth it?", [Items(lines)], is_open=True)] if lines else []


def _by_severity(report: Report) -> list[Finding]:
    return sorted(report.findings, key=lambda finding: list(phrases.STATUSES).index(finding.status))


def _checks(report: Report) -> Table:
    findings = _by_severity(report)
    alarms = [Row(_check_cells(one)) for one in findings if one.status in ALARMS]
    others = [Row(_check_cells(one), one.message) for one in findings if one.status not in ALARMS]
    folded = []
    if len(alarms) > ALARMS_IN_VIEW:
        folded.append(FoldedRows(f"{len(alarms) - ALARMS_IN_VIEW} more failed or warned", alarms[ALARMS_IN_VIEW:]))
    if others:
        folded.append(FoldedRows(f"{len(others)} checks passed or skipped", others))
    return Table(CHECK_COLUMNS, alarms[:ALARMS_IN_VIEW], folded)


def _check_cells(finding: Finding) -> list[str | Badge]:
    value, limit = wording.number(finding.value), wording.number(finding.limit)
    return [badge(finding.status), finding.check, value, limit, finding.where or ""]


def _metrics(report: Report) -> list[Block]:
    baseline = report.metrics.get("baseline", {})
    sides = {"float32": baseline}
    sides.setdefault(report.policy, report.metrics.get("candidate", {}))
    if report.repair and report.repair.metrics:
        sides["repaired"] = report.repair.metrics
    further = [name for name in baseline if name.startswith("val_") and "loss" not in name]
    titles = QUALITY_METRICS | {name: _metric_title(name) for name in further} | SERVING_METRICS | COST_METRICS
    rows = [
        Row([title, *(wording.metric_text(name, values.get(name)) for values in sides.values())])
        for name, title in titles.items()
        if name in baseline or (name in SERVING_METRICS and name in sides[report.policy])
    ]
    blocks: list[Block] = [Table([Column(), *(Column(side, "number") for side in sides)], rows)]
    is_timed = "predict_seconds" in baseline or ("step_seconds" in baseline and not gain_lines(report))
    if report.device == "cpu" and is_timed:
        blocks.append(Paragraph(CPU_TIMINGS, quiet=True))
    return blocks


def _metric_title(name: str) -> str:
    return name.replace("val_", "validation ").replace("_", " ").replace("iou", "IoU")
