"""This writer gives JUnit XML for CI, from a list of cases."""

from typing import NamedTuple
from xml.etree import ElementTree

from mpexp.reports.wording import printable

ELEMENTS = {"fail": "failure", "error": "error", "skip": "skipped", "inconclusive": "skipped"}


class Case(NamedTuple):
    """CI follows a case from build to build by its `group` and `name`."""

    group: str
    name: str
    status: str
    message: str
    seconds: float | None


class Suite(NamedTuple):
    name: str
    cases: list[Case]


def _time(seconds: float | None) -> dict[str, str]:
    return {} if seconds is None else {"time": f"{seconds:.3f}"}


def junit(content: Suite) -> str:
    name, cases = content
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
