"""Culprits that no replay of a stage can show: a step's own arithmetic, a state, `predict_step` and the metrics."""

from mpexp.evidence import Evidence, Mechanism
from mpexp.numerics.formats import HALF
from mpexp.report import Culprit, Finding

TRAINING_HARMS = {"loss_curve", "finite_loss", "skipped_steps", "gradient_scale", "live_kernels"}


def outside_layers(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> list[Culprit]:
    """With a stage `suspected`, what may only be inherited from it is left out."""
    found = (
        _of_state(evidence, failed),
        None if suspected and not (evidence.step_mechanism and "step_error" in failed) else _of_step(evidence, failed),
        _of_predict_step(evidence, failed),
        _of_metric(evidence, failed, suspected),
    )
    return [culprit for culprit in found if culprit]


def _culprit(where: str, finding: Finding, mechanism: Mechanism, otherwise: str) -> Culprit:
    return Culprit(where, mechanism.cause, f"{finding.message} {mechanism.detail or otherwise}", mechanism.source)


def _of_state(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    if (finding := failed.get("state_drift")) is None or finding.where is None:
        return None
    if finding.where == "train_step":
        seen, source = evidence.step_mechanism, evidence.step_source
    else:
        replays = (replay for replay in evidence.measurements if replay.where == finding.where and replay.mechanism)
        seen, source = next((replay.mechanism for replay in replays), None), None
    detail = f"It is updated in {evidence.format.name}, where the small change of each step is rounded away."
    return _culprit(finding.where, finding, seen or Mechanism("lost resolution", "", source), detail)


def _of_step(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    """Its error must be seen: from the same weights, or as a step that is not finite or a mechanism beside harm."""
    run, seen = evidence.candidate, evidence.step_mechanism
    if not evidence.own_step or "state_drift" in failed:
        return None
    finding = failed.get("step_error")
    if finding is None and (seen or (run is not None and not run.finite)):
        finding = next((finding for check, finding in failed.items() if check in TRAINING_HARMS), None)
    if finding is None:
        return None
    cause = "overflow" if run is not None and not run.finite else "lost resolution"
    detail = f"No layer is at fault when replayed, so the step's own arithmetic needs more than {evidence.format.name}."
    return _culprit("train_step", finding, seen or Mechanism(cause, "", evidence.step_source), detail)


def _of_predict_step(evidence: Evidence, failed: dict[str, Finding]) -> Culprit | None:
    finding = failed.get("predictions")
    seen = next((prediction.step for prediction in evidence.predictions if prediction.step), None)
    if finding is None or seen is None or finding.where is None:
        return None
    detail = f"The model's call is far closer, so the step's own arithmetic needs more than {evidence.format.name}."
    return _culprit("predict_step", finding, seen, detail)


def _of_metric(evidence: Evidence, failed: dict[str, Finding], suspected: bool) -> Culprit | None:
    if (finding := failed.get("metrics")) is None:
        return None
    metric = next(metric for metric in evidence.metrics if f"metric/{metric.name}" == finding.where)
    if metric.mechanism and "predictions" not in failed:
        detail = f"Its own arithmetic needs more than {evidence.format.name}."
        return _culprit(f"metric/{metric.name}", finding, metric.mechanism, detail)
    heads = [where for where, dtype in evidence.heads.items() if dtype in HALF and where in evidence.paths]
    if suspected or len(heads) != 1 or set(failed) != {"metrics"}:
        return None
    detail = f"Its output is rounded to {evidence.format.name}, and the metric depends on the digits that this loses."
    return _culprit(heads[0], finding, Mechanism("lost resolution", ""), detail)
