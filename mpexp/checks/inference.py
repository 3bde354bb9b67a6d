"""Whether `predict` and the metrics give what they give in float32, with the same weights on both sides."""

import math
from dataclasses import dataclass

from mpexp.checks.check import require_limits, skipped, skipped_in_training
from mpexp.engine import limits
from mpexp.engine.judge import Judgement, Limit, judge, worst_of
from mpexp.evidence import Evidence
from mpexp.observations import LOSS, PREDICT, Observation, Quantity
from mpexp.report import Finding

OF_ALL_ROWS = (Quantity.PREDICTION, Quantity.DISTRIBUTION)
OF_ONE_ROW = (Quantity.ROW, Quantity.LABEL)


@dataclass(frozen=True)
class Predictions:
    """Errors are shares of how much an output varies over the rows."""

    limit: float = limits.PREDICTION
    """The median row fails beyond this, and a single row warns."""
    gross: float = limits.GROSS
    """A single row fails beyond this. In a coarse format it counts as a disagreement instead."""
    disagreement: float = limits.DISAGREEMENT
    """In a coarse format, this share of the predictions may plainly change."""
    divergence: float = limits.SCANNED_LOSS
    """In a coarse format, the perplexity may rise by this share."""

    def __post_init__(self) -> None:
        require_limits("predictions", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        agreement = self._of_agreement(evidence)
        outputs = self._of_outputs(evidence) if evidence.observed(*OF_ALL_ROWS) or not agreement else []
        return [*outputs, *agreement, *map(self._of_texts, evidence.observed(Quantity.TEXT))]

    def _of_agreement(self, evidence: Evidence) -> list[Finding]:
        findings = []
        for quantity, margin in (Quantity.DISAGREEMENT, self.disagreement), (Quantity.DIVERGENCE, self.divergence):
            judged = worst_of(evidence.observed(quantity), Limit(margin, margin))
            if judged:
                found = judged.observation
                told = found.detail or f"has probabilities that raise float32's perplexity by {found.error:.1%}"
                if found.error == math.inf:
                    told = "is not finite, although it is in float32"
                message = f"{_output(found, evidence)} {told}. {_margin(judged)}"
                findings.append(Finding("predictions", judged.status, message, found.error, margin))
        return findings

    def _of_texts(self, found: Observation) -> Finding:
        status = judge(found, Limit(self.limit, self.gross)).status
        message = f"{found.detail} The next word differs {found.error:.0%} of the time."
        return Finding("predictions", status, message, found.error, self.gross, found.place.path)

    def _of_outputs(self, evidence: Evidence) -> list[Finding]:
        typical = worst_of(evidence.observed(*OF_ALL_ROWS), Limit(self.limit, self.limit))
        if typical is None:
            return skipped("predictions", evidence, evidence.why_not(PREDICT.path) or "Predict was not compared.")
        row = worst_of(evidence.observed(*OF_ONE_ROW), Limit(self.limit, self.gross))
        if row and row.status != "pass" and (typical.status == "pass" or (row.fails and not typical.fails)):
            return [_beyond(row, self.gross, evidence)]
        if typical.status != "pass":
            return [_beyond(typical, self.limit, evidence)]
        return [self._within(max(evidence.observed(*OF_ALL_ROWS), key=lambda one: one.error), evidence)]

    def _within(self, found: Observation, evidence: Evidence) -> Finding:
        output, rows = _output(found, evidence), evidence.rows
        if found.error <= self.limit:
            message = f"{output} is within {found.error:.1%} of its spread in the median of {rows:,} rows."
            return Finding("predictions", "pass", message, found.error, self.limit)
        excuse = "float32 moves as far under any rounding" if found.matters else "it hardly varies yet"
        message = f"{output} is {_off(found)} That shows nothing, because {excuse}."
        is_risk = found.error > self.gross and found.matters and found.quantity == Quantity.PREDICTION
        return Finding(
            "predictions", "warn" if is_risk and not found.doubt else "pass", message, found.error, self.limit
        )


@dataclass(frozen=True)
class Metrics:
    limit: float = limits.METRIC
    """It is a share of float32's value."""
    loss_limit: float = limits.SCANNED_LOSS
    """In a scan of a coarse format, the loss may rise by this share."""

    def __post_init__(self) -> None:
        require_limits("metrics", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        losses = [
            judge(one, Limit(self.loss_limit, self.loss_limit)) for one in evidence.observed(Quantity.SCANNED_LOSS)
        ]
        metric = worst_of(evidence.observed(Quantity.METRIC), Limit(self.limit, self.limit))
        findings = [_of_a_score(judged, evidence) for judged in (*losses, metric) if judged]
        if not findings and evidence.is_coarse:
            return skipped("metrics", evidence, evidence.why_not(LOSS.path) or "No metric was evaluated.")
        return findings or skipped_in_training(
            "metrics", evidence, evidence.why_not("metric") or "No metric was evaluated."
        )


def _of_a_score(judged: Judgement, evidence: Evidence) -> Finding:
    found, limit = judged.observation, judged.limit.fail
    name = found.place.path.removeprefix("metric/")
    message = f"With the same weights, {name} is {found.candidate:.4g}, against {found.reference:.4g} in float32."
    if found.unstable and found.error > limit:
        message += " Float32's moves as far under any rounding."
    if evidence.is_coarse:
        message += f" Its {found.detail} rises by {found.error:.1%}." if found.detail else ""
        message += f" {_margin(judged)}"
    return Finding("metrics", judged.status, message, found.error, limit, found.place.path)


def _margin(judged: Judgement) -> str:
    doubt = f" {judged.observation.doubt}" if judged.status == "warn" else ""
    return f"The margin is {judged.limit.fail * 100:g}%.{doubt}"


def _beyond(judged: Judgement, limit: float, evidence: Evidence) -> Finding:
    found = judged.observation
    message = f"{_output(found, evidence)} is {_off(found)} {found.doubt or ''}".strip()
    return Finding("predictions", judged.status, message, found.error, limit, found.origin)


def _output(found: Observation, evidence: Evidence) -> str:
    return " ".join(filter(None, ["The output", found.place.part, "of", evidence.method]))


def _off(found: Observation) -> str:
    rows = str(found.snapshot)
    if found.quantity in OF_ALL_ROWS:
        rows = "in distribution" if found.quantity == Quantity.DISTRIBUTION else "in the median row"
    if found.error == math.inf:
        return f"not finite {rows}, although it is in float32."
    if found.quantity == Quantity.LABEL:
        return f"another whole number than in float32 {rows}."
    return f"off {rows} by {found.error:.0%} of how much it varies over the rows."
