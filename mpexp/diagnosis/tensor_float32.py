"""Whether a result holds with TensorFloat-32, which leaves a GPU's float32 products the 10 bits of float16."""

from contextlib import suppress
from dataclasses import replace

from mpexp.diagnosis.repair import Outcome, find_repair, half_share, with_evidence
from mpexp.diagnosis.trials import Diagnosis, SearchEnded, Trials
from mpexp.engine.subject import AuditedSubject
from mpexp.report import Repair

WHAT = "From Ampere on, a GPU multiplies float32 with only 10 bits (TensorFloat-32)"


def repair_for_a_gpu(failed: Diagnosis, trials: Trials, subject: AuditedSubject) -> Outcome:
    """Searches as the device runs. What then holds only in true float32 says so."""
    policy, outcome = failed.evidence.policy, find_repair(failed, trials, subject)
    passed = outcome.confirmation
    if passed:
        is_harmed = passed.feels_tensor_float32 and _harmed(trials.switched().confirm(passed.evidence.policy))
        return _only_when_off(outcome, subject) if is_harmed else outcome
    with suppress(SearchEnded):
        exact = trials.switched().audit(policy) if failed.evidence.tensor_float32 else None
        if exact and exact.passed:
            unchanged = Repair(policy.keep_float32, True, half_share(exact), keep_bfloat16=policy.keep_bfloat16)
            return _only_when_off(Outcome(with_evidence(unchanged, exact)), subject)
        found = exact and find_repair(exact, trials.switched(), subject)
        if found and found.confirmation:
            return _only_when_off(found, subject)
    return outcome


def caution_for_a_gpu(passed: Diagnosis, trials: Trials, subject: AuditedSubject) -> str | None:
    """Audits a pass again with it imitated, on a device that lacks it."""
    imitated = trials.switched().confirm(passed.evidence.policy)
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


def _only_when_off(outcome: Outcome, subject: AuditedSubject) -> Outcome:
    assert outcome.repair
    lines = f"# {WHAT}, and that is too few here. So turn it off:", subject.tensor_float32_off or ""
    repair = replace(outcome.repair, advice=(*outcome.repair.advice, *lines), needs_true_float32=True)
    return replace(outcome, repair=repair)
