"""Finds the fewest pins, or the one change of policy, with which the audit passes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mpexp.diagnosis.advice import advise_policy, advise_unquantized, advise_without_pins
from mpexp.diagnosis.halving import Attempt, Diagnosis, SearchEnded, pinned, shortest_cure
from mpexp.engine.accounting import count_in_precision
from mpexp.engine.observers.scaling import LOSS_SCALING, SKIPPED_STEP
from mpexp.engine.subject import AuditedSubject
from mpexp.evidence import Evidence
from mpexp.formats.precisions import QUANTIZATIONS
from mpexp.observations import Doubt, Quantity
from mpexp.pins import OUTSIDE_LAYERS, shortest
from mpexp.report import Culprit, Repair
from mpexp.settings import Policy

MOST_ROUNDS = 16


@dataclass(frozen=True)
class Pins:
    """Further pins, and the audit with them."""

    wide: list[str]
    unquantized: list[str]
    diagnosis: Diagnosis


def find_repair(failed: Diagnosis, attempt: Attempt, subject: AuditedSubject) -> Repair | None:
    if not failed.culprits and not failed.cure:
        return None
    if failed.culprits and _is_of_update(failed.culprits[0]):
        return _change_policy(failed, attempt)
    policy = failed.evidence.policy
    try:
        found, needed = _curing_pins(failed, attempt)
    except SearchEnded as ended:
        advice = f"{ended} Pin the culprits with keep_float32, and rerun to go on from there."
        return Repair((), False, advice=(advice,))
    repair = None
    if found.diagnosis.harmless:
        found = _without_needless(found, needed, policy, attempt)
        found = _merely_unquantized(found, failed.evidence, attempt)
        if found.diagnosis.passed:
            repair = _pinning(policy, found, subject)
        elif policy.precision.quantization:
            with suppress(SearchEnded):
                repair = _without_quantization(policy, found, attempt, subject)
    return repair or Repair((), False, advice=advise_without_pins(failed.culprits[0] if failed.culprits else None))


def _curing_pins(failed: Diagnosis, attempt: Attempt) -> tuple[Pins, set[str]]:
    """Pins the culprits, or else searches by halves. Also gives the pins that are known to be needed."""
    pins, needed, diagnosis = _pin_culprits(failed, attempt)
    cure = [] if diagnosis.harmless else list(failed.cure or shortest_cure(failed.evidence, attempt))
    if cure:
        return Pins(cure, [], attempt(pinned(failed.evidence.policy, cure))), set()
    return Pins(pins, [], diagnosis), needed


def _without_needless(found: Pins, needed: set[str], policy: Policy, attempt: Attempt) -> Pins:
    with suppress(SearchEnded):
        for pin in [pin for pin in found.wide[:-1] if pin not in needed]:
            fewer = [other for other in found.wide if other != pin]
            without = attempt(pinned(policy, fewer))
            if without.harmless:
                found = Pins(fewer, [], without)
    return found


def _merely_unquantized(found: Pins, first: Evidence, attempt: Attempt) -> Pins:
    """Leaves a quantized layer out of the quantization instead, where that is enough."""
    policy = first.policy
    with suppress(SearchEnded):
        for pin in [pin for pin in found.wide if policy.precision.quantization and _holds_quantized(pin, first)]:
            fewer, unquantized = [other for other in found.wide if other != pin], [*found.unquantized, pin]
            lighter = attempt(replace(pinned(policy, fewer), keep_bfloat16=(*policy.keep_bfloat16, *unquantized)))
            if lighter.harmless:
                found = Pins(fewer, unquantized, lighter)
    return found


def _pinning(policy: Policy, found: Pins, subject: AuditedSubject) -> Repair:
    evidence = found.diagnosis.evidence
    patterns, light_patterns = shortest(found.wide, evidence.kinds), shortest(found.unquantized, evidence.kinds)
    wide, unquantized = (*policy.keep_float32, *patterns), (*policy.keep_bfloat16, *light_patterns)
    overrides, advice = [], []
    if found.wide:
        overrides.append(_pins_override("keep_float32", wide))
        advice += subject.advise_pins(found.wide, patterns, evidence)
    if found.unquantized:
        overrides.append(_pins_override("keep_bfloat16", unquantized))
        advice += advise_unquantized(light_patterns, policy)
    casts = evidence.work.casts if evidence.work else None
    return Repair(wide, True, half_share(found.diagnosis), " ".join(overrides), tuple(advice), unquantized, casts=casts)


def _without_quantization(policy: Policy, found: Pins, attempt: Attempt, subject: AuditedSubject) -> Repair | None:
    """Serves pins that leave nothing quantized. Its `keep_bfloat16` gives the same model under the first policy."""
    wider = replace(policy, name=policy.keras_name, keep_bfloat16=())
    diagnosis = attempt(pinned(wider, found.wide))
    if not diagnosis.passed:
        return None
    repair = _pinning(wider, Pins(found.wide, [], diagnosis), subject)
    return replace(
        repair,
        half_share=0.0,
        change=f"policy={wider.name}",
        override=f"policy={wider.name} {repair.override}".strip(),
        advice=(f"# No layer is left in {policy.lowest_dtype}, so train under {wider.name}.", *repair.advice),
        keep_bfloat16=(*policy.keep_bfloat16, *found.unquantized),
    )


def _holds_quantized(pin: str, evidence: Evidence) -> bool:
    """After a crash there are no dtypes, and any layer may."""
    inside = (layer for layer in evidence.dtypes if f"{layer.where}/".startswith(f"{pin}/"))
    return any(layer.compute in QUANTIZATIONS for layer in inside) if evidence.dtypes else pin not in OUTSIDE_LAYERS


def _is_of_update(culprit: Culprit) -> bool:
    return culprit.where == "optimizer" or culprit.cause in (LOSS_SCALING, SKIPPED_STEP)


def _pin_culprits(failed: Diagnosis, attempt: Attempt) -> tuple[list[str], set[str], Diagnosis]:
    """Pins culprit after culprit. Gives the pins, those known to be needed, and the last diagnosis."""
    policy, diagnosis = failed.evidence.policy, failed
    pins: list[str] = []
    needed: set[str] = set()
    for _ in range(0 if failed.cure else MOST_ROUNDS):
        more = [] if diagnosis.harmless else _next_pins(diagnosis, [*policy.keep_float32, *pins], failed.evidence)
        if not more:
            break
        if len(more) > 1:
            needed |= set(more)  # Each of these fails when replayed alone, so none can be dropped.
        pins = [pin for pin in pins if not _covered(pin, more)] + more
        diagnosis = attempt(pinned(policy, pins))
    return pins, needed, diagnosis


def _change_policy(failed: Diagnosis, attempt: Attempt) -> Repair:
    policy, run, culprit = failed.evidence.policy, failed.evidence.candidate, failed.culprits[0]
    options = []
    if culprit.cause == LOSS_SCALING and run is not None and not run.dynamic_scale:
        options.append((replace(policy, loss_scale="dynamic"), "policy.loss_scale=dynamic"))
    if policy.variable_dtype != "float32":
        options.append((replace(policy, name=f"mixed_{policy.name}"), f"policy=mixed_{policy.name}"))
    for changed, override in options:
        diagnosis = attempt(changed)
        if diagnosis.passed:
            return Repair(
                policy.keep_float32,
                True,
                half_share(diagnosis),
                override,
                advise_policy(policy, changed),
                policy.keep_bfloat16,
                change=override,
            )
    if options and not culprit.source:
        changed, override = options[0]
        rest = f"That alone does not pass the audit. To see what remains, rerun with: {override}"
        return Repair((), False, advice=(*advise_policy(policy, changed), rest))
    return Repair((), False, advice=advise_without_pins(culprit))


def _next_pins(diagnosis: Diagnosis, pins: list[str], first: Evidence) -> list[str]:
    """Gives the culprits, or once those are pinned the nearest stage that can still round the first one's values."""
    if not diagnosis.culprits or _is_of_update(diagnosis.culprits[0]):
        return []
    known = diagnosis.evidence if diagnosis.evidence.replays else first
    layers = {layer.where: layer for layer in diagnosis.evidence.dtypes}

    def is_open(where: str) -> bool:
        if where in pins or _covered(where, pins):
            return False
        if where in OUTSIDE_LAYERS:
            return True
        # A crash while building leaves no dtypes, so its path has to be trusted.
        return layers[where].compute != "float32" if where in layers else where in known.paths

    # A value that is too large for one layer after another is one fault, but each of them needs its pin.
    too_large = _beyond_range(diagnosis.evidence) if diagnosis.evidence is not first else []
    stages = dict.fromkeys([*(culprit.where for culprit in diagnosis.culprits), *too_large])
    fresh = list(filter(is_open, stages))
    if fresh:
        return [where for where in fresh if not _covered(where, fresh)]
    where = diagnosis.culprits[0].where
    return [option for option in _neighbours(where, known) if is_open(option)][:1]


