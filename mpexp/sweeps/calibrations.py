"""The answer of a sweep of calibrations: for each operator and policy, a tolerance that covers all its seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mpexp.report import SCHEMA_VERSION, plain
from mpexp.sweeps.groups import Group, group
from mpexp.sweeps.outcome import Outcome, worst

JUDGEMENTS = ("sound", "too loose", "flaky")
"""The judgements of a given tolerance, the best first."""


@dataclass(frozen=True)
class CalibrationRow:
    operator: str
    policy: str
    overrides: tuple[str, ...]
    verdict: str
    message: str
    seeds: tuple[int, ...]
    run_ids: tuple[str | None, ...]
    tolerance: dict[str, float] | None
    """The largest of the seeds'. None unless every seed gave one, like the next two."""
    flake_rate_bound: float | None
    mutants: dict[str, float]
    """Each bug's lowest caught share, under its own seed's tolerance."""
    judgement: str | None
    """The worst judgement of a tolerance that the user gave."""
    outcomes: tuple[Outcome, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return " ".join(
            (self.operator, self.policy, *(one for one in self.overrides if not one.startswith("operator=")))
        )


def summarise_calibrations(outcomes: Sequence[Outcome]) -> list[CalibrationRow]:
    return [_row(samples) for samples in group(outcomes)]


def _row(samples: Group) -> CalibrationRow:
    reports = [outcome.report for outcome in samples.outcomes]
    results = [outcome.calibration or {} for outcome in samples.outcomes]
    verdict = worst(report.verdict for report in reports)
    first = next(report for report in reports if report.verdict == verdict)
    reasons = [
        " ".join(filter(None, [one.where and f"{one.where}:", one.message]))
        for one in first.findings
        if one.status == "fail"
    ]
    complete = all(result.get("tolerance") for result in results)
    judgements = [result["given"]["judgement"] for result in results if result.get("given")]
    return CalibrationRow(
        operator=samples.outcomes[0].settings.get("operator", ""),
        policy=samples.policy,
        overrides=samples.overrides,
        verdict=verdict,
        message="Every seed passed." if verdict == "pass" else f"Seed {first.seed}: {first.error or reasons[0]}",
        seeds=tuple(report.seed for report in reports),
        run_ids=tuple(report.run_id for report in reports),
        tolerance=_merged(results, "tolerance", max) if complete else None,
        flake_rate_bound=max(result["flake_rate_bound"] for result in results) if complete else None,
        mutants=_merged(results, "mutants", min) if complete else {},
        judgement=max(judgements, key=JUDGEMENTS.index, default=None),
        outcomes=samples.outcomes,
    )


def _merged(results: list[dict[str, Any]], key: str, pick: Any) -> dict[str, float]:
    return {name: pick(result[key][name] for result in results) for name in results[0][key]}


def summary_dict(rows: list[CalibrationRow], run_id: str | None) -> dict[str, Any]:
    """Gives the content of `summary.json`."""
    policies = {row.policy: worst(one.verdict for one in rows if one.policy == row.policy) for row in rows}
    return plain(
        {
            "schema_version": SCHEMA_VERSION,
            "verdict": worst(policies.values()),
            "run_id": run_id,
            "comparisons": [{key: value for key, value in vars(row).items() if key != "outcomes"} for row in rows],
            "policies": {name: {"verdict": verdict} for name, verdict in policies.items()},
        }
    )
