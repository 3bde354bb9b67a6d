"""Whether the training step itself is sound: its use of the loss scaler, its arithmetic and its state."""

import math
from dataclasses import dataclass

from mpexp.checks.check import Needs, not_compared, require_limits
from mpexp.checks.grades import LayerLimits
from mpexp.checks.losses import training_harmed
from mpexp.evidence import Evidence, Gap
from mpexp.numerics.closeness import norm
from mpexp.report import Finding, Status

STOCK_STEP = "The model trains with Keras's own step."
TWICE = 2.0
"""Rounding a half-precision weight can at most double its update."""


@dataclass(frozen=True)
class StepScaling:
    """In float32, a step's updates depend neither on the loss scale nor on an earlier skipped step."""

    limit: float = 0.01
    skip_limit: float = 0.5
    needs = Needs(steps=True)

    def __post_init__(self) -> None:
        require_limits("step_scaling", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if (trial := evidence.scaler_trial) is None:
            return _skipped("step_scaling", evidence, "The step was not tried under a loss scaler.")
        if trial.scaled.exceeds(self.limit):
            message = f"Even in float32, training {_differs(trial.scaled)} between a loss scale of 1 and a large one."
            return [Finding("step_scaling", "fail", message, trial.scaled.error, self.limit, "train_step")]
        # The floor is the loss of half the steps, and a skip that only delays a step's counter loses fewer.
        if trial.skipped.exceeds(self.skip_limit, floor_factor=1.5):
            message = f"Even in float32, training {_differs(trial.skipped)} once the scaler has skipped a single step."
            return [Finding("step_scaling", "fail", message, trial.skipped.error, self.skip_limit, "train_step")]
        message = "The step's updates depend neither on the loss scale nor on a skipped step."
        return [Finding("step_scaling", "pass", message, trial.scaled.error, self.limit, "train_step")]


@dataclass(frozen=True)
class StepError:
    """The loss, gradients and updates of a model's own step, from the same weights on both sides."""

    limit: float = LayerLimits.limit
    fail_limit: float = LayerLimits.fail_limit
    gross: float = LayerLimits.gross
    needs = Needs(steps=True)

    def __post_init__(self) -> None:
        require_limits("step_error", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.own_step and evidence.short_runs and (ratio := evidence.short_runs[0].update_ratio) > TWICE:
            message = f"From the same weights, its first updates are {ratio:.3g} times as large as float32's."
            return [Finding("step_error", "warn", message, ratio, TWICE, "optimizer")]
        if not evidence.own_step or not evidence.short_runs:
            return _skipped("step_error", evidence, "The audit did not get as far as the step.")
        roundoff = evidence.format.roundoff
        if evidence.quantized:  # One product of e4m3 values is off by up to two roundoffs, which is then the limit.
            roundoff = 2 * evidence.coarsest.roundoff / self.limit
        kinks = math.sqrt(self.limit * roundoff)
        results = []
        for run in evidence.short_runs:
            results += [(f"loss {run.probe}", run.loss, self.limit * roundoff, self.fail_limit * roundoff)]
            results += [(f"gradient {run.probe}", run.gradient, kinks, self.gross)]
            # Updates that stall in half-precision weights are not the step's doing.
            if evidence.policy.variable_dtype == "float32":
                results += [(f"update {run.probe}", run.update, kinks, self.gross)]
        statuses: tuple[Status, Status] = "fail", "warn"
        for status in statuses:
            for name, gap, *limits in results:
                if gap.exceeds(limit := limits[status == "fail"]):
                    message = f"The step's {name} {_differs(gap)} from float32's."
                    return [Finding("step_error", status, message, gap.error, limit, "train_step")]
        largest = max(run.loss.error for run in evidence.short_runs)
        message = "The step's loss, gradients and updates are within rounding."
        return [Finding("step_error", "pass", message, largest, self.limit * roundoff, "train_step")]


@dataclass(frozen=True)
class StateDrift:
    """Weights that are not trained, such as averages and counters, keep up with float32's."""

    share: float = 0.25
    needs = Needs(steps=True)

    def __post_init__(self) -> None:
        require_limits("state_drift", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None or evidence.is_reference:
            return not_compared("state_drift", evidence)
        if not evidence.drifts:
            return [Finding("state_drift", "skip", "No weight was seen to change without being trained.")]
        stalls = _stalls(evidence, self.share)
        if not stalls:
            message = f"All {len(evidence.drifts)} weights that change without being trained keep up with float32's."
            return [Finding("state_drift", "pass", message, 0.0, self.share)]
        harmful = [name for name in stalls if self._harms(name, evidence)]
        name = max(harmful or stalls, key=lambda name: evidence.drifts[name].error)
        drift, (error, where) = evidence.drifts[name].error, stalls[name]
        message = (
            f"From the same weights, the update of {name} is {error:.0%} off float32's. "
            f"By the end of the training it has drifted by {drift:.0%} of its change."
        )
        return [Finding("state_drift", "fail" if harmful else "warn", message, drift, self.share, where)]

    def _harms(self, name: str, evidence: Evidence) -> bool:
        drift, baseline = evidence.drifts[name], evidence.baseline
        final = baseline.final_state[name]
        # Merely storing the right value costs a roundoff, however little it has changed.
        rounding = 8 * evidence.format.roundoff * norm(final) / norm(final - baseline.initial_state[name])
        limit = max(self.share, rounding)
        return drift.exceeds(limit) or (drift.error > limit and training_harmed(evidence, evidence.loss_margin))


def _stalls(evidence: Evidence, share: float) -> dict[str, tuple[float, str]]:
    """The weights whose update rounding spoils, each with that error and the stage that makes the update."""
    stalls = {}
    for name in evidence.drifts:
        updaters = (replay for replay in evidence.replays if replay.state_error is not None)
        holder = next((r for r in updaters if name.startswith(f"{r.where}/") or r.role == "model"), None)
        gaps = [run.states[name] for run in evidence.short_runs if name in run.states and evidence.own_step]
        if holder and (error := (holder.state_error or 0) * evidence.format.roundoff) > share:
            stalls[name] = error, holder.where
        elif not holder and (errors := [gap.error for gap in gaps if gap.exceeds(share)]):
            stalls[name] = max(errors), "train_step"
    return stalls


def _differs(gap: Gap) -> str:
    return "differs without bound" if gap.error == math.inf else f"differs by {gap.error:.0%}"


def _skipped(check: str, evidence: Evidence, reason: str) -> list[Finding]:
    if evidence.candidate is None or evidence.is_reference:
        return not_compared(check, evidence)
    return [Finding(check, "skip", reason if evidence.own_step else STOCK_STEP)]
