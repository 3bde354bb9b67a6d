"""Blames the optimizer and the code around it."""

import math

import numpy as np

from mpexp.engine.causes.explaining import NO_EXPERIMENT
from mpexp.engine.judge import Limit, judge
from mpexp.engine.observers.scaling import LOSS_SCALING, SKIPPED_STEP
from mpexp.evidence import Evidence, Run
from mpexp.observations import NO_CAUSE, OPTIMIZER, TRAIN_STEP, Kind, Mechanism, Quantity
from mpexp.report import Culprit, Finding

STALLED = "stalled updates"
RUNAWAY = "runaway scale"
MOST_GROWTH = 1.25
"""A scale that is added up at least doubles at each step, and a sound one does not grow."""

Failed = dict[str, Finding]


def is_of_update(culprit: Culprit) -> bool:
    """No pin reaches such a culprit."""
    return culprit.where == OPTIMIZER.path or culprit.cause in (LOSS_SCALING, SKIPPED_STEP, RUNAWAY)


def of_update(evidence: Evidence, failed: Failed) -> Culprit | None:
    run = evidence.candidate
    if run is None:
        return None
    return (
        _of_runaway_scales(evidence)
        or _of_the_optimizer(evidence)
        or _of_missing_scale(run, failed)
        or _of_gradient_size(evidence, failed)
        or _of_scaling_trial(evidence, failed)
        or _of_fixed_scale(evidence, run)
        or _of_lost_values(evidence, failed)
    )


def of_collapse(evidence: Evidence) -> Culprit | None:
    """Blames the stage whose backward pass overflows at the lowest scale: a layer before its block, then the last."""
    overflows = evidence.observed(Quantity.GRADIENT_OVERFLOW)[::-1]
    if not overflows:
        return None
    worst = min(overflows, key=lambda one: (one.candidate, one.place.kind in (Kind.BLOCK, Kind.MODEL)))
    message = (
        f"Its gradient overflows {evidence.format.name} {worst.snapshot} with the loss scale as low as "
        f"{worst.candidate:g}, so the scaler keeps skipping steps."
    )
    return Culprit(worst.place.path, "overflow", message)


def _of_the_optimizer(evidence: Evidence) -> Culprit | None:
    """Where only a layer's own dtype makes its weights narrow, that layer is the place to mend it."""
    update = next(iter(evidence.observed(Quantity.OWN_UPDATE)), None)
    broken = next((one for one in evidence.observed(Quantity.FINITE_WEIGHT) if one.origin), None)
    if update and update.mechanism:
        weight, mechanism = update.place.part, update.mechanism
        off = "is not finite" if update.error == math.inf else f"is {update.error:,.0%} off float32's"
        sentences = [f"From the same weights and gradients, its update of {weight} {off}.", update.detail]
    elif broken:
        weight, mechanism = broken.place.part, Mechanism(NO_CAUSE, NO_EXPERIMENT, evidence.step_source)
        sentences = [f"With finite gradients, an update made {weight} non-finite."]
    else:
        return None
    dtype = evidence.weight_dtypes[weight]
    is_the_layers_choice = dtype != "float32" and evidence.policy.variable_dtype == "float32"
    remedy = mechanism.remedy
    if dtype != "float32":
        remedy = "Keep the weights in float32."
        sentences.append(f"The optimizer computes in the weight's dtype, {dtype}.")
    where = weight.rpartition("/")[0] if is_the_layers_choice else OPTIMIZER.path
    message = " ".join(filter(None, [*sentences, mechanism.detail]))
    return Culprit(where, mechanism.cause, message, mechanism.source, remedy=remedy)


def _of_runaway_scales(evidence: Evidence) -> Culprit | None:
    """Keras itself adds up the scales of a layer that is called twice, and that layer's replay says so."""
    growths = [one for one in evidence.observed(Quantity.SCALE_GROWTH) if one.error > MOST_GROWTH]
    if not growths or len(growths) < len(evidence.observed(Quantity.SCALE_GROWTH)):
        return None
    worst = max(growths, key=lambda one: one.error)
    message = (
        f"The scales of {worst.place.part} grow {worst.error:.2g}-fold at each step, although its values do not. What "
        "Keras hands over as a scale's gradient is its next value, so a step that adds those up or multiplies them "
        "makes it run away."
    )
    remedy = "For a weight with overwrite_with_gradient, take the maximum of its gradients, and do not scale them."
    return Culprit(TRAIN_STEP.path, RUNAWAY, message, evidence.step_source, remedy=remedy)


def _of_missing_scale(run: Run, failed: Failed) -> Culprit | None:
    underflow = failed.get("gradient_underflow")
    if underflow is None or run.dynamic_scale:
        return None
    reason = "No dynamic loss scale lifts it: compile adds one only if the model's own policy is mixed_float16."
    return Culprit(OPTIMIZER.path, LOSS_SCALING, f"At {underflow.where}, {underflow.message} {reason}")


def _of_gradient_size(evidence: Evidence, failed: Failed) -> Culprit | None:
    """A step that is sound at every scale in float32 gets its gradients wrong in some other way."""
    trial = next(iter(evidence.observed(Quantity.SCALING)), None)
    if "gradient_scale" not in failed or not trial or not trial.mechanism or judge(trial, Limit(0.0)).status == "pass":
        return None
    message = f"{failed['gradient_scale'].message} {trial.mechanism.detail}"
    return Culprit(OPTIMIZER.path, LOSS_SCALING, message, trial.mechanism.source)


def _of_scaling_trial(evidence: Evidence, failed: Failed) -> Culprit | None:
    finding = failed.get("step_scaling")
    for trial in evidence.observed(Quantity.SCALING, Quantity.SKIP):
        if finding and trial.mechanism and trial.error == finding.value:
            mechanism = trial.mechanism
            return Culprit(TRAIN_STEP.path, mechanism.cause, f"{finding.message} {mechanism.detail}", mechanism.source)
    return None


def _of_fixed_scale(evidence: Evidence, run: Run) -> Culprit | None:
    overflows = evidence.observed(Quantity.GRADIENT_OVERFLOW)
    if not overflows or run.dynamic_scale or np.isfinite(run.gradient_norms).all():
        return None
    message = (
        f"At the fixed loss scale of {overflows[0].candidate:g} the gradient overflows {evidence.format.name} "
        f"in {overflows[0].place.path}, and nothing skips that update."
    )
    return Culprit(OPTIMIZER.path, LOSS_SCALING, message)


def _of_lost_values(evidence: Evidence, failed: Failed) -> Culprit | None:
    stalled, underflow = failed.get("stalled_updates"), failed.get("gradient_underflow")
    if stalled:
        where = stalled.where if evidence.policy.variable_dtype == "float32" and stalled.where else OPTIMIZER.path
        return Culprit(where, STALLED, f"In {stalled.where}, {stalled.message}")
    if underflow and underflow.where:
        return Culprit(underflow.where, "underflow", underflow.message)
    return None
