"""Whether a result holds with TensorFloat-32, which leaves a GPU's float32 products the 10 bits of float16."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mpexp.diagnosis.halving import Diagnosis, bounded
from mpexp.diagnosis.repair import find_repair, half_share
from mpexp.engine.subject import AuditedSubject
from mpexp.report import Repair
from mpexp.settings import Policy

WHAT = "From Ampere on, a GPU multiplies float32 with only 10 bits (TensorFloat-32)"

Attempts = Callable[[bool, Policy], Diagnosis]
"""Audits a policy, with TensorFloat-32 or without."""


def repair_for_a_gpu(failed: Diagnosis, attempt: Attempts, subject: AuditedSubject) -> Repair | None:
    """Searches as the device runs. What then holds only in true float32 says so."""
    policy, in_use = failed.evidence.policy, failed.evidence.tensor_float32
    repair = find_repair(failed, bounded(partial(attempt, in_use), failed.evidence), subject)
    if repair and repair.verified:
        pinned = replace(policy, keep_float32=repair.keep_float32, keep_bfloat16=repair.keep_bfloat16)
        adds_float32 = repair.keep_float32 != policy.keep_float32
        imitates = not in_use and adds_float32 and subject.tensor_float32_off
        return _only_when_off(repair, subject) if imitates and _harmed(attempt(True, pinned)) else repair
    if not in_use:
        return repair
    exact = attempt(False, policy)
    if exact.passed:
        unchanged = Repair(policy.keep_float32, True, half_share(exact), keep_bfloat16=policy.keep_bfloat16)
        return _only_when_off(unchanged, subject)
    found = find_repair(exact, bounded(partial(attempt, False), failed.evidence), subject)
    return _only_when_off(found, subject) if found and found.verified else repair


def caution_for_a_gpu(passed: Diagnosis, attempt: Attempts, subject: AuditedSubject) -> str | None:
    """Audits a pass again with it imitated, on a device that lacks it."""
    imitated = attempt(True, passed.evidence.policy)
    if not _harmed(imitated):
        return None
    place = f" at {imitated.culprits[0].where}" if imitated.culprits else ""
    return (
        f"This passes only in true float32. {WHAT}, and with that imitated it fails{place}. On such a GPU, first run: "
        f"{subject.tensor_float32_off}"
    )


def _harmed(imitated: Diagnosis) -> bool:
    """Fewer digits make nothing crash, so a crash is the imitation's own."""
    return not imitated.harmless and not imitated.evidence.crash


def _only_when_off(repair: Repair, subject: AuditedSubject) -> Repair:
    lines = f"# {WHAT}, and that is too few here. So turn it off:", subject.tensor_float32_off or ""
    return replace(repair, advice=(*repair.advice, *lines), needs_true_float32=True)
