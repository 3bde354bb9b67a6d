"""Names the innermost, earliest stage whose own error explains a failed audit."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mpexp.checks import LayerError
from mpexp.checks.layers import Grade
from mpexp.diagnosis.explanations import explain
from mpexp.diagnosis.update_blame import LOSS_SCALING, blame_collapse, blame_update
from mpexp.evidence import Crash, Evidence, Replay
from mpexp.formats import HALF
from mpexp.report import Culprit, Finding

DTYPE_MISMATCH = "dtype mismatch"


def find_culprits(evidence: Evidence, findings: Sequence[Finding], layer_error: LayerError) -> list[Culprit]:
    """Most likely first. Empty for a passed audit, and where no stage is at fault."""
    failed = {finding.check: finding for finding in findings if finding.status == "fail"}
    if evidence.crash:
        return [_of_crash(evidence.crash, evidence)]
    if not failed or evidence.is_reference or "dtypes" in failed:
        return []
    grades = [grade for grade in layer_error.grades(evidence) if grade.replay.decisive]
    if set(failed) != {"head_dtype"}:
        failures, of_update = [grade for grade in grades if grade.fails], blame_update(evidence, failed)
        # Without a fitting loss scale, gradients fade inside sound layers too.
        faded = all(grade.aspect == "gradient" and grade.value < math.inf for grade in failures)
        if of_update and (not failures or (faded and of_update.cause == LOSS_SCALING)):
            return [of_update]
        if culprits := _of_stages(failures or _most_suspect(grades, evidence), grades, evidence, layer_error):
            return culprits
    return _of_last_resort(evidence, failed)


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


def _of_stages(chosen: list[Grade], grades: list[Grade], evidence: Evidence, check: LayerError) -> list[Culprit]:
    culprits: dict[str, Culprit] = {}
    overflowed = False
    for grade in chosen:
        grade = _innermost(grade, grades)
        given_too_much = grade.replay.largest_input > evidence.format.largest
        # A value that overflowed is too large for the next layers too. That is the same fault.
        if not (overflowed and (given_too_much or grade.replay.largest > evidence.format.largest)):
            culprit = explain(grade, evidence)
            if (origin := _origin(grade, evidence, check)) != culprit.where:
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


def _origin(grade: Grade, evidence: Evidence, check: LayerError) -> str:
    """The stage itself, unless it merely magnifies a rounding that happened before it and that it cannot undo."""
    replay = grade.replay
    if grade.own or replay.role == "input":
        return replay.where
    stages = {other.where: other for other in evidence.measurements if other.probe == replay.probe}
    compute = {layer.where: layer.compute for layer in evidence.dtypes}
    raw = stages.get("input")
    if replay.sources == ("input",):
        if _model_casts(stages):
            return "input"
    elif raw and (raw.weighted_error or 0) > check.limit:
        return "input"
    if replay.role == "loss" or compute.get(replay.where) == "float32":
        blocks = [where for where in reversed(compute) if replay.where.startswith(f"{where}/")]
        return next((where for where in (*replay.sources, *blocks) if compute.get(where) in HALF), replay.where)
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


def _of_last_resort(evidence: Evidence, failed: dict[str, Finding]) -> list[Culprit]:
    """No stage is beyond rounding, so say what comes closest."""
    if set(failed) == {"head_dtype"}:
        return [Culprit(failed["head_dtype"].where or "loss", "lost resolution", failed["head_dtype"].message)]
    if "skipped_steps" in failed and (culprit := blame_collapse(evidence)):
        return [culprit]
    run, unexplained = evidence.candidate, "No layer is at fault when replayed alone."
    if run is not None and not run.finite:
        message = f"{unexplained} The loss that is not finite is computed in the training step: do that in float32."
        return [Culprit("loss", "overflow", message, evidence.step_source)]
    if set(failed) == {"execution_modes"} or not evidence.measurements:
        return []
    kernel = max(evidence.measurements, key=lambda replay: replay.kernel_error or 0)
    if kernel.kernel_error and run is not None and run.execution != "xla":
        message = f"Outside XLA this device adds up in half precision, {kernel.kernel_error:,.0f} roundoffs off here."
        return [Culprit(kernel.where, "lost resolution", message)]
    layers = [replay for replay in evidence.measurements if replay.role != "model" and not replay.negligible]
    worst = max(
        layers or evidence.measurements, key=lambda replay: max(replay.output_error, replay.weighted_error or 0)
    )
    error = max(worst.output_error, worst.weighted_error or 0)
    return [
        Culprit(worst.where, "lost resolution", f"{unexplained} This has the largest error, {error:.3g} roundoffs.")
    ]
