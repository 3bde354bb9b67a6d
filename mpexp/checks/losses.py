"""Whether training under the policy ends as well as in float32, allowing for run-to-run noise."""

import math
from dataclasses import dataclass

import numpy as np

from mpexp.checks.check import require_limits, skipped
from mpexp.engine.judge import Limit, worst_of
from mpexp.evidence import Evidence
from mpexp.formats.finiteness import breaks_loss
from mpexp.observations import Doubt, Quantity
from mpexp.report import Finding
from mpexp.settings import LOSS_MARGIN

NAMES = {
    "final_loss": "The final training loss",
    "inference_loss": "The loss in inference mode",
    "rescored_loss": "The trained weights' loss, scored in float32,",
    "averaged_loss": "The loss of the optimizer's averaged weights",
    "val_loss": "The validation loss",
    "val_rescored_loss": "The validation loss, scored in float32,",
}


@dataclass(frozen=True)
class LossCurve:
    margin: float = LOSS_MARGIN

    def __post_init__(self) -> None:
        require_limits("loss_curve", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        judged = worst_of(evidence.observed(Quantity.FINAL_LOSS), Limit(self.margin, self.margin))
        if judged is None:
            return skipped("loss_curve", evidence)
        found = judged.observation
        values = f"{found.candidate:.4g}, against {found.reference:.4g} in float32"
        message = f"{NAMES[found.place.part]} is {values}{found.detail}."
        if judged.status == "warn":
            message += f" {found.doubt}"
        return [Finding("loss_curve", judged.status, message, 1 + found.error, 1 + self.margin)]


@dataclass(frozen=True)
class FiniteLoss:
    """The loss is finite at every step and in inference mode, and so are the trained weights."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        run, baseline = evidence.candidate, evidence.baseline
        if run is None:
            return skipped("finite_loss", evidence)
        bad = np.flatnonzero(breaks_loss(run.losses))
        if bad.size:
            message = f"The loss is not finite at {len(bad)} of {len(run.losses)} steps, first at step {bad[0]}."
            return [Finding("finite_loss", "fail", message, len(bad), 0)]
        for broken in evidence.observed(Quantity.FINITE_WEIGHT)[:1]:
            return [Finding("finite_loss", "fail", f"Training left {broken.place.part} not finite.", 1, 0)]
        for name in ("inference_loss", "val_loss"):
            if breaks_loss(run.metrics.get(name, 0.0)):
                message = f"{NAMES[name]} is not finite, against {baseline.metrics[name]:.4g} in float32."
                if baseline.inference_settled and math.isfinite(baseline.metrics[name]):
                    return [Finding("finite_loss", "fail", message, 1, 0)]
                return [Finding("finite_loss", "warn", f"{message} {Doubt.UNSETTLED}", 1, 0)]
        return [Finding("finite_loss", "pass", f"The loss is finite at all {len(run.losses)} steps.", 0, 0)]


@dataclass(frozen=True)
class BaselineLearns:
    """Two models that learn nothing agree in any precision."""

    least_drop: float = 0.05

    def __post_init__(self) -> None:
        require_limits("baseline_learns", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.is_scan:
            return skipped("baseline_learns", evidence)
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
