"""Summaries to paste into a pull request."""

import re
from collections.abc import Iterable, Sequence

from mpexp.report import Report
from mpexp.reports import wording
from mpexp.reports.messages import printable
from mpexp.sweeps.calibrations import CalibrationRow, table
from mpexp.sweeps.summary import Summary
from mpexp.worth import WORTH

# An underscore inside a word is plain text already, and policy names are full of them.
SPECIAL = re.compile(r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def _text(text: object) -> str:
    return SPECIAL.sub(lambda match: f"\\{match[0]}", " ".join(printable(text).splitlines()))


def _block(lines: Iterable[str]) -> str:
    body = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}\n{body}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def report_markdown(report: Report) -> str:
    parts = [f"## {report.verdict.upper()}: {report.policy}, {_text(wording.setting(report))}"]
    parts.append(_text(wording.next_step(report)))
    if report.extent:
        parts.append(f"**Coverage** {_text(report.extent)}")
        parts += [f"- {_text(line)}" for line in wording.unexamined_lines(report)]
    if report.error:
        parts.append(_block([report.error]))
    for culprit in report.culprits:
        source = f" ({wording.nearby(culprit.source)})" if culprit.source else ""
        parts.append(f"**Culprit** {_text(f'{culprit.where}{source}, {culprit.cause}. {culprit.message}')}")
    if repair := report.repair:
        parts += [f"**Repair**, {report.confirmation}:"]
        parts += [_block(wording.repair_lines(repair, report.policy))]
    if rows := wording.metric_rows(report):
        sides = list(dict.fromkeys(["float32", report.policy]))
        parts.append(_table(["", *sides], [row[: 1 + len(sides)] for row in rows]))
    if worth := report.worth():
        parts += [f"**{WORTH}**", "\n".join(f"- {_text(line)}" for line in worth)]
    header = ["", "check", "value", "limit", "where", "detail"]
    findings = [
        [one.status.upper(), one.check, *map(wording.number, (one.value, one.limit)), one.where or "", one.message]
        for one in wording.by_severity(report)
    ]
    if alarms := [row for row in findings if row[0] in ("FAIL", "WARN")]:
        parts.append(_table(header, alarms))
    if rest := findings[len(alarms) :]:
        parts.append(
            f"<details><summary>{len(rest)} passed or skipped</summary>\n\n{_table(header, rest)}\n\n</details>"
        )
    return "\n\n".join(parts) + "\n"


def summary_markdown(summary: Summary) -> str:
    parts = [f"## {summary.verdict.upper()}: {wording.summary_headline(summary)}"]
    parts.append(_table(*wording.summary_table(summary)))
    for comparison in summary.comparisons:
        if comparison.verdict != "pass":
            parts.append(f"**{_text(comparison.name)}**: {_text(wording.explanation(comparison))}")
    if summary.missing:
        parts.append(f"**Missing jobs**: {_text('; '.join(summary.missing))}")
    if (ranked := wording.ranking_table(summary))[1]:
        parts.append(_table(*ranked))
    parts += map(_text, (*wording.ranking_lines(summary), wording.summary_method(summary), *summary.notes))
    return "\n\n".join(parts) + "\n"


def calibrations_markdown(rows: list[CalibrationRow]) -> str:
    reasons = [f"**{_text(row.name)}**: {_text(row.message)}" for row in rows if row.verdict != "pass"]
    return "\n\n".join([_table(*table(rows)), *reasons]) + "\n"
