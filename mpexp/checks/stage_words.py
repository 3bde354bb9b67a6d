"""Says how far off a stage is."""

import math

from mpexp.engine.judge import Judgement
from mpexp.evidence import Evidence
from mpexp.observations import Doubt, Quantity

OF_THE_OUTPUT = (Quantity.OUTPUT, Quantity.WEIGHTED_OUTPUT, Quantity.COLUMN)
SUBJECTS: dict[str, str] = {
    Quantity.OUTPUT: "The output",
    Quantity.WEIGHTED_OUTPUT: "The output",
    Quantity.COLUMN: "The variation of a column",
    Quantity.GRADIENT: "The gradient",
    Quantity.STATE: "The state update",
}
OF_A_QUANTIZED_LAYER: dict[str, str] = {
    Quantity.RANGE: "The range of {name} costs the output {share:.0%} of its median row",
    Quantity.RANGE_IN_A_ROW: "The range of {name} costs the output {share:.0%} of its worst row",
    Quantity.VARIATION: "The output is off by {share:.0%} of how much it varies",
    Quantity.QUANTIZED_GRADIENT: "The gradient is off by {share:.0%} of its size",
    Quantity.COARSE_OUTPUT: "An ordinary layer is off by {usual:.1%} in {name}, and this one by {share:.1%}",
}
"""These are told as shares, since roundoffs of the format around the layer would mislead."""


def roundoff_at(judged: Judgement, evidence: Evidence) -> float:
    is_coarse = judged.observation.quantity == Quantity.COARSE_OUTPUT
    return (evidence.coarsest if is_coarse else evidence.format).roundoff


def roundoffs_of(judged: Judgement, evidence: Evidence) -> float:
    """An output that is off by both of its measures is told by the plain one."""
    observation = judged.observation
    roundoffs = observation.error / roundoff_at(judged, evidence)
    if observation.quantity == Quantity.WEIGHTED_OUTPUT and observation.replay:
        is_plainly_off = observation.replay.output_error * evidence.format.roundoff > judged.limit.warn
        return observation.replay.output_error if is_plainly_off else roundoffs
    return roundoffs


def describe(judged: Judgement, evidence: Evidence) -> str:
    observation, snapshot = judged.observation, judged.observation.snapshot
    if evidence.quantization and observation.quantity in OF_A_QUANTIZED_LAYER:
        told = OF_A_QUANTIZED_LAYER[observation.quantity]
        sentence = told.format(name=evidence.quantization.name, share=observation.error, usual=observation.floor)
        return f"{sentence} {snapshot}."
    subject, roundoffs = SUBJECTS[observation.quantity], roundoffs_of(judged, evidence)
    if roundoffs == math.inf:
        return f"{subject} is not finite {snapshot}, although it is in float32. {observation.detail}".strip()
    limit = judged.limit.warn / evidence.format.roundoff
    sentences = [
        f"{subject} is {roundoffs:,.0f} roundoffs from float32 {snapshot} (limit {limit:,.0f}).",
        observation.detail,
    ]
    if observation.doubt == Doubt.VALUE_ALONE:
        sentences.append(observation.doubt)
    return " ".join(filter(None, sentences))
