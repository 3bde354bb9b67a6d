"""Names what explains a failed audit: the innermost, earliest stage with an error of its own, or the update."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpexp.checks.grades import Grade, LayerLimits
from mpexp.checks.updates import gradient_ratio
from mpexp.diagnosis.explanations import explain
from mpexp.diagnosis.outside import outside_layers
from mpexp.evidence import Crash, Evidence, Replay
from mpexp.numerics.formats import HALF
from mpexp.replay.float8 import SATURATED
from mpexp.report import Culprit, Finding
from mpexp.settings import Execution

DTYPE_MISMATCH, LOSS_SCALING, STALLED = "dtype mismatch", "loss scaling", "stalled updates"
SKIPPED_STEP = "skipped step"
TOO_LARGE = 1.25
"""Times float32's updates. Rounding a weight loses as much of an update as it adds, or more."""


def find_culprits(evidence: Evidence, findings: Sequence[Finding], limits: LayerLimits) -> list[Culprit]:
    """Most likely first. Empty for a passed audit, and where the evidence points at nothing."""
    failed = {finding.check: finding for finding in findings if finding.status == "fail"}
    if evidence.crash:
        return [_of_crash(evidence.crash, evidence)]
    if not failed or evidence.is_reference or "dtypes" in failed:
        return []
    grades = [grade for grade in limits.grades(evidence) if grade.replay.decisive]
    if set(failed) != {"head_dtype"}:
        failures, of_update = [grade for grade in grades if grade.fails], _of_update(evidence, failed)
        # Without a fitting loss scale, gradients fade inside sound layers too.
        faded = all(grade.aspect == "gradient" and grade.value < math.inf for grade in failures)
        if of_update and (not failures or (faded and of_update.cause in (LOSS_SCALING, SKIPPED_STEP))):
            return [of_update]
        if failures:
            return _of_stages(failures, grades, evidence, limits)
        # An error that is plainly a step's or a metric's own outranks a stage that is only suspect.
        if culprits := outside_layers(evidence, failed, suspected=bool(grades)):
            return culprits
        if grades:
            return _of_stages(_most_suspect(grades, evidence), grades, evidence, limits)
    return _of_remaining_signs(evidence, failed)