def _beyond_range(evidence: Evidence) -> list[str]:
    outputs = [one for one in evidence.observed(Quantity.OUTPUT) if one.matters and one.doubt != Doubt.UNSETTLED]
    broken = [one.replay for one in outputs if one.replay and one.error == math.inf]
    return [one.where for one in broken if max(one.largest, one.largest_input) > evidence.format.largest]


def _neighbours(where: str, evidence: Evidence) -> list[str]:
    """Goes outwards from a stage: what feeds it, the blocks around it, and so on back to the input."""
    sources = {replay.where: replay.sources for replay in evidence.replays}
    order, queue = [], [where]
    while queue:
        if (stage := queue.pop(0)) not in order:
            order.append(stage)
            queue += [*sources.get(stage, ()), *filter(None, [stage.rpartition("/")[0]])]
    # Code outside the layers computes in the dtype of whatever they return. Halving finds which of them matters.
    return [*order[1:], "input"] if where in (*evidence.paths, *OUTSIDE_LAYERS) else []


def _covered(where: str, pins: list[str]) -> bool:
    return any(where.startswith(f"{pin}/") for pin in pins)


def half_share(diagnosis: Diagnosis) -> float:
    running, total = count_in_precision(diagnosis.evidence)
    return running / total


def _pins_override(key: str, pins: Sequence[str]) -> str:
    """It is quoted for Hydra, not yet for a shell."""
    quoted = (pin.replace("'", "\\'") for pin in pins)
    return f"policy.{key}=[" + ",".join(f"'{pin}'" for pin in quoted) + "]"
