"""Turns a search into a repair: the fewest pins, or the one change of policy, with which the audit passes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mpexp.diagnosis import advice
from mpexp.diagnosis.candidates import outermost
from mpexp.diagnosis.in_updates import is_of_update
from mpexp.diagnosis.search import Found, Search, fewest
from mpexp.diagnosis.trade import Trade
from mpexp.diagnosis.trials import Diagnosis, SearchEnded, Trials, pinned
from mpexp.engine.accounting import count_in_precision
from mpexp.engine.observers.scaling import LOSS_SCALING
from mpexp.engine.subject import AuditedSubject
from mpexp.evidence import Evidence
from mpexp.pins import OUTSIDE_LAYERS, shortest
from mpexp.report import Culprit, Repair
from mpexp.settings import Policy


@dataclass(frozen=True)
class Outcome:
    repair: Repair | None
    further_culprits: Sequence[Culprit] = ()
    confirmation: Diagnosis | None = None
    """The audit that passed with the repair."""


def find_repair(failed: Diagnosis, trials: Trials, subject: AuditedSubject) -> Outcome:
    if failed.evidence.is_coarse:
        return _of_a_coarse_format(failed, trials, subject)
    return _by_pins(failed, trials, subject) if failed.culprits or failed.cure else Outcome(None)


def _of_a_coarse_format(failed: Diagnosis, trials: Trials, subject: AuditedSubject) -> Outcome:
    """Mends the faults of the other layers first, and then trades the harm that is left."""
    policy, start = failed.evidence.policy, Found([], failed)
    if not failed.is_of_the_format:
        with suppress(SearchEnded):
            pins = Search(failed, trials, subject).screened().wide
            start = Found(pins, trials.audit(pinned(policy, outermost(pins)))) if pins else start
    if not start.diagnosis.is_of_the_format:
        return _by_pins(failed, trials, subject)
    trade = Trade(start, trials)
    found, further = trade.cheapest(), start.diagnosis.culprits if start.wide else ()
    note = [f"# {trade.cut_short}"] if trade.cut_short else []
    if found is None and not trade.cut_short:
        # The harm remains with every layer left out, so it is not the format's.
        return _by_pins(failed, trials, subject)
    if found and not found.diagnosis.passed and not policy.precision.is_for_serving:
        found = _without_quantization(policy, found, trials)
    if found and found.diagnosis.passed:
        return Outcome(replace(_confirmed(policy, found, note), curve=trade.curve), further, found.diagnosis)
    lines = (*note, advice.without_a_trade(policy, is_cut_short=bool(note)))
    return Outcome(Repair((), False, advice=lines, curve=trade.curve), further)


def _by_pins(failed: Diagnosis, trials: Trials, subject: AuditedSubject) -> Outcome:
    search, policy, note = Search(failed, trials, subject), failed.evidence.policy, []
    try:
        if failed.cut_short:
            raise SearchEnded(failed.cut_short)
        found = _lightest(search, failed.evidence, trials)
    except SearchEnded as ended:
        found, note = _so_far(search, failed, trials), [f"# {ended}"]
    further = search.further_culprits(found)
    if found.diagnosis.harmless and not found.diagnosis.passed and _can_leave_out(policy):
        found = _without_quantization(policy, found, trials)
    left = (search.fails_in_float32 or found.diagnosis).culprits
    changes = _changes_of_policy(found.diagnosis, left[0]) if left and not found.diagnosis.harmless else []
    for changed in changes:
        if not found.diagnosis.passed:
            with suppress(SearchEnded):
                tried = (trials.audit if changed is not changes[0] else trials.confirm)(changed)
                found = replace(found, diagnosis=tried) if tried.passed else found
    if found.diagnosis.passed:
        return Outcome(_confirmed(policy, found, note), further, found.diagnosis)
    lines = advice.without_a_repair(policy, found, [*failed.culprits, *further], changes, bool(search.fails_in_float32))
    return Outcome(Repair((), False, advice=(*note, *lines)), further)


def half_share(diagnosis: Diagnosis) -> float:
    running, total = count_in_precision(diagnosis.evidence)
    return running / total


def with_evidence(repair: Repair, passed: Diagnosis) -> Repair:
    """Adds how the repaired model did."""
    run = passed.evidence.candidate
    if run is None:
        predictions = (finding.message for finding in passed.findings if finding.check == "predictions")
        sizes = {"weight_bytes": float(passed.weight_bytes)} if passed.weight_bytes else {}
        return replace(repair, predictions=next(predictions, None), metrics=sizes)
    return replace(repair, metrics=run.metrics, losses=tuple(run.loss_curve))


def _lightest(search: Search, first: Evidence, trials: Trials) -> Found:
    """Where it is enough, a layer is merely left out of the quantization."""
    policy = first.policy

    def lightened(pins: list[str], wide: Sequence[str]) -> Found:
        light = [pin for pin in pins if pin not in wide and _holds_quantized(pin, first)]
        rest = [pin for pin in pins if pin not in light]
        return Found(rest, trials.audit(pinned(policy, rest, light)), tuple(light))

    found = search.screened()
    if _can_leave_out(policy) and found.diagnosis.harmless and len(found.wide) == 1:
        light = lightened(found.wide, ())
        if light.diagnosis.harmless:
            return light
    found = search.audited(found)
    pins = outermost(found.wide)
    if not (_can_leave_out(policy) and found.diagnosis.harmless):
        return replace(found, wide=pins)
    if lightened(pins, ()).diagnosis.harmless:
        return lightened(pins, ())
    return lightened(pins, fewest(pins, lambda wide: lightened(pins, wide).diagnosis.harmless, is_dear=True))


def _can_leave_out(policy: Policy) -> bool:
    """Tells whether a layer can be left out of the quantization, and yet stay in half precision."""
    return policy.precision.quantization is not None and not policy.precision.is_for_serving


def _so_far(search: Search, failed: Diagnosis, trials: Trials) -> Found:
    if search.best or not search.hope:
        return search.best or Found([], failed)
    return Found(search.hope, trials.confirm(pinned(failed.evidence.policy, search.hope)))


def _without_quantization(policy: Policy, found: Found, trials: Trials) -> Found:
    """Serves pins that leave nothing quantized."""
    wider = replace(policy, name=policy.keras_name, keep_bfloat16=(), recipe=None)
    diagnosis = trials.confirm(pinned(wider, found.wide))
    return replace(found, diagnosis=diagnosis) if diagnosis.passed else found


def _changes_of_policy(failed: Diagnosis, culprit: Culprit) -> list[Policy]:
    policy, run, changes = failed.evidence.policy, failed.evidence.candidate, []
    if culprit.cause == LOSS_SCALING and run is not None and not run.dynamic_scale:
        changes.append(replace(policy, loss_scale="dynamic"))
    if is_of_update(culprit) and policy.variable_dtype != "float32":
        changes.append(replace(policy, name=f"mixed_{policy.name}"))
    return changes


def _confirmed(given: Policy, found: Found, note: list[str]) -> Repair:
    """Its `keep_bfloat16` gives the same model under the first policy, also where it leaves that."""
    passed = found.diagnosis
    evidence, change = passed.evidence, advice.override_of(given, passed.evidence.policy)
    wide = (*given.keep_float32, *shortest(found.wide, evidence.kinds))
    light = shortest(found.unquantized, evidence.kinds)
    unquantized = (*given.keep_bfloat16, *light)
    overrides, lines = [change], [*(() if passed.patch else advice.of_policy(given, evidence.policy)), *passed.written]
    if found.wide:
        overrides.append(_pins_override("keep_float32", wide))
    is_as_quantized = evidence.policy.precision.quantization == given.precision.quantization
    if light and is_as_quantized:
        overrides.append(_pins_override("keep_bfloat16", unquantized))
        if not given.recipe:
            lines += advice.of_unquantized(light, given)
    repair = Repair(
        wide,
        True,
        half_share(passed) if is_as_quantized else 0.0,
        " ".join(filter(None, overrides)),
        (*lines, *note),
        unquantized,
        casts=evidence.work.casts if evidence.work and found.wide else None,
        change=change,
    )
    return with_evidence(repair, passed)


def _holds_quantized(pin: str, evidence: Evidence) -> bool:
    """After a crash there are no dtypes, and any layer may."""
    inside = (where for where in evidence.quantized_layers if f"{where}/".startswith(f"{pin}/"))
    return any(inside) if evidence.dtypes else pin not in OUTSIDE_LAYERS


def _pins_override(key: str, pins: Sequence[str]) -> str:
    """It is quoted for Hydra, not yet for a shell."""
    quoted = (pin.replace("'", "\\'") for pin in pins)
    return f"policy.{key}=[" + ",".join(f"'{pin}'" for pin in quoted) + "]"
