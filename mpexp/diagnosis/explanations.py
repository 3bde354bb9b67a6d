"""Says in plain words, with the numbers, why a stage is wrong."""

import math

from mpexp.checks.stage_words import OF_A_QUANTIZED_LAYER, OF_THE_OUTPUT, describe, roundoffs_of
from mpexp.engine.causes.explaining import NO_EXPERIMENT
from mpexp.engine.judge import Judgement
from mpexp.evidence import Evidence
from mpexp.formats.floats import Format, format_of
from mpexp.observations import NO_CAUSE, Kind, Mechanism, Observation, Quantity, Replay
from mpexp.report import Culprit

MOSTLY_LOST = 0.25
"""An output has underflowed once this share of its values rounds to zero."""


def replay_of(judged: Judgement) -> Replay:
    """Every observation that the limits of a stage apply to has one."""
    assert judged.observation.replay
    return judged.observation.replay


def explain(judged: Judgement, evidence: Evidence) -> Culprit:
    observation, replay, format_ = judged.observation, replay_of(judged), evidence.format
    mechanism = observation.mechanism or Mechanism(NO_CAUSE, NO_EXPERIMENT)
    if observation.quantity in OF_A_QUANTIZED_LAYER:
        return _of_a_quantized_layer(judged, mechanism, evidence)
    cause, detail = _cause(judged, mechanism, evidence)
    sentences = [describe(judged, evidence)]
    share = roundoffs_of(judged, evidence) * format_.roundoff
    if math.isfinite(share):
        sentences.append(f"That is {share:.0%} of its size.")
    sentences.append(detail)
    if (
        replay.role != Kind.INPUT
        and observation.quantity in OF_THE_OUTPUT
        and (replay.worst_channel_error or 0) > 2 * replay.output_error
    ):
        sentences.append(f"Channel {replay.worst_channel} is worst, at {replay.worst_channel_error:,.0f} roundoffs.")
    return Culprit(replay.where, cause, " ".join(sentences), mechanism.source, remedy=mechanism.remedy)


def _of_a_quantized_layer(judged: Judgement, mechanism: Mechanism, evidence: Evidence) -> Culprit:
    detail, quantization = mechanism.detail, evidence.quantization
    is_gradient = judged.observation.quantity == Quantity.QUANTIZED_GRADIENT
    if quantization and quantization.gradients and is_gradient and mechanism.cause == "lost resolution":
        detail = (
            f"{quantization.name.capitalize()} keeps {format_of(quantization.gradients).bits} bits of the gradient "
            "that reaches it, and clips what is above that of earlier steps."
        )
    return Culprit(replay_of(judged).where, mechanism.cause, f"{describe(judged, evidence)} {detail}")


def _cause(judged: Judgement, mechanism: Mechanism, evidence: Evidence) -> tuple[str, str]:
    observation, replay, format_ = judged.observation, replay_of(judged), evidence.format
    in_float32 = any(layer.where == replay.where and layer.compute == "float32" for layer in evidence.dtypes)
    if judged.is_own and evidence.tensor_float32 and in_float32 and math.isfinite(observation.error):
        return "lost resolution", "It computes in float32, but TensorFloat-32 leaves its products 10 bits."
    is_found = mechanism.cause != NO_CAUSE
    from_ranges = _from_ranges(observation, replay, format_)
    if from_ranges and (not is_found or replay.largest_input > format_.largest):
        return from_ranges
    if is_found or judged.is_own:
        return mechanism.cause, mechanism.detail
    return "lost resolution", _magnified(replay, format_)


def _from_ranges(observation: Observation, replay: Replay, format_: Format) -> tuple[str, str] | None:
    """Gives the causes that show in the values that go in and come out."""
    limit = f"{format_.name} ends at {format_.largest:.5g}"
    if replay.largest_input > format_.largest:
        return "overflow", f"Its input reaches {replay.largest_input:.5g}, and {limit}."
    if observation.quantity not in OF_THE_OUTPUT:
        return None
    if replay.largest > format_.largest:
        subject = "The data reaches" if replay.role == Kind.INPUT else "In float32 its output reaches"
        return "overflow", f"{subject} {replay.largest:.5g}, and {limit}."
    if replay.underflow_share > MOSTLY_LOST:
        return "underflow", (
            f"{replay.underflow_share:.0%} of its values are under {format_.smallest_subnormal / 2:.1g}, "
            f"which {format_.name} rounds to zero."
        )
    return None


def _magnified(replay: Replay, format_: Format) -> str:
    """Float32 itself was seen to move as far on rounded operands."""
    if replay.role == Kind.INPUT:
        spacing = 2 * format_.roundoff * replay.largest
        return f"The data reaches {replay.largest:.4g}, where {format_.name} rounds to steps of up to {spacing:.2g}."
    subject = "inputs or weights" if replay.role == Kind.LAYER else "inputs"
    message = f"It depends on digits that its {subject} lose when rounded to {format_.name}."
    size = replay.largest_input
    if size:
        message += f" Its inputs reach {size:.4g}, where values are up to {2 * format_.roundoff * size:.2g} apart."
    return message
