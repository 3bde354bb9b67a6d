"""JUnit XML for CI: a test case for each finding of an audit, or for each comparison of a sweep."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from mpexp.report import Report
from mpexp.reports import wording
from mpexp.reports.messages import printable
from mpexp.sweeps.calibrations import CalibrationRow
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.summary import Summary

ELEMENTS = {"fail": "failure", "error": "error", "skip": "skipped", "inconclusive": "skipped"}


class Case(NamedTuple):
    """CI follows a case from build to build by its `group` and `name`."""

    group: str
    name: str
    status: str
    message: str
    seconds: float | None


def report_junit(report: Report, *, name: str | None = None, seconds: float | None = None) -> str:
    """`name` is the job's, which begins with its model. Its `seconds` go to the verdict, as checks share the work."""
    group = ".".join(["mpexp", *(name or f"{report.policy} seed={report.seed}").split()])
    # The verdict is a case of its own, so that CI sees the culprit, and an audit that never reached its checks.
    cases = [Case(group, "verdict", report.verdict, repr(report), seconds)]
    for one in report.findings:
        cases.append(Case(group, f"{one.check} at {one.where}" if one.where else one.check, one.status, one.message, 0))
    return _suite(group, cases)


def summary_junit(summary: Summary, strict: bool) -> str:
    cases = []
    for one in summary.comparisons:
        status = "fail" if strict and one.verdict == "inconclusive" else one.verdict
        cases.append(_over_seeds(one.outcomes, one.name, status, wording.explanation(one)))
    return _suite("mpexp.sweep", cases)


def calibrations_junit(rows: list[CalibrationRow]) -> str:
    return _suite("mpexp.sweep", [_over_seeds(row.outcomes, row.name, row.verdict, row.message) for row in rows])


def _over_seeds(outcomes: Sequence[Outcome], name: str, status: str, message: str) -> Case:
    model = outcomes[0].name.partition(f" {outcomes[0].report.policy} ")[0]
    times = [outcome.seconds for outcome in outcomes if outcome.seconds is not None]
    return Case(f"mpexp.sweep.{model}", name, status, message, sum(times) if times else None)


def _time(seconds: float | None) -> dict[str, str]:
    return {} if seconds is None else {"time": f"{seconds:.3f}"}


def _suite(name: str, cases: list[Case]) -> str:
    kinds = [ELEMENTS.get(case.status) for case in cases]
    totals = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {"tests": str(len(cases))} | {total: str(kinds.count(kind)) for total, kind in totals.items()}
    time = _time(sum(case.seconds or 0 for case in cases) or None)
    root = ElementTree.Element("testsuites", time)
    suite = ElementTree.SubElement(root, "testsuite", {"name": printable(name), **counts, **time})
    for (group, title, status, message, seconds), kind in zip(cases, kinds, strict=True):
        identity = {"classname": printable(group), "name": printable(title)}
        case = ElementTree.SubElement(suite, "testcase", identity | _time(seconds))
        text = printable(message)
        if kind:
            ElementTree.SubElement(case, kind, message=text.partition("\n")[0]).text = text
        else:
            ElementTree.SubElement(case, "system-out").text = f"Warning: {text}" if status == "warn" else text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
