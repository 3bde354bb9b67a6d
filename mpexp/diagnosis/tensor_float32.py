"""Whether a result holds with TensorFloat-32, which leaves a GPU's float32 products the 10 bits of float16."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mpexp import backend
from mpexp.diagnosis.halving import Diagnosis, bounded
from mpexp.diagnosis.repair import find_repair, half_share
from mpexp.report import Repair
from mpexp.settings import Policy
from mpexp.training.paired import PairedTrainer

WHAT = "From Ampere on, a GPU multiplies float32 with only 10 bits (TensorFloat-32)"

Attempts = Callable[[bool, Policy], Diagnosis]
"""Audits a policy, with TensorFloat-32 or without."""


def repair_for_a_gpu(failed: Diagnosis, attempt: Attempts, trainer: PairedTrainer, parameters: int) -> Repair | None:
    """Searches as the device runs. What then holds only in true float32 says so."""
    policy, in_use = failed.evidence.policy, failed.evidence.tensor_float32
    repair = find_repair(failed, bounded(partial(attempt, in_use), parameters), trainer)
    if repair and repair.verified:
        pinned = replace(policy, keep_float32=repair.keep_float32, keep_bfloat16=repair.keep_bfloat16)
        adds_float32 = repair.keep_float32 != policy.keep_float32
        imitates = not in_use and adds_float32 and backend.active().uses_tensor_float32()
        return _only_when_off(repair) if imitates and _harmed(attempt(True, pinned)) else repair
    if not in_use:
        return repair
    if (exact := attempt(False, policy)).passed:
        return _only_when_off(Repair(policy.keep_float32, True, half_share(exact), keep_bfloat16=policy.keep_bfloat16))
    found = find_repair(exact, bounded(partial(attempt, False), parameters), trainer)
    return _only_when_off(found) if found and found.verified else repair


def caution_for_a_gpu(passed: Diagnosis, attempt: Attempts) -> str | None:
    """For a pass on a device without it."""
    evidence = passed.evidence
    if not evidence.feels_tensor_float32 or not _harmed(imitated := attempt(True, evidence.policy)):
        return None
    place = "".join(f" at {culprit.where}" for culprit in imitated.culprits[:1])
    return (
        f"This passes only in true float32. {WHAT}, and with that imitated it fails{place}. On such a GPU, first run: "
        f"{backend.active().tensor_float32_off}"
    )


def _harmed(imitated: Diagnosis) -> bool:
    """Fewer digits make nothing crash, so a crash is the imitation's own."""
    return not imitated.harmless and not imitated.evidence.crash


def _only_when_off(repair: Repair) -> Repair:
    lines = f"# {WHAT}, and that is too few here. So turn it off:", backend.active().tensor_float32_off
    return replace(repair, advice=(*repair.advice, *lines), needs_true_float32=True)
