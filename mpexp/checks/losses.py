"""Whether training under the policy ends as well as in float32, allowing for run-to-run noise."""

import math
from dataclasses import dataclass

import numpy as np

from mpexp.checks.check import Needs, not_compared, require_limits
from mpexp.evidence import Evidence, Run, Trials
from mpexp.numerics.formats import format_of
from mpexp.report import Finding, Status
from mpexp.settings import LOSS_MARGIN, Execution

SIGNIFICANCE = 0.05
MOST_REPEATS = 6

# Each of the candidate's losses, the float32 loss that it is held against, and its name.
LOSSES = {
    "final_loss": ("final_loss", "The final training loss"),
    "inference_loss": ("inference_loss", "The loss in inference mode"),
    "rescored_loss": ("inference_loss", "The trained weights' loss, scored in float32,"),
    "val_loss": ("val_loss", "The validation loss"),
    "val_rescored_loss": ("val_loss", "The validation loss, scored in float32,"),
}


@dataclass(frozen=True)
class LossGap:
    loss: str
    execution: Execution
    candidate: float
    baseline: float
    excess: float
    """How much worse the candidate is, as a share of float32's loss."""
    repeats: int
    significant: bool
    """Whether a one-sided rank test tells the repeats apart. True when there are none."""

    def harms(self, margin: float) -> bool:
        return self.excess > margin and self.significant


def compare(trials: Trials, baseline: Run) -> list[LossGap]:
    """With repeats, the candidate's first training is left out: it was picked for looking bad."""
    gaps = []
    for loss, (against, _) in LOSSES.items():
        if loss not in trials.candidate[0] or (loss != "final_loss" and not baseline.inference_settled):
            continue
        own = np.array([metrics[loss] for metrics in trials.candidate[1:] or trials.candidate])
        reference = np.array([metrics[against] for metrics in trials.baseline])
        if not np.isfinite(reference[0]):
            continue
        own, reference = (np.where(np.isfinite(side), side, np.inf) for side in (own, reference))
        typical, expected = float(np.median(own)), float(np.median(reference))
        if np.isinf(own).any() and np.isfinite(reference).all():
            typical = math.inf
        repeats = len(trials.candidate) - 1
        significant = not repeats or typical == math.inf or _ranks_higher(own, reference)
        excess = (typical - expected) / loss_yardstick(expected, baseline) if math.isfinite(expected) else 0.0
        gaps.append(LossGap(loss, trials.execution, typical, expected, excess, repeats, significant))
    return gaps


def needs_repeats(trials: Trials, baseline: Run, margin: float) -> bool:
    over = [gap for gap in compare(trials, baseline) if gap.excess > margin]
    if len(trials.candidate) == 1:
        return bool(over) and all(math.isfinite(gap.excess) for gap in over)
    return bool(over) and len(trials.candidate) <= MOST_REPEATS and not any(gap.significant for gap in over)


def worst_gap(evidence: Evidence, margin: float) -> LossGap | None:
    gaps = [gap for trials in evidence.trials for gap in compare(trials, evidence.baseline)]
    return max(gaps, key=lambda gap: (gap.harms(margin), gap.excess), default=None)


def training_harmed(evidence: Evidence, margin: float) -> bool:
    worst = worst_gap(evidence, margin)
    return worst is not None and worst.harms(margin)


@dataclass(frozen=True)
class LossCurve:
    margin: float = LOSS_MARGIN

    def __post_init__(self) -> None:
        require_limits("loss_curve", self)

    @property
    def needs(self) -> Needs:
        return Needs(repeats=True, loss_margin=self.margin)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if (worst := worst_gap(evidence, self.margin)) is None:
            return not_compared("loss_curve", evidence)
        status: Status = "fail" if worst.harms(self.margin) else "warn" if worst.excess > self.margin else "pass"
        message = f"{LOSSES[worst.loss][1]} is {worst.candidate:.4g}, against {worst.baseline:.4g} in float32"
        message += ", when XLA does not fuse the operations" * (worst.execution == Execution.UNFUSED)
        message += f" (medians of {worst.repeats} repeats)." if worst.repeats else "."
        if status == "warn":
            message += " The runs vary too much to tell this from noise: sweep over seeds."
        return [Finding("loss_curve", status, message, 1 + worst.excess, 1 + self.margin)]


@dataclass(frozen=True)
class FiniteLoss:
    """At every step, and in inference mode."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if (run := evidence.candidate) is None:
            return not_compared("finite_loss", evidence)
        if (bad := np.flatnonzero(~np.isfinite(run.losses))).size:
            message = f"The loss is not finite at {len(bad)} of {len(run.losses)} steps, first at step {bad[0]}."
            return [Finding("finite_loss", "fail", message, len(bad), 0)]
        for loss in ("inference_loss", "val_loss"):
            if loss in run.metrics and not math.isfinite(run.metrics[loss]):
                decisive = evidence.baseline.inference_settled and math.isfinite(evidence.baseline.metrics[loss])
                message = f"{LOSSES[loss][1]} is not finite, against {evidence.baseline.metrics[loss]:.4g} in float32."
                message += "" if decisive else " Float32's own inference is not yet usable either: train for longer."
                return [Finding("finite_loss", "fail" if decisive else "warn", message, 1, 0)]
        return [Finding("finite_loss", "pass", f"The loss is finite at all {len(run.losses)} steps.", 0, 0)]


@dataclass(frozen=True)
class BaselineLearns:
    """Two models that learn nothing agree in any precision."""

    least_drop: float = 0.05

    def __post_init__(self) -> None:
        require_limits("baseline_learns", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.is_scan:
            return not_compared("baseline_learns", evidence)
        run = evidence.baseline
        if len(run.losses) < 2:
            return [Finding("baseline_learns", "warn", "One step cannot show learning. Train for more epochs.")]
        # Whole epochs hold the same batches, so their difference is not batch noise.
        window = run.steps_per_epoch if len(run.losses) > run.steps_per_epoch else max(len(run.losses) // 4, 1)
        first, last = float(run.losses[:window].mean()), float(run.losses[-window:].mean())
        drop = (first - last) / (abs(first) or 1.0)
        message = f"Float32's loss went from {first:.4g} to {last:.4g}."
        if drop >= self.least_drop:
            return [Finding("baseline_learns", "pass", message, drop, self.least_drop)]
        message += " It hardly learned, so matching it shows little. Train for longer, or check the data."
        return [Finding("baseline_learns", "warn", message, drop, self.least_drop)]


def loss_yardstick(loss: float, baseline: Run) -> float:
    """Float32's loss, kept away from zero by one bfloat16 roundoff of where it started."""
    start = float(np.median(baseline.losses[: baseline.steps_per_epoch]))
    # A loss that can be negative has no natural zero, so a quarter of its fall stands in for its size.
    size = max(abs(loss), (start - loss) / 4) if baseline.losses.min() < 0 else abs(loss)
    return size + format_of("bfloat16").roundoff * abs(start) or 1.0


def _ranks_higher(own: np.ndarray, reference: np.ndarray) -> bool:
    from scipy.stats import mannwhitneyu  # It takes half a second to import, and few audits get here.

    return bool(mannwhitneyu(own, reference, alternative="greater", method="exact").pvalue < SIGNIFICANCE)
