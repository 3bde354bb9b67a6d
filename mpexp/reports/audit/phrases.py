"""These phrases state a report's verdict: what was judged, how much was seen, and what to do next."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from mpexp.reports import wording

if TYPE_CHECKING:
    from mpexp.report import Report

STATUSES = {"fail": "failed", "warn": "warned", "pass": "passed", "skip": "skipped"}
"""The most severe comes first."""
MOST_UNEXAMINED = 3


def pinned(subject: str, report: Report) -> str:
    """The subject is followed by the pins that the verdict rests on."""
    pins = wording.pins_text(report.policy, report.keep_float32, report.keep_bfloat16)
    return wording.with_pins(wording.marked(subject, report.emulated), pins)


def subject(report: Report) -> str:
    setting = wording.setting(report.seed, report.device, report.backend, report.execution)
    return f"{pinned(report.policy, report)}, {setting}"


def facts(report: Report) -> str:
    """The facts are the tally of the checks, and what it is about."""
    return "; ".join(filter(None, [_tally(report), *_coverage(report)]))


def _tally(report: Report) -> str:
    counts: Counter[str] = Counter(finding.status for finding in report.findings)
    return ", ".join(f"{counts[status]} {word}" for status, word in STATUSES.items() if counts[status])


def _coverage(report: Report) -> list[str]:
    coverage = report.coverage
    if coverage is None:
        return []
    parts = [f"examined {coverage.origin}"] if coverage.origin else []
    if coverage.rows:
        parts.append(f"{coverage.rows:,} rows compared")
    if coverage.work_share is not None:
        share = wording.share_text(coverage.work_share)
        parts.append(f"{share} of the work in {wording.precision_name(report.policy)}")
    if coverage.weight_share is not None:
        parts.append(f"{wording.share_text(coverage.weight_share)} of the weights in {report.policy}")
    places = coverage.unexamined_places
    if places:
        named = ", ".join(places[:MOST_UNEXAMINED])
        rest = f" and {len(places) - MOST_UNEXAMINED} more" if len(places) > MOST_UNEXAMINED else ""
        parts.append(f"not examined: {named}{rest}")
    return parts


def next_step(report: Report) -> str:
    if report.verdict == "error":
        return "The audit could not run, so it says nothing about the precision."
    if report.passed:
        return _after_a_pass(report)
    step = _after_a_failure(report)
    if report.culprits:
        return step
    if report.is_coarse:
        return f"No layer was shown to lose more than {report.policy} explains. {step}"
    return f"No culprit was found. {step}"


def _after_a_pass(report: Report) -> str:
    if report.is_scan and report.is_coarse:
        return "With these weights and on these rows, the outcome is within its margins."
    if report.is_scan:
        return "No harm found in predicting with these weights. Training was not examined: audit it before you train."
    if any(finding.status == "warn" for finding in report.findings):
        return "No harm found on this seed. Read the warnings: they are risks that did no harm here."
    return "No harm found on this seed. To show that training is as good, sweep several: -m seed=0,1,2,3,4"


def _after_a_failure(report: Report) -> str:
    repair = report.repair
    if repair is None and report.culprits:
        return f"Start with {report.culprits[0].where}. repair=true searches for the smallest fix and confirms it."
    if repair is None and report.is_coarse:
        return "repair=true measures the harm as layers are left out, and confirms the cheapest point that holds."
    if repair is None:
        return "Start with the first failed check."
    if not repair.verified:
        first = "culprit" if report.culprits else "failed check"
        return f"No repair was confirmed. Start from the advice and the first {first}."
    if report.is_diagnosis:
        return "Apply the repair. The step that failed passes with it; audit it before the next long run."
    condition = " and TensorFloat-32 off" if repair.needs_true_float32 else ""
    return f"Apply the repair. A whole {'scan' if report.is_scan else 'audit'} passed with it{condition}."
