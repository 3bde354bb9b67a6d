"""A pass must be earned: each part of the model needs an observation, or a stated reason for having none."""

from collections import Counter
from collections.abc import Iterable, Iterator

from mpexp.engine.subject import Outline
from mpexp.evidence import Evidence
from mpexp.observations import LOSS, PREDICT, TRAIN_STEP, Kind, Observation, Quantity, Unexamined
from mpexp.settings import Policy

TRAINING = "training"
"""A scan lists this place as not examined."""
NEVER_CALLED = "It is not called in an eager pass of the model's step, so it has no replay."


def limits_of_a_scan(policy: Policy) -> Iterator[Unexamined]:
    precision, quantization = policy.precision, policy.precision.quantization
    if precision.is_for_serving:
        yield Unexamined(TRAINING, f"{precision.name} is for serving, and cannot be trained.")
    elif precision.is_coarse:
        yield Unexamined(TRAINING, "A scan runs no gradient or update. An audit does.")
    else:
        yield Unexamined(TRAINING, "A scan runs no loss, metric, gradient or update. An audit does.")
    if quantization and quantization.learns_scales:
        yield Unexamined(f"{quantization.name} scales", "Those not yet learnt were set to what these rows would teach.")


def unaccounted_layers(evidence: Evidence, outline: Outline) -> Iterator[Unexamined]:
    """Gives the reason for each layer that no replay reached, alone or inside another."""
    replays = [one.replay for one in evidence.observations if one.replay and one.place.kind != Kind.LOSS]
    replayed = {replay.where for replay in replays}
    for replay in replays:
        replayed.update(replay.inside)
    yield from (Unexamined(path, NEVER_CALLED) for path in outline.layers if path not in replayed)


def unaccounted(evidence: Evidence, outline: Outline) -> list[str]:
    """Names the parts that have neither an observation nor a reason."""
    parts = [*(one.where for one in unaccounted_layers(evidence, outline)), PREDICT.path]
    if not evidence.is_scan:
        parts += [LOSS.path, TRAIN_STEP.path, *evidence.baseline.state_names]
        parts += [f"metric/{name}" for name in outline.metrics if not is_reported(name, evidence.observations)]
    accounted = {one.place.path for one in evidence.observations} | {one.where for one in evidence.unexamined}
    if not evidence.own_step and evidence.observed(Quantity.FINAL_LOSS):
        accounted.add(TRAIN_STEP.path)  # Keras's own step is seen in the training that it gives.
    return [part for part in parts if part not in accounted]


def is_reported(metric: str, observations: Iterable[Observation]) -> bool:
    """With several outputs, Keras puts the output's name before the metric's."""
    return any(one.quantity == Quantity.METRIC and one.place.path.endswith(metric) for one in observations)


def count_in_precision(evidence: Evidence) -> tuple[int, int]:
    """Counts the innermost layers that compute in the policy's dtype or are quantized, and all of them."""
    dtype, quantized = evidence.policy.lowest_dtype, set(evidence.quantized_layers)
    low = [layer for layer in evidence.dtypes if layer.compute == dtype or layer.where in quantized]
    # A layer that was never seen, such as a cell inside a compiled loop, counts by its policy if any other ran.
    ran = any(layer.output is not None for layer in low)
    return sum(ran and layer.leaf for layer in low), sum(layer.leaf for layer in evidence.dtypes)


def quantized_shares(evidence: Evidence) -> dict[str, float]:
    """Gives each quantized layer's share of what its format saves: of the weights in serving, and else of the work."""
    work, layers = evidence.work, evidence.quantized_layers
    if not evidence.policy.precision.is_for_serving:
        return {where: work.quantized.get(where, 0) / work.total if work and work.total else 0.0 for where in layers}
    weights = {name: value for name, value in evidence.baseline.initial_state.items() if value.dtype.kind == "f"}
    kernels: Counter[str] = Counter()
    for name, value in weights.items():
        if value.ndim > 1 and not name.endswith("/bias"):
            kernels[name.rpartition("/")[0]] += value.size
    total = sum(value.size for value in weights.values())
    return {where: kernels[where] / total for where in layers}


def why_no_pass(evidence: Evidence) -> str | None:
    """Says why the evidence cannot support a pass, even if no check fails."""
    if evidence.is_reference:
        return None
    reason = why_nothing_ran(evidence)
    if reason:
        return reason
    if not evidence.measurements:
        reasons = " ".join(dict.fromkeys(one.reason for one in evidence.unexamined))
        return f"No layer could be replayed, so the audit cannot tell that they are sound. {reasons}".strip()
    work, dtype = evidence.work, evidence.policy.lowest_dtype
    if (work and work.is_unreached) or not count_in_precision(evidence)[0]:
        return (
            f"None of the model's work ran in {dtype}, so the audit says nothing about that precision. Its layers "
            "compute in float32 because of a pin, a dtype= of their own, or a cast in their code."
        )
    return None


def why_nothing_ran(evidence: Evidence) -> str | None:
    if evidence.is_scan:
        if evidence.rows:
            return None
        return f"The scan could not compare predict. {evidence.why_not(PREDICT.path) or ''}".strip()
    if evidence.candidate is None or evidence.candidate.first_applied is None:
        return (
            "The loss scaler skipped every step, so no training under the policy was seen. Train for longer (epochs), "
            "until the scale has come down, or scale the loss or the targets down."
        )
    return None
