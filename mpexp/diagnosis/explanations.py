"""Says in plain words, with the numbers, why a stage is wrong."""

import math

from mpexp.checks.grades import Grade
from mpexp.evidence import Evidence, Mechanism, Replay
from mpexp.numerics.formats import Format
from mpexp.report import Culprit

E5M2_GRADIENT = "Float8 keeps 2 bits of the gradient that reaches it, and clips what is above that of earlier steps."


def explain(grade: Grade, evidence: Evidence) -> Culprit:
    replay, format_ = grade.replay, evidence.format
    mechanism = replay.mechanism or Mechanism("lost resolution", "")
    if replay.float8:
        if grade.aspect == "gradient" and mechanism.cause == "lost resolution":
            mechanism = Mechanism(mechanism.cause, E5M2_GRADIENT)
        return Culprit(replay.where, mechanism.cause, f"{grade.message} {mechanism.detail}")
    cause, detail = _from_ranges(grade, format_) or (mechanism.cause, mechanism.detail or _unspecific(grade, format_))
    if not grade.own and not _from_ranges(grade, format_):
        cause = "lost resolution"
        detail = f"{_magnified(replay, format_)} {mechanism.detail}".strip()
    in_float32 = any(layer.where == replay.where and layer.compute == "float32" for layer in evidence.dtypes)
    if grade.own and evidence.tensor_float32 and in_float32 and math.isfinite(grade.value):
        cause, detail = "lost resolution", "It computes in float32, but TensorFloat-32 leaves its products 10 bits."
    size = f" That is {grade.value * format_.roundoff:.0%} of its size." if math.isfinite(grade.value) else ""
    return Culprit(replay.where, cause, f"{grade.message}{size} {detail}{_channel(grade)}", mechanism.source)


def _from_ranges(grade: Grade, format_: Format) -> tuple[str, str] | None:
    """Causes that show in the values going in and coming out."""
    replay, limit = grade.replay, f"{format_.name} ends at {format_.largest:.5g}"
    if replay.largest_input > format_.largest:
        return "overflow", f"Its input reaches {replay.largest_input:.5g}, and {limit}."
    # A block's largest value may be one that it hands to a layer inside it, and then its mechanism says more.
    told = replay.role == "block" and replay.mechanism and replay.mechanism.cause == "overflow"
    if replay.largest > format_.largest and grade.aspect == "output" and not told:
        subject = "The data reaches" if replay.role == "input" else "In float32 its output reaches"
        return "overflow", f"{subject} {replay.largest:.5g}, and {limit}."
    if replay.underflow_share > 0.25 and grade.aspect == "output":
        return "underflow", (
            f"{replay.underflow_share:.0%} of its values are under {format_.smallest_subnormal / 2:.1g}, "
            f"which {format_.name} rounds to zero."
        )
    return None


def _magnified(replay: Replay, format_: Format) -> str:
    size = replay.largest if replay.role == "input" else replay.largest_input
    steps = f" Its inputs reach {size:.4g}, where values are up to {2 * format_.roundoff * size:.2g} apart."
    subject = "inputs or weights" if replay.role == "layer" else "inputs"
    return f"It depends on digits that its {subject} lose when rounded to {format_.name}." + steps * bool(size)


def _unspecific(grade: Grade, format_: Format) -> str:
    if grade.aspect == "state":
        return f"It updates a running value in {format_.name}, where the small change of each step is rounded away."
    if grade.value == math.inf:
        return f"A value inside it leaves the range of {format_.name}."
    return f"{format_.name} keeps about {-math.log10(format_.roundoff):.1f} digits, and its arithmetic needs more."


def _channel(grade: Grade) -> str:
    replay = grade.replay
    stands_out = grade.aspect == "output" and (replay.worst_channel_error or 0) > 2 * replay.output_error
    return (
        f" Channel {replay.worst_channel} is worst, at {replay.worst_channel_error:,.0f} roundoffs."
        if stands_out
        else ""
    )
