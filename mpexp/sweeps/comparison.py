"""The verdict on one policy under one combination of the other keys, over its seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpexp.report import Report, failed_checks
from mpexp.sweeps.groups import Group, is_emulated, name_of
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.roster import NOT_FINISHED
from mpexp.sweeps.statistics import MOST_SEEDS, Estimate, estimate, log_ratios

LOSS_METRICS = ("val_rescored_loss", "rescored_loss")


@dataclass(frozen=True)
class Comparison:
    policy: str
    overrides: tuple[str, ...]
    verdict: str
    message: str
    seeds: tuple[int, ...]
    loss_metric: str | None
    loss_ratio: float | None
    interval: tuple[float, float] | None
    seeds_needed: int | None
    validation_change: dict[str, float]
    """The mean of candidate less float32, for each `val_` metric."""
    failed_checks: dict[str, list[int]]
    """The seeds on which each check failed."""
    step_time_ratio: float | None
    peak_memory_bytes: dict[str, float] | None
    """The peak memory of `baseline` and `candidate`, where the device reports it."""
    outcomes: tuple[Outcome, ...] = field(repr=False)
    keep_float32: tuple[str, ...] = ()
    keep_bfloat16: tuple[str, ...] = ()
    """The verdict rests on both kinds of pins."""

    @property
    def name(self) -> str:
        return name_of(self.policy, self.overrides)

    @property
    def emulated(self) -> bool:
        return is_emulated(self.policy)

    def to_dict(self) -> dict[str, Any]:
        content = {name: value for name, value in vars(self).items() if name != "outcomes"}
        return {**content, "emulated": self.emulated, "run_ids": [outcome.report.run_id for outcome in self.outcomes]}


def paired_metric(reports: Sequence[Report], metric: str) -> np.ndarray:
    """Gives a row of float32's values and one of the candidate's, from the reports that have the metric for both."""
    sides = [[report.metrics.get(side, {}).get(metric) for side in ("baseline", "candidate")] for report in reports]
    return np.array([pair for pair in sides if None not in pair], np.float64).reshape(-1, 2).T


def compare(samples: Group, margin: float) -> Comparison:
    ran = [outcome for outcome in samples.outcomes if outcome.report.verdict != "error"]
    reports = [outcome.report for outcome in ran]
    metric = next((name for name in LOSS_METRICS if ran and paired_metric(reports, name).shape[1] == len(ran)), None)
    result = None
    if metric and samples.policy == "float32":
        result = Estimate("pass", 1.0, (1.0, 1.0))
    elif metric:
        initial = [outcome.curves.baseline[0] if outcome.curves else math.nan for outcome in ran]
        reference, candidate = paired_metric(reports, metric)
        result = estimate(log_ratios(reference, candidate, initial), margin)
    failed: dict[str, list[int]] = {}
    for report in reports:
        for check in failed_checks(report.findings):
            failed.setdefault(check, []).append(report.seed)
    validation = sorted({name for report in reports for name in report.metrics.get("candidate", {})})
    changes = {name: paired_metric(reports, name) for name in validation if name.startswith("val_")}
    times, memory = paired_metric(reports, "step_seconds"), paired_metric(reports, "peak_memory_bytes")
    times = times[:, (times > 0).all(axis=0)]
    verdict, message = _judge(samples, result, margin)
    # The seeds share their pins, but one that could not run may not have recorded them.
    pinned = (ran or samples.outcomes)[0].report
    with np.errstate(invalid="ignore"):
        return Comparison(
            policy=samples.policy,
            overrides=samples.overrides,
            verdict=verdict,
            message=message,
            seeds=tuple(outcome.report.seed for outcome in samples.outcomes),
            loss_metric=metric,
            loss_ratio=result.ratio if result else None,
            interval=result.interval if result else None,
            seeds_needed=result.seeds_needed if result and verdict == "inconclusive" else None,
            validation_change={name: float(np.mean(pair[1] - pair[0])) for name, pair in changes.items() if pair.size},
            failed_checks=failed,
            step_time_ratio=float(np.median(times[1] / times[0])) if times.size else None,
            peak_memory_bytes={"baseline": memory[0].max(), "candidate": memory[1].max()} if memory.size else None,
            outcomes=samples.outcomes,
            keep_float32=pinned.keep_float32,
            keep_bfloat16=pinned.keep_bfloat16,
        )


def _judge(samples: Group, result: Estimate | None, margin: float) -> tuple[str, str]:
    reports = [outcome.report for outcome in samples.outcomes]
    count, allowed = len(reports), f"the {margin * 100:g}% margin"
    trained = samples.outcomes[0].task == "train"
    absent = [str(report.seed) for report in reports if report.error == NOT_FINISHED]
    if absent:
        return "error", f"{len(absent)} of {count} seeds have not finished: {', '.join(absent)}."
    errors = [report for report in reports if report.verdict == "error"]
    if errors:
        return "error", f"{len(errors)} of {count} seeds could not run. Seed {errors[0].seed}: {errors[0].error}"
    failures = [report for report in reports if report.verdict == "fail"]
    if failures:
        how = "failed" if trained else f"failed the {samples.outcomes[0].task}"
        return "fail", f"{len(failures)} of {count} seeds {how}. {_first_cause(failures[0])}".strip()
    if trained:
        return "pass", "Every training stayed finite."
    if samples.policy == "float32":
        return "pass", "The reference. Its own checks passed."
    if all(report.is_scan for report in reports):
        return "pass", "Every scan passed. Training was not examined."
    if result is None:
        return "inconclusive", "The audits passed, but they recorded no final loss to compare."
    if result.verdict == "fail" and result.interval is None:
        return "fail", "A final loss is not finite."
    if result.verdict == "fail":
        return "fail", (
            f"Each audit passed alone, but together they show a loss above float32's by more than {allowed}. "
            "Keep the layers with the largest error in float32, or use another policy."
        )
    if result.verdict == "pass":
        return "pass", f"Every audit passed, and the loss is within {allowed} of float32's."
    if result.interval is None:
        return "inconclusive", f"The audit passed, but one seed gives no interval. Run at least {result.seeds_needed}."
    if result.seeds_needed is None:
        advice = f"The estimate is so near it that {MOST_SEEDS} seeds would not settle it."
    else:
        advice = f"About {result.seeds_needed} seeds in all would settle it."
    return "inconclusive", f"Every audit passed, but the interval spans {allowed}. {advice}"


def _first_cause(report: Report) -> str:
    for culprit in report.culprits:
        return f"Seed {report.seed} blames {culprit.where} ({culprit.cause}): {culprit.message}"
    for finding in report.findings:
        if finding.status == "fail":
            return f"Seed {report.seed}, {finding.check}: {finding.message}"
    return ""
