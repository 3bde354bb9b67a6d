"""Whether updates arrive: skipped steps, gradients of the wrong size or lost to underflow, and stalled weights."""

import math
from dataclasses import dataclass

from mpexp.checks.check import margin_in, require_limits, skipped, skipped_in_training
from mpexp.engine.judge import Limit, worst_of
from mpexp.engine.limits import loss_suffers
from mpexp.evidence import Evidence
from mpexp.observations import Kind, Observation, Quantity, Weights
from mpexp.report import Finding, Status

ABOUT_AS_MUCH = 0.9
"""Two shares of a gradient count as alike from this ratio on."""


@dataclass(frozen=True)
class SkippedSteps:
    """A few skips are how the scale finds its level. It has collapsed if it sinks under `least_scale`."""

    least_scale: float = 1.0

    def __post_init__(self) -> None:
        require_limits("skipped_steps", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        run = evidence.candidate
        if run is None:
            return skipped("skipped_steps", evidence)
        if not run.dynamic_scale:
            return [Finding("skipped_steps", "skip", "The loss scale is not dynamic, so no step is ever skipped.")]
        lowest, skips, steps = float(run.loss_scales.min()), int(run.skipped.sum()), len(run.skipped)
        message = f"{skips} of {steps} steps were skipped, and the loss scale went down to {lowest:g}."
        status: Status = "pass"
        if lowest < self.least_scale:
            # Large gradients can need a scale under 1. Then the skipping stops once it is reached.
            recovered = not run.skipped[-max(steps // 4, run.steps_per_epoch) :].any()
            status = "warn" if recovered else "fail"
            message += " Scale the loss or the targets down." if recovered else " It has collapsed."
        elif skips > steps / 2:
            status = "warn"
            message += " The run is too short for the scale to settle: train for longer."
        return [Finding("skipped_steps", status, message, lowest, self.least_scale, "optimizer")]


@dataclass(frozen=True)
class GradientScale:
    """At the first weights, the optimizer must get a gradient of float32's size once it has divided by the scale."""

    factor: float = 16.0

    def __post_init__(self) -> None:
        require_limits("gradient_scale", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        judged = worst_of(evidence.observed(Quantity.GRADIENT_SIZE), Limit(self.factor, self.factor))
        if judged is None:
            reason = "No finite gradient reached the optimizer on both sides."
            if evidence.learns_scales:
                reason = "A quantized layer's scales start at 1, so the first gradient shows nothing."
            return skipped_in_training("gradient_scale", evidence, reason)
        ratio, scale = gradient_ratio(judged.observation, evidence)
        message = f"The first gradient is {ratio:.3g} times float32's, at a loss scale of {scale:g}."
        return [Finding("gradient_scale", judged.status, message, judged.observation.error, self.factor, "optimizer")]


def gradient_ratio(size: Observation, evidence: Evidence) -> tuple[float, float]:
    """Gives the candidate's first gradient over float32's, and the loss scale at that step."""
    run, found, expected = evidence.candidate or evidence.baseline, size.candidate or 0.0, size.reference or 0.0
    return found / expected if expected else 1.0, float(run.loss_scales[size.snapshot.step or 0])


@dataclass(frozen=True)
class GradientUnderflow:
    """Holds the share of a layer's float32 gradient that rounds to zero at the live loss scale to a limit."""

    warn_share: float = 0.05
    fail_share: float = 0.5
    margin: float | None = None

    def __post_init__(self) -> None:
        require_limits("gradient_underflow", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        run, shares = evidence.candidate, evidence.observed(Quantity.LOST_GRADIENT)
        judged = worst_of(shares, _if_the_loss_suffers(self.warn_share, evidence, self.margin))
        if run is None or judged is None:
            reason = "No gradient was replayed through a half-precision layer."
            return skipped_in_training("gradient_underflow", evidence, reason)
        # Gradients vanish harmlessly as a model converges, but not before it starts.
        first = [one for one in shares if one.snapshot.weights in (Weights.FIRST, Weights.INCIDENT)]
        at_start = worst_of([] if run.dynamic_scale else first, Limit(self.fail_share, self.fail_share))
        status = "fail" if at_start and at_start.fails else judged.status
        found = _first_to_lose(judged.observation, shares)
        message = (
            f"{found.error:.1%} of float32's gradient rounds to zero in {evidence.format.name} {found.snapshot}, "
            f"with the loss scale at {found.candidate:g}."
        )
        where = found.place.path if found.error else None
        return [Finding("gradient_underflow", status, message, found.error, self.warn_share, where)]


@dataclass(frozen=True)
class StalledUpdates:
    """Holds the share of float32's last update that vanishes when it is added to a half-precision weight to a limit."""

    share: float = 0.5
    margin: float | None = None

    def __post_init__(self) -> None:
        require_limits("stalled_updates", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None or evidence.is_reference:
            return skipped("stalled_updates", evidence)
        judged = worst_of(
            evidence.observed(Quantity.LOST_UPDATE), _if_the_loss_suffers(self.share, evidence, self.margin)
        )
        if judged is None:
            return [Finding("stalled_updates", "pass", "Every trainable weight is held in float32.", 0.0, self.share)]
        found = judged.observation
        message = (
            f"{found.error:.0%} of float32's last update is smaller than half a step between neighbouring "
            "half-precision weights, so adding it changes nothing."
        )
        return [Finding("stalled_updates", judged.status, message, found.error, self.share, found.place.path)]


def _first_to_lose(worst: Observation, shares: list[Observation]) -> Observation:
    """A gradient flows backwards, so of the stages that lose about as much, the last to run is the first to lose it."""
    alike = [one for one in shares if one.snapshot == worst.snapshot and one.error >= ABOUT_AS_MUCH * worst.error]
    return next((one for one in reversed(alike) if one.place.kind == Kind.LAYER), worst)


def _if_the_loss_suffers(share: float, evidence: Evidence, margin: float | None) -> Limit:
    """Gives a limit that warns beyond the share, and fails there if the loss suffers too."""
    return Limit(share, share if loss_suffers(evidence, margin_in(evidence, margin)) else math.inf)
