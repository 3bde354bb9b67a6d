"""Finds the fewest pins, or the one change of policy, with which the audit passes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from mpexp.checks.layers import count_in_precision
from mpexp.diagnosis.advice import advise_bfloat16, advise_pins, advise_policy, advise_without_pins
from mpexp.diagnosis.blame import LOSS_SCALING, SKIPPED_STEP
from mpexp.diagnosis.halving import Attempt, Diagnosis, SearchEnded, pinned, shortest_cure
from mpexp.evidence import Evidence
from mpexp.pins import OUTSIDE_LAYERS, shortest
from mpexp.report import Culprit, Repair
from mpexp.settings import Policy
from mpexp.training.paired import PairedTrainer

MOST_ROUNDS = 16


def find_repair(failed: Diagnosis, attempt: Attempt, trainer: PairedTrainer) -> Repair | None:
    if not failed.culprits and not failed.cure:
        return None
    if failed.culprits and _is_of_update(failed.culprits[0]):
        return _change_policy(failed, attempt)
    policy = failed.evidence.policy
    try:
        pins, needed, diagnosis = _pin_culprits(failed, attempt)
        if not diagnosis.harmless and (pins := list(failed.cure or shortest_cure(failed.evidence, attempt))):
            needed, diagnosis = set(), attempt(pinned(policy, pins))
    except SearchEnded as ended:
        return Repair(
            (), False, advice=(f"{ended} Pin the culprits with keep_float32, and rerun to go on from there.",)
        )
    if diagnosis.harmless:
        with suppress(SearchEnded):
            for pin in [pin for pin in pins[:-1] if pin not in needed]:
                fewer = [other for other in pins if other != pin]
                if (without := attempt(pinned(policy, fewer))).harmless:
                    pins, diagnosis = fewer, without
        light: list[str] = []
        with suppress(SearchEnded):
            for pin in [pin for pin in pins if policy.name == "float8" and _holds_float8(pin, failed.evidence)]:
                fewer = [other for other in pins if other != pin]
                kept = replace(pinned(policy, fewer), keep_bfloat16=(*policy.keep_bfloat16, *light, pin))
                if (lighter := attempt(kept)).harmless:
                    pins, light, diagnosis = fewer, [*light, pin], lighter
        if count_in_precision(diagnosis.evidence)[0]:
            return _pinning(policy, pins, light, diagnosis, trainer)
        with suppress(SearchEnded):
            if policy.name == "float8" and (repair := _without_float8(policy, pins, light, attempt, trainer)):
                return repair
    return Repair((), False, advice=advise_without_pins(failed.culprits[0] if failed.culprits else None))


def _pinning(policy: Policy, pins: list[str], light: list[str], passed: Diagnosis, trainer: PairedTrainer) -> Repair:
    """The repair that keeps `pins` in float32 and `light` in bfloat16."""
    evidence = passed.evidence
    patterns, light_patterns = shortest(pins, evidence.kinds), shortest(light, evidence.kinds)
    wide, unquantized = (*policy.keep_float32, *patterns), (*policy.keep_bfloat16, *light_patterns)
    overrides = [_pins_override("keep_float32", wide)] * bool(pins)
    overrides += [_pins_override("keep_bfloat16", unquantized)] * bool(light)
    advice = [*(advise_pins(pins, patterns, evidence, trainer) if pins else ()), *advise_bfloat16(light_patterns)]
    casts = evidence.work.casts if evidence.work else None
    return Repair(wide, True, half_share(passed), " ".join(overrides), tuple(advice), unquantized, casts=casts)


def _without_float8(
    policy: Policy, pins: list[str], light: list[str], attempt: Attempt, trainer: PairedTrainer
) -> Repair | None:
    """For pins that leave nothing in float8. Its `keep_bfloat16` gives the same model under float8."""
    wider = replace(policy, name="mixed_bfloat16", keep_bfloat16=())
    if not (diagnosis := attempt(pinned(wider, pins))).passed:
        return None
    repair = _pinning(wider, pins, [], diagnosis, trainer)
    return replace(
        repair,
        half_share=0.0,
        override=f"policy={wider.name} {repair.override}".strip(),
        change=f"policy={wider.name}",
        advice=(f"# No layer is left in float8, so train under {wider.name}.", *repair.advice),
        keep_bfloat16=(*policy.keep_bfloat16, *light),
    )


def _holds_float8(pin: str, evidence: Evidence) -> bool:
    """After a crash there are no dtypes, and it may."""
    inside = (layer for layer in evidence.dtypes if f"{layer.where}/".startswith(f"{pin}/"))
    return any(layer.compute == "float8" for layer in inside) if evidence.dtypes else pin not in OUTSIDE_LAYERS


def _is_of_update(culprit: Culprit) -> bool:
    return culprit.where == "optimizer" or culprit.cause in (LOSS_SCALING, SKIPPED_STEP)


def _pin_culprits(failed: Diagnosis, attempt: Attempt) -> tuple[list[str], set[str], Diagnosis]:
    """Pins culprit after culprit. Gives the pins, those known to be needed, and the last diagnosis."""
    policy, diagnosis = failed.evidence.policy, failed
    pins: list[str] = []
    needed: set[str] = set()
    for _ in range(0 if failed.cure else MOST_ROUNDS):
        if diagnosis.harmless or not (more := _next_pins(diagnosis, [*policy.keep_float32, *pins], failed.evidence)):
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
        if (diagnosis := attempt(changed)).passed:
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
    """The culprits. Once those are pinned, the nearest stage that can still round the first one's values."""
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
    if fresh := list(filter(is_open, stages)):
        return [where for where in fresh if not _covered(where, fresh)]
    where = diagnosis.culprits[0].where
    return [option for option in _neighbours(where, known) if is_open(option)][:1]


def _beyond_range(evidence: Evidence) -> list[str]:
    broken = [one for one in evidence.measurements if one.output_error == math.inf and not one.negligible]
    limit = evidence.format.largest
    return [one.where for one in broken if one.decisive and max(one.largest, one.largest_input) > limit]


def _neighbours(where: str, evidence: Evidence) -> list[str]:
    """Outwards from a stage: what feeds it, the blocks around it, and so on back to the input."""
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
    """Quoted for Hydra, not yet for a shell."""
    quoted = (pin.replace("'", "\\'") for pin in pins)
    return f"policy.{key}=[" + ",".join(f"'{pin}'" for pin in quoted) + "]"
