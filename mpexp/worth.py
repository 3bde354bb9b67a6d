"""Whether a policy pays depends on more than its measured step."""

from dataclasses import dataclass

from mpexp.evidence import Misfit

CPU_TIMINGS = "Step times were measured on a CPU. They do not predict a GPU's."
COST_METRICS = ("step_seconds", "predict_seconds", "peak_memory_bytes", "compiled_memory_bytes", "weight_bytes")


@dataclass(frozen=True)
class Cost:
    """What else decides whether the policy pays, beside the measured step and the share of the work."""

    misfits: tuple[Misfit, ...] = ()
    """The heavy layers whose `sizes` are no `multiple` that suits a GPU, with their `share` of the work."""
    casts: int = 0
    """The tensors that pins have cast in a forward pass."""
    cast_values: int = 0
