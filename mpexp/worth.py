"""Says what is known of a policy's gain. Nothing here is a prediction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mpexp.evidence import Misfit

WORTH = "Is it worth it?"
MEASURES = {
    "step_seconds": ("A step takes", "{:.3g} ms", 1e3),
    "peak_memory_bytes": ("Its memory peaks at", "{:,.2f} MiB", 2**-20),
    "compiled_memory_bytes": ("By XLA's analysis it needs", "{:,.2f} MiB", 2**-20),
}


@dataclass(frozen=True)
class Cost:
    """What else decides whether the policy pays, beside the measured step and the share of the work."""

    misfits: tuple[Misfit, ...] = ()
    casts: int = 0
    """The tensors that pins have cast in a forward pass."""
    cast_values: int = 0

    def lines(self) -> list[str]:
        casts = f"Casts that the pins add to a forward pass: {self.casts}, of {self.cast_values:,} values."
        return [
            f"{one.where} does {one.share:.0%} of the multiply-adds with {one.sizes[0]} x {one.sizes[1]} channels, and "
            f"tensor cores want multiples of {one.multiple}."
            for one in self.misfits
        ] + [casts] * bool(self.casts)


def measured_lines(metrics: Mapping[str, Mapping[str, float]], on_cpu: bool, with_xla: bool) -> list[str]:
    lines, candidate = [], metrics.get("candidate", {})
    for key, (subject, unit, factor) in MEASURES.items():
        own, exact = candidate.get(key, math.nan), metrics.get("baseline", {}).get(key, math.nan)
        if own > 0 and exact > 0:
            sizes = unit.format(own * factor), unit.format(exact * factor)
            lines.append(f"{subject} {sizes[0]}, against {sizes[1]} in float32 ({own / exact:.2f}x).")
    if lines and on_cpu:
        lines.append("That is on a CPU, and does not predict a GPU.")
    if lines and with_xla and "compiled_memory_bytes" not in candidate:
        lines.append("memory=true adds XLA's analysis of the step's memory, which compiles it once more.")
    return lines
