"""Whether the training step itself is sound: its use of the loss scaler, its arithmetic and its state."""

import math
from dataclasses import dataclass, replace

from mpexp.checks.check import require_limits, skipped_in_training
from mpexp.engine import limits
from mpexp.engine.judge import Judgement, Limit, judge, worst, worst_of
from mpexp.engine.limits import StageLimits, loss_suffers, step_limit
from mpexp.evidence import Evidence
from mpexp.observations import TRAIN_STEP, Observation, Quantity
from mpexp.report import Finding, Status

STOCK_STEP = "The model trains with Keras's own step."
TWICE = 2.0
"""Rounding a half-precision weight can at most double its update."""


@dataclass(frozen=True)
class StepScaling:
    """In float32, a step's updates depend neither on the loss scale nor on an earlier skipped step."""

    limit: float = 0.01
    skip_limit: float = 0.5

    def __post_init__(self) -> None:
        require_limits("step_scaling", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        scaled = worst_of(evidence.observed(Quantity.SCALING), Limit(self.limit, self.limit))
        skipping = worst_of(evidence.observed(Quantity.SKIP), Limit(self.skip_limit, self.skip_limit))
        if scaled is None or skipping is None:
            return _skipped("step_scaling", evidence, "The step was not tried under a loss scaler.")
        for judged, when in (
            (scaled, "between a loss scale of 1 and a large one"),
            (skipping, "once the scaler has skipped a single step"),
        ):
            if judged.fails:
                message = f"Even in float32, training {_differs(judged.observation)} {when}."
                return [_of_the_step("step_scaling", judged, message)]
        message = "The step's updates depend neither on the loss scale nor on a skipped step."
        return [_of_the_step("step_scaling", scaled, message)]


@dataclass(frozen=True)
class StepError:
    """Holds the loss, the gradients and the updates of a model's own step to the limits of a stage."""

    limit: float = limits.ROUNDING
    fail_limit: float = limits.HARM
    gross: float = limits.GROSS

    def __post_init__(self) -> None:
        require_limits("step_error", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.own_step:
            return _of_the_optimizer(evidence)
        stage_limits = StageLimits(self.limit, self.fail_limit, gross=self.gross)
        observed = evidence.observed(Quantity.STEP_LOSS, Quantity.GRADIENT, Quantity.UPDATE)
        judged = [
            judge(one, step_limit(one.quantity, evidence, stage_limits)) for one in observed if one.place == TRAIN_STEP
        ]
        gravest = worst(judged)
        if gravest is None:
            return _skipped("step_error", evidence, "The step was not compared.")
        if gravest.status == "pass":
            losses = [one for one in judged if one.observation.quantity == Quantity.STEP_LOSS]
            largest = max(losses, key=lambda one: one.observation.error)
            return [_of_the_step("step_error", largest, "The step's loss, gradients and updates are within rounding.")]
        first = next(one for one in judged if one.status == gravest.status)
        found = first.observation
        message = f"The step's {found.quantity} {found.snapshot} {_differs(found)} from float32's. {found.doubt or ''}"
        return [_of_the_step("step_error", first, message.strip())]


@dataclass(frozen=True)
class StateDrift:
    """Weights that are not trained, such as averages and counters, stay finite and keep up with float32's."""

    share: float = limits.DRIFT

    def __post_init__(self) -> None:
        require_limits("state_drift", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        drifts = evidence.observed(Quantity.DRIFT)
        for spoilt in (one for one in drifts if one.error == math.inf):
            message = f"By the end of the training {spoilt.place.path} is not finite, although it is in float32."
            return [Finding("state_drift", "fail", message, math.inf, self.share, spoilt.origin)]
        changing = {one.place for one in drifts if one.floor is not None}
        if not changing:
            return skipped_in_training("state_drift", evidence, "No weight was seen to change without being trained.")
        stalls = self._stalls(evidence)
        limit = Limit(self.share, self.share)
        if loss_suffers(evidence, evidence.loss_margin):
            # The trained weights have then drifted as well, perhaps because of this, and are no floor.
            drifts = [replace(one, floor=None) for one in drifts]
        judged = worst_of((one for one in drifts if one.place.path in stalls), limit)
        if judged is None:
            message = f"All {len(changing)} weights that change without being trained keep up with float32's."
            return [Finding("state_drift", "pass", message, 0.0, self.share)]
        name, drift = judged.observation.place.path, judged.observation.error
        message = (
            f"From the same weights, the update of {name} is {stalls[name].error:.0%} off float32's. "
            f"By the end of the training it has drifted by {drift:.0%} of its change."
        )
        status: Status = "fail" if judged.fails else "warn"
        return [Finding("state_drift", status, message, drift, self.share, stalls[name].origin)]

    def _stalls(self, evidence: Evidence) -> dict[str, Observation]:
        """Gives the worst update of each weight whose update rounding spoils."""
        updates = sorted(evidence.observed(Quantity.WEIGHT_UPDATE), key=lambda one: one.error)
        return {one.place.path: one for one in updates if judge(one, Limit(self.share)).status != "pass"}


def _of_the_optimizer(evidence: Evidence) -> list[Finding]:
    judged = worst_of(evidence.observed(Quantity.UPDATE_SIZE), Limit(TWICE))
    if judged is None or judged.status == "pass" or judged.observation.error == math.inf:
        return _skipped("step_error", evidence, STOCK_STEP)
    ratio = judged.observation.error
    message = f"From the same weights, its first updates are {ratio:.3g} times as large as float32's."
    return [Finding("step_error", "warn", message, ratio, TWICE, "optimizer")]


def _of_the_step(check: str, judged: Judgement, message: str) -> Finding:
    limit = judged.limit.fail if judged.fails else judged.limit.warn
    return Finding(check, judged.status, message, judged.observation.error, limit, TRAIN_STEP.path)


def _differs(found: Observation) -> str:
    return f"differs by {found.error:.0%}" if found.error < math.inf else "differs without bound"


def _skipped(check: str, evidence: Evidence, reason: str) -> list[Finding]:
    reason = evidence.why_not(TRAIN_STEP.path) or reason
    return skipped_in_training(check, evidence, reason if evidence.own_step else STOCK_STEP)
