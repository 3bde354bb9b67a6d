"""Whether the model runs at all, and runs alike however it is executed."""

import math
from dataclasses import dataclass

from mpexp.checks.check import Needs, margin_in, require_limits
from mpexp.checks.grades import LayerLimits
from mpexp.checks.losses import loss_yardstick
from mpexp.evidence import Evidence
from mpexp.report import Finding, Status
from mpexp.settings import Execution, require_integer


@dataclass(frozen=True)
class ExecutionModes:
    """Eager, graph and XLA execution give the same loss on one batch, after `steps` training steps in each."""

    limit: float = 16.0
    """Roundoffs."""
    margin: float | None = None
    steps: int = 0

    def __post_init__(self) -> None:
        require_limits("execution_modes", self)
        require_integer("checks.execution_modes.steps", self.steps, 0)

    @property
    def needs(self) -> Needs:
        return Needs(modes=True, mode_steps=self.steps)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        modes, run = evidence.modes, evidence.candidate
        if run is None or len(modes) < 2:
            return [Finding("execution_modes", "skip", "Modes are compared once a half-precision training is sound.")]
        # A kernel that only this CPU runs in half precision is no fault of the model.
        excused = (
            any(replay.kernel_error for replay in evidence.measurements) or not evidence.baseline.inference_settled
        )
        for mode, outcome in modes.items():
            if isinstance(outcome, str):
                return [Finding("execution_modes", "fail", f"In {mode} mode the model crashes: {outcome}")]
        losses = {mode: float(outcome) for mode, outcome in modes.items()}
        finite = sorted(loss for loss in losses.values() if math.isfinite(loss))
        # Three modes outvote the odd one. With fewer, the mode that trained is the standard.
        usual = finite[1] if len(finite) == 3 else losses.get(run.execution, math.nan)
        size = loss_yardstick(usual, evidence.baseline)
        gaps = {
            mode: abs(loss - usual) / size if math.isfinite(loss - usual) else math.inf for mode, loss in losses.items()
        }
        mode = max(gaps, key=gaps.__getitem__)
        roundoffs = gaps[mode] / evidence.coarsest.roundoff
        if roundoffs <= self.limit and (not evidence.quantized or gaps[mode] <= margin_in(evidence, self.margin)):
            return [Finding("execution_modes", "pass", f"These agree: {', '.join(modes)}.", roundoffs, self.limit)]
        status: Status = "fail" if gaps[mode] > margin_in(evidence, self.margin) and not excused else "warn"
        message = f"In {mode} mode the loss on one batch is {losses[mode]:.4g}, against {usual:.4g} otherwise."
        return [Finding("execution_modes", status, message, roundoffs, self.limit)]


@dataclass(frozen=True)
class DeviceKernels:
    """Errors that come from this CPU adding up in half precision outside XLA."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.measurements:
            return [Finding("device_kernels", "skip", "No layer was replayed.")]
        # A layer that fails anyway has to be pinned, and then runs on other kernels.
        failing = {grade.replay.where for grade in LayerLimits().failures(evidence)}
        others = [replay for replay in evidence.measurements if replay.where not in failing]
        error, where = max(((replay.kernel_error or 0.0, replay.where) for replay in others), default=(0.0, ""))
        if not error:
            return [Finding("device_kernels", "pass", "No replayed error comes from this device's kernels.", 0.0)]
        if (evidence.candidate or evidence.baseline).execution == Execution.XLA:
            message = (
                f"XLA ran the model, and avoids the kernels that add up in {evidence.format.name}. Keep jit_compile on."
            )
            return [Finding("device_kernels", "pass", message, error, None, where)]
        message = (
            f"Outside XLA this device adds up in {evidence.format.name}, which costs {error:,.0f} roundoffs here. "
            "That error is the device's, and a GPU's kernel does not make it. On a CPU, compile with jit_compile=True."
        )
        return [Finding("device_kernels", "warn", message, error, None, where)]
