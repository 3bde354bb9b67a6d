"""The seven classic smoke checks. With `strict` off, those that can fire on a healthy model only warn."""

import math
from dataclasses import dataclass

import numpy as np

from mpexp.checks.check import require_limits, skipped
from mpexp.evidence import Evidence, Run
from mpexp.formats.floats import HALF
from mpexp.report import Finding, Status


@dataclass(frozen=True)
class FirstEpoch:
    """One epoch ends with a finite loss under float32 and each mixed policy. Only the audited policy is trained."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.is_scan:
            return skipped("first_epoch", evidence)
        runs = {evidence.policy.name: evidence.candidate, "float32": evidence.baseline}
        findings = []
        for policy in dict.fromkeys(("float32", "mixed_float16", "mixed_bfloat16", evidence.policy.name)):
            check = f"first_epoch_{policy}"
            if policy not in runs:
                findings.append(Finding(check, "skip", f"Audit policy={policy} to run this."))
                continue
            run = runs[policy]
            if run is None:
                findings += skipped(check, evidence)
            else:
                loss = run.epoch_loss(1)
                status: Status = "pass" if math.isfinite(loss) else "fail"
                findings.append(Finding(check, status, f"The first epoch's loss is {loss:.4g}.", loss))
        return findings


@dataclass(frozen=True)
class HeadDtype:
    strict: bool = False

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.is_scan:  # The rule is about what reaches the loss.
            return skipped("head_dtype", evidence)
        if not evidence.heads:
            return [Finding("head_dtype", "skip", "The model produced no outputs to inspect.")]
        half = [where for where, dtype in evidence.heads.items() if dtype in HALF]
        if not half:
            return [Finding("head_dtype", "pass", "The outputs stay float32.", 0, 0, next(iter(evidence.heads)))]
        probabilities = [where for where in half if where in evidence.probabilities]
        where = (probabilities or half)[0]
        if not probabilities and not self.strict:
            message = (
                f"The output is {evidence.heads[where]}, but holds no probabilities, which would need more digits."
            )
            return [Finding("head_dtype", "pass", message, 0, 0, where)]
        rounded = "probabilities near 0 and 1 reach" if probabilities else "it reaches"
        advice = 'Build the last layer with dtype="float32".'
        message = f"The output is {evidence.heads[where]}, so {rounded} the loss rounded. {advice}"
        return [Finding("head_dtype", "fail" if self.strict else "warn", message, len(half), 0, where)]


@dataclass(frozen=True)
class LiveKernels:
    """After one step, every trainable kernel has a gradient."""

    least_norm: float = 1e-8
    strict: bool = False

    def __post_init__(self) -> None:
        require_limits("live_kernels", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None:
            return skipped("live_kernels", evidence)
        run = evidence.candidate
        norms, reference = _kernel_norms(run), _kernel_norms(evidence.baseline)
        if not norms:
            return [Finding("live_kernels", "skip", "No step gave finite gradients to a weight named kernel.")]
        dead = [name for name, norm in norms.items() if not norm > self.least_norm]
        # Float32 shares a dead kernel unless its own gradient is alive, and clearly larger.
        lost = [name for name in dead if reference.get(name, 0) > max(self.least_norm, 2 * norms[name])]
        if not self.strict:
            largest = dict(zip(run.weight_names, np.nanmax(run.gradient_norms[~run.skipped], axis=0), strict=True))
            if evidence.learns_scales:  # A quantized layer's scales start at 1, and may flush the first gradients.
                lost = [name for name in lost if not largest[name] > self.least_norm]
            # A kernel behind one that starts at zero, as in LoRA, comes alive at the second step.
            norms |= {name: float(largest[name]) for name in dead if name not in lost}
            dead = [name for name in dead if not norms[name] > self.least_norm]
        name = min(lost or norms, key=norms.__getitem__)
        status: Status = "fail" if lost or (dead and self.strict) else "warn" if dead else "pass"
        message = (
            f"The weakest kernel gradient has norm {norms[name]:.3g}, against {reference.get(name, 0):.3g} in float32."
        )
        return [Finding("live_kernels", status, message, norms[name], self.least_norm, name.rpartition("/")[0])]


@dataclass(frozen=True)
class FiniteForward:
    strict: bool = False

    def __call__(self, evidence: Evidence) -> list[Finding]:
        share = evidence.non_finite_outputs
        if share is None:
            return [Finding("finite_forward", "skip", "The model produced no outputs to inspect.")]
        if not share:
            return [Finding("finite_forward", "pass", "The first outputs are finite.", share, 0)]
        message = f"{share:.1%} of the first outputs are NaN or infinite."
        if self.strict or evidence.spoils_first_outputs:
            return [Finding("finite_forward", "fail", message, share, 0)]
        return [
            Finding(
                "finite_forward", "warn", f"{message} They are masks, or are not finite in float32 either.", share, 0
            )
        ]


@dataclass(frozen=True)
class LossRatio:
    """After three epochs, the loss is finite and within a factor of float32's."""

    factor: float = 5.0
    strict: bool = False

    def __post_init__(self) -> None:
        require_limits("loss_ratio", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None or evidence.is_reference:
            return skipped("loss_ratio", evidence)
        own, reference = evidence.candidate.epoch_loss(3), evidence.baseline.epoch_loss(3)
        # This is own / reference for a positive loss, and keeps its sense for a negative one.
        ratio = 1 + (own - reference) / (abs(reference) or np.finfo(np.float32).tiny)
        status: Status = "pass" if ratio <= self.factor else "warn"
        if not math.isfinite(own) or (status == "warn" and self.strict):
            status = "fail"
        message = f"After three epochs the loss is {own:.4g}, against {reference:.4g} in float32."
        return [Finding("loss_ratio", status, message, float(ratio), self.factor)]


def _kernel_norms(run: Run) -> dict[str, float]:
    step = run.first_applied
    if step is None or not np.isfinite(run.gradient_norms[step]).all():
        return {}
    norms = zip(run.weight_names, run.gradient_norms[step].tolist(), strict=True)
    return {name: norm for name, norm in norms if "kernel" in name.rpartition("/")[2]}
