"""These lines say what is known of a policy's gain. Nothing here is a prediction."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from mpexp.reports import wording
from mpexp.settings import Execution
from mpexp.worth import Cost

if TYPE_CHECKING:
    from mpexp.report import Report

MEASURES = {
    "step_seconds": ("A step takes", "{:.3g} ms", 1e3),
    "peak_memory_bytes": ("Its memory peaks at", "{:,.2f} MiB", 2**-20),
    "compiled_memory_bytes": ("By XLA's analysis it needs", "{:,.2f} MiB", 2**-20),
}


def gain_lines(report: Report) -> list[str]:
    """Gives the lines that say what a policy gains. Only a policy that passed has any."""
    if not report.passed or report.cost is None:
        return []
    lines = _measured(report)
    if report.coverage and report.coverage.work_share is not None:
        share = wording.share_text(report.coverage.work_share)
        lines.append(f"{share} of the multiply-adds run in {wording.precision_name(report.policy)}.")
    sizes = [report.metrics.get(side, {}).get("weight_bytes") for side in ("candidate", "baseline")]
    if report.is_coarse and sizes[0] and sizes[1]:
        told = [wording.metric_text("weight_bytes", size) for size in sizes]
        lines.append(f"The weights take {told[0]}, against {told[1]} in float32 ({sizes[0] / sizes[1]:.2f}x).")
    return lines + _costs(report.cost)


def _measured(report: Report) -> list[str]:
    baseline, candidate = report.metrics.get("baseline", {}), report.metrics.get("candidate", {})
    lines = []
    for key, (subject, unit, factor) in MEASURES.items():
        measured, reference = candidate.get(key, math.nan), baseline.get(key, math.nan)
        if measured > 0 and reference > 0:
            sizes = unit.format(measured * factor), unit.format(reference * factor)
            lines.append(f"{subject} {sizes[0]}, against {sizes[1]} in float32 ({measured / reference:.2f}x).")
    if lines and report.device == "cpu":
        lines.append("That is on a CPU, and does not predict a GPU.")
    if lines and report.execution == Execution.XLA and "compiled_memory_bytes" not in candidate:
        lines.append("memory=true adds XLA's analysis of the step's memory, which compiles it once more.")
    return lines


def _costs(cost: Cost) -> list[str]:
    return [
        f"{one.where} does {one.share:.0%} of the multiply-adds with {one.sizes[0]} x {one.sizes[1]} channels, and "
        f"tensor cores want multiples of {one.multiple}."
        for one in cost.misfits
    ]
