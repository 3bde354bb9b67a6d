"""Whether `predict` and the metrics give what they give in float32, with the same weights on both sides."""

import math
from dataclasses import dataclass

from mpexp.checks.check import require_limits, skipped, skipped_in_training
from mpexp.engine import limits
from mpexp.engine.judge import Judgement, Limit, judge, worst, worst_of
from mpexp.evidence import Evidence
from mpexp.observations import PREDICT, Observation, Quantity
from mpexp.report import Finding

OF_ALL_ROWS = (Quantity.PREDICTION, Quantity.DISTRIBUTION)
OF_ONE_ROW = (Quantity.ROW, Quantity.LABEL)


@dataclass(frozen=True)
class Predictions:
    """Errors are shares of how much an output varies over the rows."""

    limit: float = limits.PREDICTION
    """The median row fails beyond this, and a single row warns."""
    gross: float = limits.GROSS
    """A single row fails beyond this."""

    def __post_init__(self) -> None:
        require_limits("predictions", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        typical = worst_of(evidence.observed(*OF_ALL_ROWS), Limit(self.limit, self.limit))
        if typical is None:
            return skipped("predictions", evidence, evidence.why_not(PREDICT.path) or "Predict was not compared.")
        row = worst_of(evidence.observed(*OF_ONE_ROW), Limit(self.limit, self.gross))
        if row and row.status != "pass" and (typical.status == "pass" or (row.fails and not typical.fails)):
            return [_beyond(row, self.gross)]
        if typical.status != "pass":
            return [_beyond(typical, self.limit)]
        return [self._within(max(evidence.observed(*OF_ALL_ROWS), key=lambda one: one.error), evidence.rows)]

    def _within(self, found: Observation, rows: int) -> Finding:
        if found.error <= self.limit:
            message = f"{_output(found)} is within {found.error:.1%} of its spread in the median of {rows:,} rows."
            return Finding("predictions", "pass", message, found.error, self.limit)
        excuse = "float32 moves as far under any rounding" if found.matters else "it hardly varies yet"
        message = f"{_output(found)} is {_off(found)} That shows nothing, because {excuse}."
        is_risk = found.error > self.gross and found.matters and found.quantity == Quantity.PREDICTION
        return Finding(
            "predictions", "warn" if is_risk and not found.doubt else "pass", message, found.error, self.limit
        )


@dataclass(frozen=True)
class Metrics:
    limit: float = limits.METRIC
    """It is a share of float32's value."""

    def __post_init__(self) -> None:
        require_limits("metrics", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        judged = worst(judge(one, Limit(self.limit, self.limit)) for one in evidence.observed(Quantity.METRIC))
        if judged is None:
            return skipped_in_training("metrics", evidence, evidence.why_not("metric") or "No metric was evaluated.")
        found = judged.observation
        name = found.place.path.removeprefix("metric/")
        message = f"With the same weights, {name} is {found.candidate:.4g}, against {found.reference:.4g} in float32."
        if found.unstable and found.error > self.limit:
            message += " Float32's moves as far under any rounding."
        return [Finding("metrics", judged.status, message, found.error, self.limit, found.place.path)]


def _beyond(judged: Judgement, limit: float) -> Finding:
    found = judged.observation
    message = f"{_output(found)} is {_off(found)} {found.doubt or ''}".strip()
    return Finding("predictions", judged.status, message, found.error, limit, found.origin)


def _output(found: Observation) -> str:
    return f"The output {found.place.part} of predict" if found.place.part else "The output of predict"


def _off(found: Observation) -> str:
    rows = str(found.snapshot)
    if found.quantity in OF_ALL_ROWS:
        rows = "in distribution" if found.quantity == Quantity.DISTRIBUTION else "in the median row"
    if found.error == math.inf:
        return f"not finite {rows}, although it is in float32."
    if found.quantity == Quantity.LABEL:
        return f"another whole number than in float32 {rows}."
    return f"off {rows} by {found.error:.0%} of how much it varies over the rows."
