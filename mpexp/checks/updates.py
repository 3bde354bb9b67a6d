"""Whether updates arrive: skipped steps, gradients of the wrong size or lost to underflow, and stalled weights."""

from dataclasses import dataclass

import numpy as np

from mpexp.checks.check import margin_in, not_compared, require_limits
from mpexp.checks.losses import training_harmed
from mpexp.evidence import Evidence
from mpexp.numerics.closeness import norm
from mpexp.numerics.formats import HALF, format_of
from mpexp.report import Finding, Status


@dataclass(frozen=True)
class SkippedSteps:
    """A few skips are how the scale finds its level. It has collapsed if it sinks under `least_scale`."""

    least_scale: float = 1.0

    def __post_init__(self) -> None:
        require_limits("skipped_steps", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if (run := evidence.candidate) is None:
            return not_compared("skipped_steps", evidence)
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
        if evidence.candidate is None or evidence.is_reference:
            return not_compared("gradient_scale", evidence)
        if evidence.quantized and not evidence.candidate.dynamic_scale:
            return [
                Finding("gradient_scale", "skip", "Float8's scales start at 1, so the first gradient shows nothing.")
            ]
        if (found := gradient_ratio(evidence)) is None:
            return [Finding("gradient_scale", "skip", "No finite gradient reached the optimizer on both sides.")]
        ratio, scale = found
        off = _factor_off(ratio)
        message = f"The first gradient is {ratio:.3g} times float32's, at a loss scale of {scale:g}."
        return [
            Finding("gradient_scale", "fail" if off > self.factor else "pass", message, off, self.factor, "optimizer")
        ]


def gradient_ratio(evidence: Evidence) -> tuple[float, float] | None:
    """The first applied gradient's norm over float32's, at the optimizer where it is furthest off; and the scale."""
    run = evidence.candidate
    if run is None or (step := run.first_applied) is None:
        return None
    ratios = []
    for weights in run.updates or [list(range(len(run.weight_names)))]:
        own = float(np.linalg.norm(run.gradient_norms[step, weights]))
        # After skips the candidate has float32's first weights but a later batch, so either step may be its match.
        references = np.linalg.norm(evidence.baseline.gradient_norms[: step + 1, weights], axis=1)
        if np.isfinite(own) and (references > 0).all():
            least, most = references.min(), references.max()
            # At a stationary point the gradient is whatever rounding leaves, from nothing up to the noise.
            if evidence.gradient_noise is not None and (noise := norm(evidence.gradient_noise[weights])) > 2 * least:
                least, most = 0.0, max(most, noise)
            ratios.append(1.0 if least <= own <= most else own / float(np.clip(own, least, most)))
    return (max(ratios, key=_factor_off), float(run.loss_scales[step])) if ratios else None


def _factor_off(ratio: float) -> float:
    return max(ratio, 1 / ratio) if ratio else np.inf


@dataclass(frozen=True)
class GradientUnderflow:
    """The share of a layer's float32 gradient that rounds to zero at the live loss scale."""

    warn_share: float = 0.05
    fail_share: float = 0.5
    margin: float | None = None

    def __post_init__(self) -> None:
        require_limits("gradient_underflow", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        shares = [
            (replay.lost_gradient, replay) for replay in evidence.measurements if replay.lost_gradient is not None
        ]
        if (run := evidence.candidate) is None or evidence.is_reference:
            return not_compared("gradient_underflow", evidence)
        if not shares:
            return [Finding("gradient_underflow", "skip", "No gradient was replayed through a half-precision layer.")]
        share, worst = max(shares, key=lambda pair: pair[0])
        # Gradients vanish harmlessly as a model converges, but not before it starts.
        at_start = max(lost if replay.probe == evidence.measurements[0].probe else 0 for lost, replay in shares)
        status: Status = "warn" if share > self.warn_share else "pass"
        harmed = training_harmed(evidence, margin_in(evidence, self.margin))
        if status == "warn" and (harmed or (at_start > self.fail_share and not run.dynamic_scale)):
            status = "fail"
        message = (
            f"{share:.1%} of float32's gradient rounds to zero in {evidence.format.name} {worst.probe}, "
            f"with the loss scale at {run.loss_scales[-1]:g}."
        )
        return [Finding("gradient_underflow", status, message, share, self.warn_share, worst.where if share else None)]


@dataclass(frozen=True)
class StalledUpdates:
    """The share of float32's last update that vanishes when added to a weight in the candidate's dtype."""

    share: float = 0.5
    margin: float | None = None

    def __post_init__(self) -> None:
        require_limits("stalled_updates", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None or evidence.is_reference:
            return not_compared("stalled_updates", evidence)
        layers: dict[str, np.ndarray] = {}
        for name, update in evidence.baseline.last_update.items():
            if (dtype := evidence.weight_dtypes.get(name)) in HALF:
                weight = format_of(dtype).round(evidence.baseline.final_state[name])
                lost = format_of(dtype).round(weight + update) == weight
                totals = layers.setdefault(name.rpartition("/")[0], np.zeros(2))
                totals += np.abs(update[lost]).sum(), np.abs(update).sum()
        if not layers:
            return [Finding("stalled_updates", "pass", "Every trainable weight is held in float32.", 0.0, self.share)]
        share, where = max((float(lost / total) if total else 0.0, where) for where, (lost, total) in layers.items())
        harmed = training_harmed(evidence, margin_in(evidence, self.margin))
        status: Status = "pass" if share <= self.share else "fail" if harmed else "warn"
        message = (
            f"{share:.0%} of float32's last update is smaller than half a step between neighbouring "
            "half-precision weights, so adding it changes nothing."
        )
        return [Finding("stalled_updates", status, message, share, self.share, where)]
