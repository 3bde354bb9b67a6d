"""Whether the layers compute in the policy's dtype, and what that costs each of them."""

from dataclasses import dataclass

from mpexp.checks.check import Needs, not_compared, require_limits
from mpexp.checks.grades import LayerLimits
from mpexp.evidence import Evidence
from mpexp.pins import covered_by
from mpexp.report import Finding, Status, share_text

MOST_NAMED = 5


@dataclass(frozen=True)
class Dtypes:
    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.dtypes:
            return not_compared("dtypes", evidence)
        dtype = evidence.policy.lowest_dtype
        running, total = count_in_precision(evidence)
        if not running:
            message = (
                f"No layer ran in {dtype}, so nothing was audited. A loaded model keeps its saved policy, and dtype= "
                "overrides the global one: create the layers in the builder, or use model.source=file.keras."
            )
            return [Finding("dtypes", "fail", message, 0, 1)]
        message = f"{running} of {total} layers compute in {dtype}."
        if evidence.quantized and dtype != "float8":
            count = sum(layer.compute == "float8" for layer in evidence.dtypes)
            message += f" The builder quantizes {count} to float8, which is compared with float32 as well."
        return [Finding("dtypes", "pass", message, running, 1)]


@dataclass(frozen=True)
class PolicyReach:
    """The share of the multiply-adds that run in the policy's dtype."""

    least_share: float = 0.5
    needs = Needs(work=True)

    def __post_init__(self) -> None:
        require_limits("policy_reach", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if (work := evidence.work) is None:
            return not_compared("policy_reach", evidence)
        if not work.total:
            return [Finding("policy_reach", "skip", "No product or convolution was seen in the forward pass.")]
        share = work.low / work.total
        message = f"{share_text(share)} of the multiply-adds run in {evidence.policy.lowest_dtype}."
        if share >= self.least_share:
            return [Finding("policy_reach", "pass", message, share, self.least_share)]
        reasons: dict[str, list[str]] = {}
        for where, count in list(work.left.items())[:MOST_NAMED]:
            reasons.setdefault(_why_float32(where, evidence), []).append(f"{where} ({share_text(count / work.total)})")
        message += " So the policy saves little, and the audit says little about it."
        wide = "Not in float8" if evidence.policy.name == "float8" else "In float32"
        message += "".join(f" {wide}, {reason}: {', '.join(places)}." for reason, places in reasons.items())
        return [Finding("policy_reach", "warn", message, share, self.least_share, next(iter(work.left), None))]


def _why_float32(where: str, evidence: Evidence) -> str:
    if where in covered_by(evidence.policy.keep_float32, evidence.kinds):
        return "because keep_float32 pins them"
    if where in covered_by(evidence.policy.keep_bfloat16, evidence.kinds):
        return "because keep_bfloat16 pins them"
    if any(layer.where == where and layer.compute != evidence.format.name for layer in evidence.dtypes):
        return "because dtype= or a stored configuration gives them a policy of their own"
    if evidence.policy.name == "float8":
        return "because Keras quantizes only the products of a plain Dense or EinsumDense"
    return "because their own code casts to it, or mixes it in"


def count_in_precision(evidence: Evidence) -> tuple[int, int]:
    """How many innermost layers compute in the policy's dtype, and how many there are."""
    dtypes = evidence.policy.lowest_dtype, "float8"
    layers = [layer for layer in evidence.dtypes if layer.leaf]
    # A layer that was never seen, such as a cell inside a compiled loop, counts by its policy if any other ran.
    ran = any(layer.compute in dtypes and layer.output is not None for layer in evidence.dtypes)
    return sum(ran and layer.compute in dtypes for layer in layers), len(layers)


@dataclass(frozen=True)
class LayerError(LayerLimits):
    """Each stage's own error, from its replays."""

    def __post_init__(self) -> None:
        require_limits("layer_error", self)

    @property
    def needs(self) -> Needs:
        return Needs(layer_limits=self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.measurements:
            return not_compared("layer_error", evidence)
        if grades := self.grades(evidence):
            worst = next(iter(self.failures(evidence)), None) or max(
                grades, key=lambda grade: grade.value / grade.limit
            )
            others = len({grade.replay.where for grade in grades}) - 1
            message = worst.message + f" Other stages beyond rounding: {others}." * bool(others)
            status: Status = "fail" if worst.fails else "warn"
            return [Finding("layer_error", status, message, worst.value, worst.limit, worst.replay.where)]
        counted = [r for r in evidence.measurements if r.role in ("input", "layer", "loss") and not r.negligible]
        counted = [replay for replay in counted if not replay.float8]
        message = f"All {len(evidence.replays)} replayed stages are within rounding."
        if not counted and evidence.quantized:
            return [Finding("layer_error", "pass", message)]
        largest = max(counted or evidence.measurements, key=lambda replay: replay.output_error)
        return [Finding("layer_error", "pass", message, largest.output_error, self.limit, largest.where)]
