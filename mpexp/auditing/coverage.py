"""Says what an audit did not examine."""

from mpexp import backend
from mpexp.checks import Needs
from mpexp.evidence import Evidence
from mpexp.keras_support import internals
from mpexp.keras_support.logs import loss_names
from mpexp.report import TRAINING, Coverage
from mpexp.settings import Execution
from mpexp.training.runner import Runner

STOPPED, UNASKED = "The audit stopped at a fault before it.", "None of the chosen checks asks for it."


def coverage_of(evidence: Evidence, reference: Runner, needs: Needs) -> Coverage | None:
    if evidence.is_reference:
        return None
    if not evidence.predictions:
        evidence = evidence.without("predict_step", STOPPED if needs.predictions else UNASKED)
    if evidence.is_scan:
        evidence = evidence.without(TRAINING, "A scan runs no loss, metric, gradient or update. An audit does.")
        if evidence.quantized:
            evidence = evidence.without(
                "float8 scales", "Those not yet learnt were set to what these rows would teach."
            )
    else:
        evidence = _without_steps(evidence, reference, needs)
    if reference.prefers_compiled and Execution.XLA not in backend.active().executions:
        evidence = evidence.without("torch.compile", "The model asks for jit_compile, and the audit ran it eagerly.")
    if reference.feed.makes_floats:
        evidence = evidence.without("preprocessing", "It ran once, in float32, and both models got its results.")
    # A recurrent layer is replayed whole, with its cell.
    whole = tuple(f"{replay.where}/" for replay in evidence.replays if replay.role == "layer")
    for layer in evidence.dtypes if evidence.replays else ():
        if layer.leaf and layer.variable and layer.output is None and not layer.where.startswith(whole):
            evidence = evidence.without(layer.where, "It is not called in an eager forward pass, so has no replay.")
    if (
        evidence.predictions
        and not evidence.baseline.inference_settled
        and "inference_loss" in evidence.baseline.metrics
    ):
        evidence = evidence.without("inference", "Float32's own has not settled, so errors there only warn.")
    work = evidence.work
    rows = max((prediction.rows for prediction in evidence.predictions), default=0)
    return Coverage(work.low / work.total if work and work.total else None, rows, evidence.unexamined)


def _without_steps(evidence: Evidence, reference: Runner, needs: Needs) -> Evidence:
    run = evidence.candidate
    if run is None or (evidence.own_step and not evidence.short_runs):
        evidence = evidence.without("train_step", STOPPED if needs.steps or run is None else UNASKED)
    for metric in internals.metrics_of(reference.model):
        if not loss_names([metric.name]) and not any(found.name.endswith(metric.name) for found in evidence.metrics):
            unseen = "The model's evaluate does not report it." if evidence.predictions else STOPPED
            evidence = evidence.without(f"metric/{metric.name}", unseen if needs.metrics else UNASKED)
    return evidence
