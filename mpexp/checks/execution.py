"""Whether the model runs alike however it is executed."""

from collections.abc import Iterable
from dataclasses import dataclass

from mpexp.checks.check import margin_in, require_limits, skipped, skipped_in_training
from mpexp.engine.bench import Bench, Record
from mpexp.engine.judge import Limit, worst_of
from mpexp.engine.limits import ROUNDING, StageLimits
from mpexp.engine.observers.modes import observe_modes
from mpexp.evidence import Evidence
from mpexp.observations import Quantity
from mpexp.report import Finding
from mpexp.settings import Execution, require_integer


@dataclass(frozen=True)
class ExecutionModes:
    """Eager, graph and XLA execution give the same loss, after `steps` training steps in each."""

    limit: float = ROUNDING
    """It is in roundoffs."""
    margin: float | None = None
    steps: int = 0

    def __post_init__(self) -> None:
        require_limits("execution_modes", self)
        require_integer("checks.execution_modes.steps", self.steps, 0)

    def observe(self, bench: Bench) -> Iterable[Record]:
        return observe_modes(bench, self.steps)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        modes, roundoff = evidence.observed(Quantity.MODE), evidence.coarsest.roundoff
        crashes = [one for one in modes if one.candidate is None]
        margin = margin_in(evidence, self.margin)
        judged = worst_of(crashes or modes, Limit(self.limit * roundoff, margin))
        if judged is None:
            return skipped_in_training("execution_modes", evidence, "It takes two modes, and a loss that is finite.")
        found = judged.observation
        if crashes:
            return [Finding("execution_modes", "fail", f"In {found.place.part} mode the model crashes: {found.detail}")]
        message = f"In {found.place.part} mode the loss is {found.candidate:.4g}, and otherwise {found.reference:.4g}."
        if found.doubt:
            message += f" {found.doubt}"
        if judged.status == "pass":
            message = f"These agree: {', '.join(one.place.part for one in modes)}."
        limit = min(self.limit, margin / roundoff) if judged.fails else self.limit
        return [Finding("execution_modes", judged.status, message, found.error / roundoff, limit)]


@dataclass(frozen=True)
class DeviceKernels:
    """Warns of errors that come from this CPU adding up in half precision outside XLA."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.measurements:
            return skipped("device_kernels", evidence, "No layer was replayed.")
        # A layer that fails anyway has to be pinned, and then runs on other kernels.
        failing = {one.observation.place for one in StageLimits().failures(evidence)}
        judged = worst_of((one for one in evidence.observed(Quantity.KERNEL) if one.place not in failing), Limit(0.0))
        if judged is None:
            return [Finding("device_kernels", "pass", "No replayed error comes from this device's kernels.", 0.0)]
        dtype, where = evidence.format.name, judged.observation.place.path
        roundoffs = judged.observation.error / evidence.format.roundoff
        if evidence.baseline.execution == Execution.XLA:
            message = f"XLA ran the model, and avoids the kernels that add up in {dtype}. Keep jit_compile on."
            return [Finding("device_kernels", "pass", message, roundoffs, None, where)]
        message = (
            f"Outside XLA this device adds up in {dtype}, which costs {roundoffs:,.0f} roundoffs here. "
            "That error is the device's, and a GPU's kernel does not make it. On a CPU, compile with jit_compile=True."
        )
        return [Finding("device_kernels", "warn", message, roundoffs, None, where)]
