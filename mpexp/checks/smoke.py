"""The seven classic smoke checks. With `strict` off, those that can fire on a healthy model only warn."""

import math
from dataclasses import dataclass

import numpy as np

from mpexp.checks.check import not_compared, require_limits
from mpexp.evidence import Evidence, Run
from mpexp.numerics.formats import HALF
from mpexp.report import Finding, Status


@dataclass(frozen=True)
class FirstEpoch:
    """One epoch ends with a finite loss under float32 and each mixed policy. Only the audited policy is trained."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.is_scan:
            return not_compared("first_epoch", evidence)
        runs = {evidence.policy.name: evidence.candidate, "float32": evidence.baseline}
        findings = []
        for policy in dict.fromkeys(("float32", "mixed_float16", "mixed_bfloat16", evidence.policy.name)):
            check = f"first_epoch_{policy}"
            if policy not in runs:
                findings.append(Finding(check, "skip", f"Audit policy={policy} to run this."))
            elif (run := runs[policy]) is None:
                findings += not_compared(check, evidence)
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
            return not_compared("head_dtype", evidence)
        if not evidence.heads:
            return [Finding("head_dtype", "skip", "The model produced no outputs to inspect.")]
        half = [where for where, dtype in evidence.heads.items() if dtype in HALF]
        if not half:
            return [Finding("head_dtype", "pass", "The outputs stay float32.", 0, 0, next(iter(evidence.heads)))]
        message = (
            f"The output is {evidence.heads[half[0]]}, so probabilities near 0 and 1 reach the loss rounded. "
            'Build the last layer with dtype="float32".'
        )
        return [Finding("head_dtype", "fail" if self.strict else "warn", message, len(half), 0, half[0])]


@dataclass(frozen=True)
class LiveKernels:
    """After one step, every trainable kernel has a gradient."""

    least_norm: float = 1e-8
    strict: bool = False

    def __post_init__(self) -> None:
        require_limits("live_kernels", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None:
            return not_compared("live_kernels", evidence)
        own, reference = _kernel_norms(evidence.candidate), _kernel_norms(evidence.baseline)
        if not own:
            return [Finding("live_kernels", "skip", "No step gave finite gradients to a weight named kernel.")]
        dead = [name for name, norm in own.items() if not norm > self.least_norm]
        # Float32 shares a dead kernel unless its own gradient is alive, and clearly larger.
        lost = [name for name in dead if reference.get(name, 0) > max(self.least_norm, 2 * own[name])]
        if evidence.quantized and not self.strict:  # Float8's scales start at 1, and may flush the first gradients.
            steps = evidence.candidate.gradient_norms
            alive = np.array(evidence.candidate.weight_names)[np.nanmax(steps, axis=0) > self.least_norm]
            lost = [name for name in lost if name not in alive]
        if not self.strict:
            # A kernel behind one that starts at zero, as in LoRA, comes alive at the second step.
            run = evidence.candidate
            largest = dict(zip(run.weight_names, np.nanmax(run.gradient_norms[~run.skipped], axis=0), strict=True))
            own |= {name: float(largest[name]) for name in dead if name not in lost}
            dead = [name for name in dead if not own[name] > self.least_norm]
        name = min(lost or own, key=own.__getitem__)
        status: Status = "fail" if lost or (dead and self.strict) else "warn" if dead else "pass"
        message = (
            f"The weakest kernel gradient has norm {own[name]:.3g}, against {reference.get(name, 0):.3g} in float32."
        )
        return [Finding("live_kernels", status, message, own[name], self.least_norm, name.rpartition("/")[0])]


@dataclass(frozen=True)
class FiniteForward:
    def __call__(self, evidence: Evidence) -> list[Finding]:
        share = evidence.non_finite_outputs
        if share is None:
            return [Finding("finite_forward", "skip", "The model produced no outputs to inspect.")]
        message = f"{share:.1%} of the first outputs are NaN or infinite." if share else "The first outputs are finite."
        status: Status = "fail" if share else "pass"
        errors = [max(found.typical.error, found.worst_error) for found in evidence.predictions]
        if share and errors and max(errors) < math.inf:
            status, message = "warn", f"{message} They are masks, or are not finite in float32 either."
        return [Finding("finite_forward", status, message, share, 0)]


@dataclass(frozen=True)
class LossRatio:
    """After three epochs, the loss is finite and within a factor of float32's."""

    factor: float = 5.0
    strict: bool = False

    def __post_init__(self) -> None:
        require_limits("loss_ratio", self)

    def __call__(self, evidence: Evidence) -> list[Finding]:
        if evidence.candidate is None or evidence.is_reference:
            return not_compared("loss_ratio", evidence)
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
