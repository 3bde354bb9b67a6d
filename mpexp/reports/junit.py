"""JUnit XML for CI: a test case for each finding of an audit, or for each comparison of a sweep."""

from xml.etree import ElementTree

from mpexp.report import Report
from mpexp.reports import wording
from mpexp.reports.messages import printable
from mpexp.sweeps.calibrations import CalibrationRow
from mpexp.sweeps.summary import Summary

ELEMENTS = {"fail": "failure", "error": "error", "skip": "skipped", "inconclusive": "skipped"}

Case = tuple[str, str, str]
"""The name, the status and the message."""


def report_junit(report: Report) -> str:
    cases: list[Case] = [
        (f"{one.check} at {one.where}" if one.where else one.check, one.status, one.message) for one in report.findings
    ]
    # The verdict is a case of its own, so that CI sees the culprit, and an audit that never reached its checks.
    return _suite(f"mpexp.{report.policy}.seed{report.seed}", [("verdict", report.verdict, repr(report)), *cases])


def summary_junit(summary: Summary, strict: bool) -> str:
    cases = [
        (one.name, "fail" if strict and one.verdict == "inconclusive" else one.verdict, wording.explanation(one))
        for one in summary.comparisons
    ]
    return _suite("mpexp.sweep", cases)


def calibrations_junit(rows: list[CalibrationRow]) -> str:
    return _suite("mpexp.sweep", [(row.name, row.verdict, row.message) for row in rows])


def _suite(name: str, cases: list[Case]) -> str:
    kinds = [ELEMENTS.get(status) for _, status, _ in cases]
    totals = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {total: str(kinds.count(kind)) for total, kind in totals.items()}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {"name": name, "tests": str(len(cases)), **counts})
    for (title, status, message), kind in zip(cases, kinds, strict=True):
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(title))
        text = printable(message)
        if kind:
            ElementTree.SubElement(case, kind, message=text.partition("\n")[0]).text = text
        else:
            ElementTree.SubElement(case, "system-out").text = f"Warning: {text}" if status == "warn" else text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
