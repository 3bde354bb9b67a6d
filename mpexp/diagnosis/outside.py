"""Blames what no replay of a stage can show: a step's own arithmetic, a state, `predict_step` and the metrics."""

import math

from mpexp.evidence import Evidence
from mpexp.formats.floats import HALF
from mpexp.observations import PREDICT, TRAIN_STEP, Mechanism, Quantity
from mpexp.report import Culprit, Finding

TRAINING_HARMS = {"loss_curve", "finite_loss", "skipped_steps", "gradient_scale", "live_kernels"}


def outside_layers(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> list[Culprit]:
    """With a stage `suspected`, it leaves out what may only be inherited from that."""
    found = (
        _of_state(evidence, failed) or _of_step(evidence, failed, suspected),
        _of_predict_step(evidence, failed),
        _of_metric(evidence, failed, suspected),
    )
    return [culprit for culprit in found if culprit]


def _culprit(where: str, finding: Finding, mechanism: Mechanism, otherwise: str) -> Culprit:
    return Culprit(where, mechanism.cause, f"{finding.message} {mechanism.detail or otherwise}", mechanism.source)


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
    dtype = evidence.format.name
    if is_spoilt:
        mechanism = mechanism or Mechanism("overflow", "", source)
        return _culprit(finding.where, finding, mechanism, f"A value in its update leaves the range of {dtype}.")
    detail = f"It is updated in {dtype}, where the small change of each step is rounded away."
    return _culprit(finding.where, finding, mechanism or Mechanism("lost resolution", "", source), detail)


def _of_step(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> Culprit | None:
    """Its error must be seen: from the same weights, or as a step that is not finite or a mechanism beside harm."""
    is_broken = evidence.candidate is not None and not evidence.candidate.finite
    seen = next((one.mechanism for one in evidence.observed(Quantity.STEP_LOSS)), None)
    finding = failed.get("step_error")
    if not evidence.own_step or (suspected and not (seen and finding)):
        return None
    if finding is None and (seen or is_broken):
        finding = next((finding for check, finding in failed.items() if check in TRAINING_HARMS), None)
    if finding is None:
        return None
    unseen = Mechanism("overflow" if is_broken else "lost resolution", "", evidence.step_source)
    detail = f"No layer is at fault when replayed, so the step's own arithmetic needs more than {evidence.format.name}."
    return _culprit(TRAIN_STEP.path, finding, seen or unseen, detail)


def _of_predict_step(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    finding = failed.get("predictions")
    seen = next((one.mechanism for one in evidence.observations if one.origin == PREDICT.path), None)
    if finding is None or seen is None or finding.where is None:
        return None
    detail = f"The model's call is far closer, so the step's own arithmetic needs more than {evidence.format.name}."
    return _culprit(PREDICT.path, finding, seen, detail)


def _of_metric(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> Culprit | None:
    finding = failed.get("metrics")
    if finding is None:
        return None
    metric = next(one for one in evidence.observed(Quantity.METRIC) if one.place.path == finding.where)
    if metric.mechanism and "predictions" not in failed:
        detail = f"Its own arithmetic needs more than {evidence.format.name}."
        return _culprit(metric.place.path, finding, metric.mechanism, detail)
    heads = [where for where, dtype in evidence.heads.items() if dtype in HALF and where in evidence.paths]
    if suspected or len(heads) != 1 or set(failed) != {"metrics"}:
        return None
    detail = f"Its output is rounded to {evidence.format.name}, and the metric depends on the digits that this loses."
    return _culprit(heads[0], finding, Mechanism("lost resolution", ""), detail)
