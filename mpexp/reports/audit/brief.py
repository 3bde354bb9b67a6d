"""A report has three short forms: its `repr`, its line in a sweep, and its cases for CI."""

from __future__ import annotations

import textwrap
from pathlib import PurePath
from typing import TYPE_CHECKING

from mpexp.reports import wording
from mpexp.reports.audit.phrases import pinned
from mpexp.reports.document import Verdict
from mpexp.reports.writers.junit import Case, Suite

if TYPE_CHECKING:
    from mpexp.report import Repair, Report

PYTEST_REPR_LIMIT = 240
SHORTEST_DETAIL = 40


def gist(report: Report) -> str:
    """The gist is short enough for pytest to show whole when it is an assertion's message."""
    head = f"{report.verdict.upper()}: {pinned(report.policy, report)}"
    problems = (f"{finding.check}: {finding.message}" for finding in report.findings if finding.status == "fail")
    detail = report.error or next(problems, "")
    if report.culprits:
        culprit = report.culprits[0]
        line = culprit.source or culprit.created_at
        source = f" ({PurePath(line).name})" if line else ""
        head += f", {culprit.cause} in {culprit.where}{source}"
        detail = culprit.message
    tail = _fix(report.repair) if report.repair and report.repair.verified else ""
    room = max(PYTEST_REPR_LIMIT - len(head) - len(tail) - 2, SHORTEST_DETAIL)
    return "\n".join(filter(None, [head, textwrap.shorten(detail, room, placeholder=" ..."), tail]))


def _fix(repair: Repair) -> str:
    steps = [f"keep {phrase}" for phrase in wording.pin_phrases(repair.keep_float32, repair.keep_bfloat16)]
    if repair.needs_true_float32:
        steps.append("turn TensorFloat-32 off")
    # A full stop after an override would be copied with it.
    end = "." if steps else ""
    return f"Fix: {' and '.join(filter(None, [repair.change, *steps]))}{end}"


def job_verdict(name: str, report: Report) -> Verdict:
    if report.error:
        reason = report.error.partition("\n")[0]
    elif report.culprits:
        reason = report.culprits[0].where
    else:
        reason = ", ".join(report.failed_checks)
    return Verdict(report.verdict, pinned(name, report), reason)


def report_suite(report: Report, *, name: str | None = None, seconds: float | None = None) -> Suite:
    """`name` is the job's, which begins with its model. Its `seconds` go to the verdict, as checks share the work."""
    group = ".".join(["mpexp", *(name or f"{report.policy} seed={report.seed}").split()])
    # The verdict is a case of its own, so that CI sees the culprit, and an audit that never reached its checks.
    cases = [Case(group, "verdict", report.verdict, gist(report), seconds)]
    for one in report.findings:
        cases.append(Case(group, f"{one.check} at {one.where}" if one.where else one.check, one.status, one.message, 0))
    return Suite(group, cases)
