"""Searches for the fewest pins, or the one change of policy, with which the audit passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mpexp.checks.dtypes import count_in_precision
from mpexp.diagnosis.advice import advise_pins, advise_policy, advise_without_pins, pins_override
from mpexp.diagnosis.update_blame import LOSS_SCALING
from mpexp.evidence import Evidence
from mpexp.report import Culprit, Finding, Repair
from mpexp.settings import Policy

MOST_ROUNDS = 16


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    findings: tuple[Finding, ...]
    culprits: tuple[Culprit, ...]

    @property
    def passed(self) -> bool:
        return self.evidence.candidate is not None and not self._failed

    @property
    def harmless(self) -> bool:
        """Passed, or failed only because every layer is pinned. Dropping needless pins may still cure that."""
        return self.evidence.candidate is not None and self._failed <= {"dtypes"}

    @property
    def _failed(self) -> set[str]:
        return {finding.check for finding in self.findings if finding.status == "fail"}


def find_repair(failed: Outcome, attempt: Callable[[Policy], Outcome]) -> Repair | None:
    """`attempt` audits a policy, and may stop at the first fault."""
    if not failed.culprits:
        return None
    policy = failed.evidence.policy
    if failed.culprits[0].where == "optimizer":
        return _change_policy(failed, attempt)
    pins: list[str] = []
    outcome, proven = failed, set()
    for _ in range(MOST_ROUNDS):
        if not (more := _next_pins(outcome, [*policy.keep_float32, *pins], failed.evidence)):
            break
        if outcome is failed and len(more) > 1:
            proven = set(more)  # Each of these fails when replayed alone, so none can be dropped.
        pins = [pin for pin in pins if not _covered(pin, more)] + more
        outcome = attempt(_pinned(policy, pins))
        if outcome.harmless:
            for pin in [pin for pin in pins[:-1] if pin not in proven]:
                fewer = [other for other in pins if other != pin]
                if (without := attempt(_pinned(policy, fewer))).harmless:
                    pins, outcome = fewer, without
            if count_in_precision(outcome.evidence)[0]:
                kept = outcome.evidence.policy.keep_float32
                advice = advise_pins(pins, outcome.evidence)
                return Repair(kept, True, _half_share(outcome), pins_override(kept), advice)
            break
    return Repair((), False, advice=advise_without_pins(failed.culprits[0]))


def _change_policy(failed: Outcome, attempt: Callable[[Policy], Outcome]) -> Repair:
    policy, run, culprit = failed.evidence.policy, failed.evidence.candidate, failed.culprits[0]
    options = []
    if culprit.cause == LOSS_SCALING and run is not None and not run.dynamic_scale:
        options.append((replace(policy, loss_scale="dynamic"), "policy.loss_scale=dynamic"))
    if policy.variable_dtype != "float32":
        options.append((replace(policy, name=f"mixed_{policy.name}"), f"policy=mixed_{policy.name}"))
    for changed, override in options:
        if (outcome := attempt(changed)).passed:
            return Repair(policy.keep_float32, True, _half_share(outcome), override, advise_policy(policy, changed))
    if options and not culprit.source:
        changed, override = options[0]
        rest = f"That alone does not pass the audit. To see what remains, rerun with: {override}"
        return Repair((), False, advice=(*advise_policy(policy, changed), rest))
    return Repair((), False, advice=advise_without_pins(culprit))


def _next_pins(outcome: Outcome, pins: list[str], first: Evidence) -> list[str]:
    """The culprits. Once those are pinned, the nearest stage that can still round the first one's values."""
    if not outcome.culprits or outcome.culprits[0].where == "optimizer":
        return []
    known = outcome.evidence if outcome.evidence.replays else first
    layers = {layer.where: layer for layer in outcome.evidence.dtypes}

    def is_open(where: str) -> bool:
        if where in pins or _covered(where, pins):
            return False
        if where in ("input", "loss"):
            return True
        # A crash while building leaves no dtypes, so its path has to be trusted.
        return layers[where].compute != "float32" if where in layers else where in known.paths

    if fresh := [culprit.where for culprit in outcome.culprits if is_open(culprit.where)]:
        return [where for where in fresh if not _covered(where, fresh)]
    where = outcome.culprits[0].where
    return [option for option in _neighbours(where, known) if is_open(option)][:1]


def _neighbours(where: str, evidence: Evidence) -> list[str]:
    """Outwards from a stage: what feeds it, the blocks around it, and so on back to the input."""
    sources = {replay.where: replay.sources for replay in evidence.replays}
    order, queue = [], [where]
    while queue:
        if (stage := queue.pop(0)) not in order:
            order.append(stage)
            queue += [*sources.get(stage, ()), *filter(None, [stage.rpartition("/")[0]])]
    # The model's own code computes in the dtype of whatever its layers return.
    outermost = [path for path in reversed(evidence.paths) if "/" not in path]
    if where not in evidence.paths and where not in ("input", "loss"):
        return [*outermost, "input"]
    return [*order[1:], "input", *outermost]


def _covered(where: str, pins: list[str]) -> bool:
    return any(where.startswith(f"{pin}/") for pin in pins)


def _pinned(policy: Policy, pins: list[str]) -> Policy:
    return replace(policy, keep_float32=(*policy.keep_float32, *pins))


def _half_share(outcome: Outcome) -> float:
    running, total = count_in_precision(outcome.evidence)
    return running / total
