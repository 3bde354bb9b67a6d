"""Whether `predict` and the metrics give what they give in float32, with the same weights on both sides."""

import math
from dataclasses import dataclass

from mpexp.checks.check import Needs, not_compared, require_limits
from mpexp.checks.grades import LayerLimits
from mpexp.evidence import Evidence, Prediction
from mpexp.report import Finding, Status

ORDER = ("pass", "warn", "fail")


@dataclass(frozen=True)
class Predictions:
    """Errors are shares of how much an output varies over the rows."""

    limit: float = 0.125
    """For the median row."""
    gross: float = 0.5
    """For a single row."""
    needs = Needs(predictions=True)

    def __post_init__(self) -> None:
        require_limits("predictions", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.predictions:
            return _skipped("predictions", "predict_step", evidence, "The audit did not get as far as predict.")
        findings = [self._judge(prediction, evidence) for prediction in evidence.predictions]
        return [max(findings, key=lambda finding: (ORDER.index(finding.status), finding.value or 0))]

    def _judge(self, found: Prediction, evidence: Evidence) -> Finding:
        subject = f"The output {found.name}" if found.name else "The output"
        where, typical = "predict_step" if found.step else None, found.typical
        harm: Status = "fail" if evidence.baseline.inference_settled else "warn"
        caveat = " Float32's own inference is not yet usable either: train for longer." * (harm == "warn")
        # Outputs that hardly vary, because the model has yet to learn, are as easily upset by plain rounding.
        beyond_rounding = found.size_error > LayerLimits.limit
        # A column that is lost altogether is harm as soon as it shows, since the model has yet to learn to use it.
        limit = 0.0 if beyond_rounding and LayerLimits().ruins_input(evidence) else self.limit
        if typical.exceeds(limit) and (found.informative or beyond_rounding):
            rows = "in distribution" if found.sampled else "in the median row"
            message = f"{subject} of predict is {_off(typical.error, rows)}{caveat}"
            return Finding("predictions", harm, message, typical.error, limit, where)
        if found.worst_row and found.worst_error > self.limit:
            row = f"in row {found.worst_row[1]} of batch {found.worst_row[0]}"
            label = found.wrong_label and math.isfinite(found.worst_error)
            problem = f"another whole number than in float32 {row}." if label else _off(found.worst_error, row)
            message = f"{subject} of predict is {problem}{caveat}"
            status = harm if found.worst_error > self.gross else "warn"
            if found.steep and not found.step and _only_rounds(evidence, row):
                status = "warn"
                message += " No stage loses digits in that row: the model as a whole magnifies any rounding there."
            return Finding("predictions", status, message, found.worst_error, self.gross, where)
        message = (
            f"{subject} of predict is within {typical.error:.1%} of its spread in the median of {found.rows:,} rows."
        )
        if typical.error > self.limit:
            message = (
                f"{subject} of predict is {_off(typical.error, 'in the median row')} That shows nothing, because "
                + ("float32 moves as far under any rounding." if found.informative else "it hardly varies yet.")
            )
        unstable = typical.error > self.gross and found.informative and not found.sampled and harm == "fail"
        return Finding("predictions", "warn" if unstable else "pass", message, typical.error, self.limit)


@dataclass(frozen=True)
class Metrics:
    limit: float = 0.02
    """A share of float32's value."""
    needs = Needs(metrics=True)

    def __post_init__(self) -> None:
        require_limits("metrics", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.metrics:
            return _skipped("metrics", "metric", evidence, "No metric was evaluated.")
        # The floor comes from jitters of 4 roundoffs, so twice that is ample.
        wrong = [metric for metric in evidence.metrics if metric.gap.exceeds(self.limit, floor_factor=2)]
        worst = max(wrong or evidence.metrics, key=lambda metric: metric.gap.error)
        message = (
            f"With the same weights, {worst.name} is {worst.candidate:.4g}, against {worst.reference:.4g} in float32."
        )
        status: Status = "pass" if not wrong else "fail" if evidence.baseline.inference_settled else "warn"
        if not wrong and worst.gap.error > self.limit:
            message += " Float32's moves as far under any rounding."
        return [Finding("metrics", status, message, worst.gap.error, self.limit, f"metric/{worst.name}")]


def _only_rounds(evidence: Evidence, probe: str) -> bool:
    """Whether every stage was replayed there, and within rounding. A deep network has its most sensitive row."""
    replays = [one for one in evidence.measurements if one.probe == probe]
    graded = {grade.replay.where for grade in LayerLimits().grades(evidence)}
    errors = [
        max(one.output_error, one.weighted_error or 0) for one in replays if not one.float8 or one.where in graded
    ]
    missed = any(one.where in evidence.paths for one in evidence.unexamined)
    return bool(replays) and not missed and max(errors, default=0) <= LayerLimits.limit


def _off(error: float, rows: str) -> str:
    if error == math.inf:
        return f"not finite {rows}, although it is in float32."
    return f"off {rows} by {error:.0%} of how much it varies over the rows."


def _skipped(check: str, where: str, evidence: Evidence, otherwise: str) -> list[Finding]:
    if (evidence.candidate is None and not (evidence.is_scan and where == "predict_step")) or evidence.is_reference:
        return not_compared(check, evidence)
    reasons = (one.reason for one in evidence.unexamined if one.where.partition("/")[0] == where)
    return [Finding(check, "skip", next(reasons, otherwise))]
