"""Whether weights held in half precision can still move."""

from dataclasses import dataclass

import numpy as np

from mpexp.checks.check import not_compared, require_limits
from mpexp.checks.losses import LossCurve, training_harmed
from mpexp.evidence import Evidence
from mpexp.formats import FORMATS, HALF
from mpexp.report import Finding, Status


@dataclass(frozen=True)
class StalledUpdates:
    """The share of float32's last update that vanishes when added to a weight in the candidate's dtype."""

    share: float = 0.5
    margin: float = LossCurve.margin

    def __post_init__(self) -> None:
        require_limits("stalled_updates", **vars(self))

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None or evidence.is_reference:
            return not_compared("stalled_updates", evidence)
        layers: dict[str, np.ndarray] = {}
        for name, update in evidence.baseline.last_update.items():
            if (dtype := evidence.weight_dtypes.get(name)) in HALF:
                weight = FORMATS[dtype].round(evidence.baseline.final_state[name])
                lost = FORMATS[dtype].round(weight + update) == weight
                totals = layers.setdefault(name.rpartition("/")[0], np.zeros(2))
                totals += np.abs(update[lost]).sum(), np.abs(update).sum()
        if not layers:
            return [Finding("stalled_updates", "pass", "Every trainable weight is held in float32.", 0.0, self.share)]
        share, where = max((float(lost / total) if total else 0.0, where) for where, (lost, total) in layers.items())
        status: Status = "pass" if share <= self.share else "fail" if training_harmed(evidence, self.margin) else "warn"
        message = (
            f"{share:.0%} of float32's last update is smaller than half a step between neighbouring "
            "half-precision weights, so adding it changes nothing."
        )
        return [Finding("stalled_updates", status, message, share, self.share, where)]
