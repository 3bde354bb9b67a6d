"""Whether the layers compute in the policy's dtype, and what that costs each of them."""

from dataclasses import dataclass

from mpexp.checks.check import require_limits, skipped
from mpexp.checks.stage_words import describe, roundoff_at, roundoffs_of
from mpexp.engine.accounting import count_in_precision
from mpexp.engine.limits import StageLimits
from mpexp.evidence import Evidence
from mpexp.observations import Kind, Quantity
from mpexp.pins import covered_by
from mpexp.report import Finding, share_text

MOST_NAMED = 5


@dataclass(frozen=True)
class Dtypes:
    def __call__(self, evidence: Evidence) -> list[Finding]:
        if not evidence.dtypes:
            return skipped("dtypes", evidence)
        dtype, quantization = evidence.policy.lowest_dtype, evidence.quantization
        running, total = count_in_precision(evidence)
        if not running:
            message = (
                f"No layer ran in {dtype}, so nothing was audited. A loaded model keeps its saved policy, and dtype= "
                "overrides the global one: create the layers in the builder, or use model.source=file.keras."
            )
            return [Finding("dtypes", "fail", message, 0, 1)]
        message = f"{running} of {total} layers compute in {dtype}."
        if quantization and quantization.name != dtype:
            count = sum(layer.compute == quantization.name for layer in evidence.dtypes)
            message += f" The builder quantizes {count} to {quantization.name}, which is compared with float32 as well."
        return [Finding("dtypes", "pass", message, running, 1)]


@dataclass(frozen=True)
class PolicyReach:
    """Holds the share of the multiply-adds that run in the policy's dtype to a limit."""

    least_share: float = 0.5

    def __post_init__(self) -> None:
        require_limits("policy_reach", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        work, dtype = evidence.work, evidence.policy.lowest_dtype
        if work is None:
            return skipped("policy_reach", evidence)
        if not work.total:
            return [Finding("policy_reach", "skip", "No product or convolution was seen in the forward pass.")]
        share = work.low / work.total
        message = f"{share_text(share)} of the multiply-adds run in {dtype}."
        if share >= self.least_share:
            return [Finding("policy_reach", "pass", message, share, self.least_share)]
        reasons: dict[str, list[str]] = {}
        for where, count in list(work.left.items())[:MOST_NAMED]:
            reasons.setdefault(_why_float32(where, evidence), []).append(f"{where} ({share_text(count / work.total)})")
        message += " So the policy saves little, and the audit says little about it."
        wide = f"Not in {dtype}" if evidence.policy.precision.quantization else "In float32"
        message += "".join(f" {wide}, {reason}: {', '.join(places)}." for reason, places in reasons.items())
        return [Finding("policy_reach", "warn", message, share, self.least_share, next(iter(work.left), None))]


def _why_float32(where: str, evidence: Evidence) -> str:
    policy = evidence.policy
    if where in covered_by(policy.keep_float32, evidence.kinds):
        return "because keep_float32 pins them"
    if where in covered_by(policy.keep_bfloat16, evidence.kinds):
        return "because keep_bfloat16 pins them"
    if any(layer.where == where and layer.compute != policy.compute_dtype for layer in evidence.dtypes):
        return "because dtype= or a stored configuration gives them a policy of their own"
    if policy.precision.is_for_serving and evidence.kinds.get(where) in ("Dense", "EinsumDense"):
        return "because the builder's call of quantize leaves them out"
    if policy.precision.quantization:
        return f"because it covers only {policy.precision.quantization.reaches}"
    return "because their own code casts to it, or mixes it in"


@dataclass(frozen=True)
class LayerError(StageLimits):
    """Holds each stage's own error, from its replays, to the limits."""

    def __post_init__(self) -> None:
        require_limits("layer_error", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        judged = self.judge(evidence)
        if not judged:
            return skipped("layer_error", evidence, "No stage could be replayed.")
        suspects = [one for one in judged if one.status != "pass"]
        if not suspects:
            return [self._passed(evidence)]
        worst = next((one for one in suspects if one.fails), None) or max(suspects, key=lambda one: one.excess)
        message = describe(worst, evidence)
        mechanism = worst.observation.mechanism
        if mechanism and worst.observation.quantity == Quantity.COARSE_OUTPUT and not worst.fails:
            message += f" {mechanism.detail}"
        others = len({one.observation.place.path for one in suspects}) - 1
        if others:
            message += f" Other stages beyond rounding: {others}."
        value, limit = roundoffs_of(worst, evidence), worst.limit.warn / roundoff_at(worst, evidence)
        return [Finding("layer_error", worst.status, message, value, limit, worst.observation.place.path)]

    def _passed(self, evidence: Evidence) -> Finding:
        message = f"All {len(evidence.replays)} replayed stages are within rounding."
        if evidence.is_coarse:
            message = (
                f"Of {len(evidence.replays)} replayed stages, none was shown to lose more than its format explains."
            )
        outputs = evidence.observed(Quantity.OUTPUT)
        counted = [one for one in outputs if one.matters and one.place.kind not in (Kind.BLOCK, Kind.MODEL)]
        if not counted and evidence.quantization:
            return Finding("layer_error", "pass", message)
        largest = max(counted or outputs, key=lambda one: one.error)
        roundoffs = largest.error / evidence.format.roundoff
        return Finding("layer_error", "pass", message, roundoffs, self.limit, largest.place.path)
