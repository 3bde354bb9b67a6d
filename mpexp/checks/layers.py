"""Whether the layers compute in the policy's dtype, and what that costs each of them."""

from dataclasses import dataclass

from mpexp.checks.check import Needs, not_compared, require_limits
from mpexp.checks.grades import LayerLimits
from mpexp.evidence import Evidence
from mpexp.report import Finding, Status


@dataclass(frozen=True)
class Dtypes:
    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.dtypes:
            return not_compared("dtypes", evidence)
        dtype = evidence.policy.compute_dtype
        running, total = count_in_precision(evidence)
        if not running:
            message = (
                f"No layer ran in {dtype}, so nothing was audited. A loaded model keeps its saved policy, and dtype= "
                "overrides the global one: create the layers in the builder, or use model.source=file.keras."
            )
            return [Finding("dtypes", "fail", message, 0, 1)]
        return [Finding("dtypes", "pass", f"{running} of {total} layers compute in {dtype}.", running, 1)]


def count_in_precision(evidence: Evidence) -> tuple[int, int]:
    """How many innermost layers compute in the policy's dtype, and how many there are."""
    dtype = evidence.policy.compute_dtype
    layers = [layer for layer in evidence.dtypes if layer.leaf]
    # A layer that was never seen, such as a cell inside a compiled loop, counts by its policy if any other ran.
    ran = any(layer.compute == dtype and layer.output is not None for layer in evidence.dtypes)
    return sum(ran and layer.compute == dtype for layer in layers), len(layers)


@dataclass(frozen=True)
class LayerError(LayerLimits):
    """Each stage's own error, from its replays."""

    def __post_init__(self) -> None:
        require_limits("layer_error", self)

    @property
    def needs(self) -> Needs:
        return Needs(layer_limits=self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.measurements:
            return not_compared("layer_error", evidence)
        if grades := self.grades(evidence):
            worst = next(iter(self.failures(evidence)), None) or max(
                grades, key=lambda grade: grade.value / grade.limit
            )
            others = len({grade.replay.where for grade in grades}) - 1
            message = worst.message + f" Other stages beyond rounding: {others}." * bool(others)
            status: Status = "fail" if worst.fails else "warn"
            return [Finding("layer_error", status, message, worst.value, worst.limit, worst.replay.where)]
        counted = [r for r in evidence.measurements if r.role in ("input", "layer", "loss") and not r.negligible]
        largest = max(counted or evidence.measurements, key=lambda replay: replay.output_error)
        message = " ".join([f"All {len(evidence.replays)} replayed stages are within rounding.", *evidence.notes[:3]])
        return [Finding("layer_error", "pass", message, largest.output_error, self.limit, largest.where)]
