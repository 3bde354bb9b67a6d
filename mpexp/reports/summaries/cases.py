"""For CI, a sweep is one case for each of its comparisons."""

from collections.abc import Sequence

from mpexp.reports.summaries.sweep import explanation, pins_of
from mpexp.reports.writers.junit import Case, Suite
from mpexp.sweeps.calibrations import CalibrationRow
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.summary import Summary

SUITE = "mpexp.sweep"


def summary_suite(summary: Summary, strict: bool) -> Suite:
    cases = []
    for one in summary.comparisons:
        status = "fail" if strict and one.verdict == "inconclusive" else one.verdict
        # The pins stay out of the name, by which CI follows a case.
        message = f"Pins: {pins_of(one)}. {explanation(one)}" if pins_of(one) else explanation(one)
        cases.append(_over_seeds(one.outcomes, one.name, status, message))
    return Suite(SUITE, cases)


def calibrations_suite(rows: Sequence[CalibrationRow]) -> Suite:
    return Suite(SUITE, [_over_seeds(row.outcomes, row.name, row.verdict, row.message) for row in rows])


def _over_seeds(outcomes: Sequence[Outcome], name: str, status: str, message: str) -> Case:
    model = outcomes[0].name.partition(f" {outcomes[0].report.policy} ")[0]
    times = [outcome.seconds for outcome in outcomes if outcome.seconds is not None]
    return Case(f"{SUITE}.{model}", name, status, message, sum(times) if times else None)
