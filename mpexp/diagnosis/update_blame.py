"""Names the faults that lie in loss scaling and weight updates, and not in any layer."""

import math

import numpy as np

from mpexp.checks.scaling import gradient_ratio
from mpexp.evidence import Evidence
from mpexp.report import Culprit, Finding

LOSS_SCALING, STALLED = "loss scaling", "stalled updates"


def blame_update(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    """Faults of the optimizer and of the code around it."""
    run, dtype = evidence.candidate, evidence.format.name
    if run is None:
        return None
    if evidence.broken_weight:
        message = (
            f"With finite gradients, an update made {evidence.broken_weight} non-finite. The optimizer computes in the "
            f"weight's dtype, and in {dtype} squared gradients and a small epsilon round to zero."
        )
        in_one_layer = (
            evidence.policy.variable_dtype == "float32" and evidence.weight_dtypes[evidence.broken_weight] != "float32"
        )
        return Culprit(evidence.broken_weight.rpartition("/")[0] if in_one_layer else "optimizer", "underflow", message)
    underflow = failed.get("gradient_underflow")
    if underflow and not run.dynamic_scale:
        reason = " No dynamic loss scale lifts it: compile adds one only if the model's own policy is mixed_float16."
        return Culprit("optimizer", LOSS_SCALING, f"At {underflow.where}, {underflow.message}{reason}")
    if "gradient_scale" in failed and (found := gradient_ratio(evidence)) and found[1] > 1 and found[0]:
        message = f"{failed['gradient_scale'].message} {_scaling_mistake(*found)}"
        return Culprit("optimizer", LOSS_SCALING, message, evidence.step_source)
    overflow = next((replay for replay in evidence.measurements if replay.overflow_scale), None)
    if overflow and not run.dynamic_scale and not np.isfinite(run.gradient_norms).all():
        message = (
            f"At the fixed loss scale of {overflow.overflow_scale:g} the gradient overflows {dtype} "
            f"in {overflow.where}, and nothing skips that update."
        )
        return Culprit("optimizer", LOSS_SCALING, message)
    if stalled := failed.get("stalled_updates"):
        where = stalled.where if evidence.policy.variable_dtype == "float32" and stalled.where else "optimizer"
        return Culprit(where, STALLED, f"In {stalled.where}, {stalled.message}")
    if underflow and underflow.where:
        return Culprit(underflow.where, "underflow", underflow.message)
    return None


def _scaling_mistake(ratio: float, scale: float) -> str:
    if abs(math.log2(ratio * scale)) < 1:
        return "The training step never calls optimizer.scale_loss, yet the optimizer divides by the scale."
    if ratio < 1:
        return "The training step clips, normalises or unscales the gradients, and then the optimizer unscales them."
    return "The loss is scaled twice, or the gradients reach the optimizer without being unscaled."


def blame_collapse(evidence: Evidence) -> Culprit | None:
    """The stage whose backward pass overflows at the lowest scale: a layer before its block, then the first to run."""
    overflows = [replay for replay in reversed(evidence.measurements) if replay.overflow_scale]
    if not overflows:
        return None
    worst = min(overflows, key=lambda replay: (replay.overflow_scale, replay.role in ("block", "model")))
    message = (
        f"Its gradient overflows {evidence.format.name} {worst.probe} with the loss scale as low as "
        f"{worst.overflow_scale:g}, so the scaler keeps skipping steps."
    )
    return Culprit(worst.where, "overflow", message)
