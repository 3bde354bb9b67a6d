"""Blames what no replay of a stage can show: a step's own arithmetic, a state, `predict_step` and the metrics."""

import math

from mpexp.engine.causes.explaining import NO_EXPERIMENT
from mpexp.evidence import Evidence
from mpexp.formats.floats import HALF
from mpexp.observations import NO_CAUSE, PREDICT, TRAIN_STEP, Mechanism, Quantity
from mpexp.report import Culprit, Finding

TRAINING_HARMS = {"loss_curve", "finite_loss", "skipped_steps", "gradient_scale", "live_kernels"}
OF_THE_STEP = (Quantity.STEP_LOSS, Quantity.GRADIENT, Quantity.UPDATE)


def outside_layers(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> list[Culprit]:
    """With a stage `suspected`, it leaves out what may only be inherited from that."""
    found = (
        _of_state(evidence, failed) or _of_step(evidence, failed, suspected),
        _of_predict_step(evidence, failed),
        _of_metric(evidence, failed, suspected),
    )
    return [culprit for culprit in found if culprit]


def _culprit(where: str, finding: Finding, mechanism: Mechanism) -> Culprit:
    """The code around the layers is blamed unless the experiment led into one of them."""
    return Culprit(mechanism.where or where, mechanism.cause, f"{finding.message} {mechanism.detail}", mechanism.source)


def _of_state(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    finding, run = failed.get("state_drift"), evidence.candidate
    if finding is None or finding.where is None or run is None:
        return None
    is_spoilt = finding.value == math.inf
    if is_spoilt and run.first_broken is not None:
        return None  # Whatever broke the step has spoilt the state too.
    seen = [one for one in evidence.observed(Quantity.DRIFT, Quantity.WEIGHT_UPDATE) if one.origin == finding.where]
    mechanism = next((one.mechanism for one in seen if one.mechanism), None)
    source = evidence.step_source if finding.where == TRAIN_STEP.path else None
    return _culprit(finding.where, finding, mechanism or Mechanism(NO_CAUSE, NO_EXPERIMENT, source))


def _of_step(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> Culprit | None:
    """Its error must be seen: as a failure from the same weights, or as a cause beside harm."""
    of_the_step = [one for one in evidence.observations if one.place == TRAIN_STEP and one.quantity in OF_THE_STEP]
    mechanisms = (one.mechanism for one in sorted(of_the_step, key=lambda one: -one.error) if one.mechanism)
    seen = next((mechanism for mechanism in mechanisms if mechanism.cause != NO_CAUSE), None)
    finding = failed.get("step_error")
    if not evidence.own_step or (suspected and not (seen and finding)):
        return None
    if finding is None and seen:
        finding = next((finding for check, finding in failed.items() if check in TRAINING_HARMS), None)
    if finding is None:
        return None
    unseen = Mechanism(NO_CAUSE, f"No layer is at fault when replayed. {NO_EXPERIMENT}", evidence.step_source)
    return _culprit(TRAIN_STEP.path, finding, seen or unseen)


def _of_predict_step(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    finding = failed.get("predictions")
    seen = next((one.mechanism for one in evidence.observations if one.origin == PREDICT.path), None)
    if finding is None or seen is None or finding.where is None:
        return None
    return _culprit(PREDICT.path if evidence.method == "predict" else evidence.method, finding, seen)


def _of_metric(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> Culprit | None:
    finding = failed.get("metrics")
    if finding is None or evidence.is_coarse:
        return None
    metric = next(one for one in evidence.observed(Quantity.METRIC) if one.place.path == finding.where)
    if metric.mechanism and "predictions" not in failed:
        return _culprit(metric.place.path, finding, metric.mechanism)
    heads = [where for where, dtype in evidence.heads.items() if dtype in HALF and where in evidence.paths]
    if suspected or len(heads) != 1 or set(failed) != {"metrics"}:
        return None
    detail = f"Its output is rounded to {evidence.format.name}, and the metric depends on the digits that this loses."
    return _culprit(heads[0], finding, Mechanism("lost resolution", detail))
