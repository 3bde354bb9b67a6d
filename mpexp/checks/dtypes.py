"""Whether the policy took effect."""

from dataclasses import dataclass

from mpexp.checks.check import not_compared
from mpexp.evidence import Evidence
from mpexp.report import Finding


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
