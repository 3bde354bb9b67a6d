"""The trade of a coarse format is told as a table of the points that the search measured."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpexp.reports import wording
from mpexp.reports.document import Block, Column, Fold, Paragraph, Row, Table, badge

if TYPE_CHECKING:
    from mpexp.report import Report

METHOD = (
    "Layers are left out in the order of their rank. The harm is the worst of the predictions, the metrics and the "
    "loss, as a multiple of its margin."
)


def share_title(report: Report) -> str:
    return f"{'work' if report.emulated else 'weights'} in {report.policy}"


def trade_blocks(report: Report) -> list[Block]:
    curve = report.repair.curve if report.repair else ()
    columns = [Column(), *(Column(title, "number") for title in ("layers left out", share_title(report), "harm"))]
    rows = [
        Row(
            [
                badge("pass" if one.holds else "fail"),
                str(one.left_out),
                wording.share_text(one.share),
                f"{one.harm:.2f}",
            ]
        )
        for one in curve
    ]
    return [Fold("The trade", [Table(columns, rows), Paragraph(METHOD, quiet=True)], is_open=True)] if curve else []