def merge_repeats(culprits: Sequence[Culprit]) -> tuple[Culprit, ...]:
    """One line of code that fails in several layers is one culprit."""
    groups: dict[tuple[str, str], list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault((culprit.source or culprit.where, culprit.cause), []).append(culprit)
    merged = []
    for first, *others in groups.values():
        places = ", ".join(other.where for other in others[:3]) + (f" and {len(others) - 3} more" * (len(others) > 3))
        merged.append(replace(first, message=f"{first.message} The same happens in {places}.") if others else first)
    return tuple(merged)


def _of_crash(crash: Crash, evidence: Evidence) -> Culprit:
    about_types = any(word in crash.error.lower() for word in ("float", "half", "type"))
    message = f"It runs in float32, but crashes under {evidence.policy.name} {crash.phase}. {crash.error}"
    return Culprit(crash.where, DTYPE_MISMATCH if about_types else "crash", message, crash.source)


def _of_stages(chosen: list[Grade], grades: list[Grade], evidence: Evidence, limits: LayerLimits) -> list[Culprit]:
    culprits: dict[str, Culprit] = {}
    overflowed = False
    for grade in chosen:
        grade = _maker(_innermost(grade, grades), grades, evidence)
        # Its scale was learnt from what an earlier culprit left of its input, and is replayed on the whole of it.
        if culprits and grade.replay.float8 and grade.replay.mechanism and grade.replay.mechanism.cause == SATURATED:
            continue
        given_too_much = grade.replay.largest_input > evidence.format.largest
        # A value that overflowed is too large for the next layers too. That is the same fault.
        if not (overflowed and (given_too_much or grade.replay.largest > evidence.format.largest)):
            culprit = explain(grade, evidence)
            if (origin := _origin(grade, evidence, limits)) != culprit.where:
                message = f"Its rounding to {evidence.format.name} shows in {culprit.where}. {culprit.message}"
                culprit = replace(culprit, where=origin, message=message)
            culprits.setdefault(culprit.where, culprit)
        overflowed |= grade.replay.largest > evidence.format.largest
    return list(culprits.values())


def _innermost(grade: Grade, grades: list[Grade]) -> Grade:
    """A block inherits the error of a layer inside it."""
    block = grade.replay
    inside = [
        other
        for other in grades
        if other.replay.probe == block.probe
        and (other.fails or (other.aspect == grade.aspect and other.value >= grade.value / 4))
        and other.replay is not block
        and (
            other.replay.where.startswith(f"{block.where}/") or (block.role == "model" and other.replay.role != "loss")
        )
    ]
    return _innermost(inside[0], [other for other in grades if other is not grade]) if inside else grade


def _maker(grade: Grade, grades: list[Grade], evidence: Evidence) -> Grade:
    """A layer is innocent of a value that overflowed in its block's own operations, as attention's scores do."""
    replay, limit = grade.replay, evidence.format.largest
    for other in grades if replay.largest_input > limit else ():
        block = other.replay
        hands_down = block.probe == replay.probe and block.where in replay.sources and block.role == "block"
        made = block.largest_input <= limit and block.mechanism and block.mechanism.cause == "overflow"
        if hands_down and made and replay.where.startswith(f"{block.where}/"):
            return other
    return grade


def _origin(grade: Grade, evidence: Evidence, limits: LayerLimits) -> str:
    """The stage itself, unless it merely magnifies a rounding that happened before it and that it cannot undo."""
    replay = grade.replay
    if grade.own or replay.role == "input":
        return replay.where
    stages = {other.where: other for other in evidence.measurements if other.probe == replay.probe}
    compute = {layer.where: layer.compute for layer in evidence.dtypes}
    raw = stages.get("input")
    if replay.sources == ("input",):
        # Where the cast wipes out a column's variation, the layer that reads it is left with nothing to compute on.
        if _model_casts(stages) or limits.ruins_input(evidence):
            return "input"
    elif raw and (raw.weighted_error or 0) > limits.limit:
        return "input"
    if replay.role == "loss" or compute.get(replay.where) == "float32":
        blocks = [where for where in reversed(compute) if replay.where.startswith(f"{where}/")]
        return next(
            (where for where in (*replay.sources, *blocks) if compute.get(where) in (*HALF, "float8")), replay.where
        )
    return replay.where


def _model_casts(stages: dict[str, Replay]) -> bool:
    return any(stage.role == "model" and stage.largest_input for stage in stages.values())


def _most_suspect(grades: list[Grade], evidence: Evidence) -> list[Grade]:
    """Harm that shows only at inference comes from state. An own error outranks a magnified one."""
    run, baseline = evidence.candidate, evidence.baseline
    trained_well = run is not None and run.metrics["final_loss"] <= 1.5 * abs(baseline.metrics["final_loss"])

    def rank(grade: Grade) -> tuple[bool, bool, bool, float]:
        is_state = grade.aspect == "state"
        return is_state == trained_well, grade.own, grade.replay.role != "input", grade.value / grade.limit

    return sorted(grades, key=rank, reverse=True)[:1]


def _of_remaining_signs(evidence: Evidence, failed: dict[str, Finding]) -> list[Culprit]:
    """No stage is beyond rounding."""
    if set(failed) == {"head_dtype"}:
        return [Culprit(failed["head_dtype"].where or "loss", "lost resolution", failed["head_dtype"].message)]
    if "skipped_steps" in failed and (culprit := _of_collapse(evidence)):
        return [culprit]
    run = evidence.candidate
    kernel = max(evidence.measurements, key=lambda replay: replay.kernel_error or 0, default=None)
    if kernel and kernel.kernel_error and run is not None and run.execution != Execution.XLA:
        message = f"Outside XLA this device adds up in half precision, {kernel.kernel_error:,.0f} roundoffs off here."
        return [Culprit(kernel.where, "lost resolution", message)]
    return []


def _of_update(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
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
    if culprit := _of_scaling(evidence, failed):
        return culprit
    overflow = next((replay for replay in evidence.measurements if replay.overflow_scale), None)
    if overflow and not run.dynamic_scale and not np.isfinite(run.gradient_norms).all():
        message = (
            f"At the fixed loss scale of {overflow.overflow_scale:g} the gradient overflows {dtype} "
            f"in {overflow.where}, and nothing skips that update."
        )
        return Culprit("optimizer", LOSS_SCALING, message)
    first = evidence.short_runs[0] if evidence.short_runs else None
    if first and first.update_ratio > TOO_LARGE and dtype == "float16" and evidence.policy.variable_dtype == dtype:
        message = (
            f"From the same weights, its first updates are {first.update_ratio:.3g} times as large as float32's. It "
            "computes in float16, where squared gradients round to zero, and its epsilon is too small to guard the "
            "division by them. Raise the epsilon to 1e-3, or use the mixed policy."
        )
        return Culprit("optimizer", "underflow", message)
    if stalled := failed.get("stalled_updates"):
        where = stalled.where if evidence.policy.variable_dtype == "float32" and stalled.where else "optimizer"
        return Culprit(where, STALLED, f"In {stalled.where}, {stalled.message}")
    if underflow and underflow.where:
        return Culprit(underflow.where, "underflow", underflow.message)
    return None


def _of_scaling(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    trial, step = evidence.scaler_trial, failed.get("step_scaling")
    # A step that is sound at every scale in float32 gets its gradients wrong in some other way.
    cleared = trial is not None and not trial.scaled.exceeds(0.0)
    if "gradient_scale" in failed and not cleared and (found := gradient_ratio(evidence)) and found[1] > 1 and found[0]:
        if trial and not trial.scales_loss:
            mistake = "The training step never calls optimizer.scale_loss, yet the optimizer divides by the scale."
        elif found[0] < 1 and evidence.own_step:
            mistake = (
                "The step clips, normalises or unscales its scaled gradients, and the optimizer unscales them too."
            )
        elif found[0] > 1 and (trial or abs(math.log2(found[0] / found[1])) < 1):
            mistake = "The loss or a part of it is scaled twice, or a scaled gradient is used as if it were not."
        else:
            return None
        return Culprit("optimizer", LOSS_SCALING, f"{failed['gradient_scale'].message} {mistake}", evidence.step_source)
    if trial is None or step is None:
        return None
    if step.value == trial.scaled.error:
        mistake = "A term is added after scale_loss, or the step measures or limits gradients that are still scaled."
        if not trial.scales_loss:
            mistake = "An optimizer divides by its own scale, but the step never calls its scale_loss."
        return Culprit("train_step", LOSS_SCALING, f"{step.message} {mistake}", evidence.step_source)
    mistake = "The step keeps something from gradients that overflowed, or counts on an update that never took place."
    return Culprit("train_step", SKIPPED_STEP, f"{step.message} {mistake}", evidence.step_source)


def _of_collapse(evidence: Evidence) -> Culprit | None:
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
