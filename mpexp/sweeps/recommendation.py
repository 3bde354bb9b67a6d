"""Which policy a sweep recommends, with which pins, and why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpexp.formats.floats import format_of
from mpexp.formats.precisions import INTEGER_MODES, PRECISIONS
from mpexp.formats.recipes import Recipe
from mpexp.report import Report
from mpexp.sweeps.comparison import Comparison, compare, paired_metric
from mpexp.sweeps.groups import Group
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.statistics import estimate

HALF_THE_SIZE = 0.5
"""Integer weights are chosen for their size only where they beat that of 16-bit ones."""


@dataclass(frozen=True)
class Recommendation:
    policy: str
    keep_float32: tuple[str, ...]
    keep_bfloat16: tuple[str, ...]
    reason: str
    is_likely: bool = False
    """Whether it is only the likely answer. The reason then says what would settle it."""
    overrides: tuple[str, ...] = ()
    """The other keys of the policy that it needs, such as a loss scale."""

    def is_the_result_of(self, report: Report) -> bool:
        """Tells whether the audit passed with just this policy and these pins, at once or with its repair."""
        if self.overrides or report.policy != self.policy or (report.repair and report.repair.change):
            return False
        pinned = report.repair or report
        return (set(pinned.keep_float32), set(pinned.keep_bfloat16)) == ({*self.keep_float32}, {*self.keep_bfloat16})


@dataclass(frozen=True)
class Option:
    """A policy that did no harm under any combination of the other keys, as it was or once repaired."""

    recommendation: Recommendation
    doubt: str
    """What would settle it, if it is not settled."""
    step_time: tuple[float, float] | None
    """The interval of its step time over float32's, if that was measured on an accelerator."""
    weight_share: float | None = None
    """The size of its weights over float32's, if it is a policy for serving."""
    bits: int | None = None
    """The bits of its three operands together, if it is emulated."""
    loss_ratio: float = 1.0

    @property
    def pins(self) -> int:
        return len(self.recommendation.keep_float32) + len(self.recommendation.keep_bfloat16)


def recommend(comparisons: Sequence[Comparison], margin: float) -> Recommendation | None:
    """Gives None where the sweep cannot tell: for trainings, for float32 alone, or if only errors are left."""
    options = [option for option in _options(comparisons, margin) if option.bits is None]
    if options:
        return _explained(*_choose(_settled(options)))
    usable = [one for one in comparisons if not one.emulated]
    is_unsound = any(one.policy == "float32" and one.verdict == "fail" for one in usable)
    if not any(map(_is_compared, usable)) or is_unsound or any(one.verdict == "error" for one in usable):
        return None
    others = "policy" if len(usable) == len(comparisons) else "policy that Keras runs"
    return Recommendation("float32", (), (), f"No other {others} passed, as it was or with a confirmed repair.")


def best_emulated(comparisons: Sequence[Comparison], margin: float) -> Recommendation | None:
    """Gives the narrowest emulated policy that did no harm. It cannot be used today, so it is no recommendation."""
    options = [option for option in _options(comparisons, margin) if option.bits is not None]
    if not options:
        return None
    chosen = min(_settled(options), key=lambda option: (option.pins > 0, option.bits, option.pins, option.loss_ratio))
    why = "One without pins comes first, then the narrowest, and then the lowest loss."
    return _explained(chosen, why if len(options) > 1 else "")


def _is_compared(comparison: Comparison) -> bool:
    return comparison.policy != "float32" and comparison.outcomes[0].task != "train"


def _options(comparisons: Sequence[Comparison], margin: float) -> list[Option]:
    alike: dict[tuple, list[Comparison]] = {}
    for one in filter(_is_compared, comparisons):
        alike.setdefault((one.policy, one.keep_float32, one.keep_bfloat16, _of_the_policy(one)), []).append(one)
    return list(filter(None, (_option(same, margin) for same in alike.values())))


def _settled(options: list[Option]) -> list[Option]:
    return [option for option in options if not option.doubt] or options


def _explained(chosen: Option, why: str) -> Recommendation:
    reason = " ".join(filter(None, [chosen.recommendation.reason, why, chosen.doubt]))
    return replace(chosen.recommendation, reason=reason, is_likely=bool(chosen.doubt))


def _choose(options: list[Option]) -> tuple[Option, str]:
    smallest = min(options, key=lambda option: option.weight_share or 1.0)
    if smallest.weight_share and smallest.weight_share < HALF_THE_SIZE:
        return smallest, f"Its weights are the smallest, at {smallest.weight_share:.2f} of float32's size."
    preferred, *others = sorted(options, key=lambda option: (option.pins, _risk(option.recommendation.policy)))
    if not others:
        return preferred, ""
    timed = [(option.step_time, option) for option in others if option.step_time]
    if preferred.step_time and timed:
        (low, high), fastest = min(timed, key=lambda pair: pair[0][1])
        if high < preferred.step_time[0]:
            return fastest, f"It is the fastest: a step takes {low:.2f} to {high:.2f} of float32's time."
    speed = "No other is clearly faster" if preferred.step_time else "Speed counts only on a GPU, over several seeds"
    rule = "the fewest pins" if preferred.pins < others[0].pins else "the fewest pins, and then the safest format,"
    return preferred, f"{speed}, so {rule} decide."


def _risk(policy: str) -> tuple[bool, bool, float]:
    """Float32 weights come first, then no quantizing, and then the widest range."""
    precision = PRECISIONS[policy]
    return precision.weights != "float32", precision.quantization is not None, -format_of(precision.compute).largest


def _of_the_policy(comparison: Comparison) -> tuple[str, ...]:
    return tuple(
        one for one in comparison.overrides if one.startswith("policy.") and not one.startswith("policy.keep_")
    )


def _option(same: list[Comparison], margin: float) -> Option | None:
    first = same[0]
    reports = [outcome.report for one in same for outcome in one.outcomes]
    failed = [report for report in reports if report.verdict == "fail"]
    repairs = [report.repair for report in failed if report.repair and report.repair.verified]
    changes = {repair.change for repair in repairs}
    if len(repairs) < len(failed) or len(changes) > 1 or any(repair.needs_true_float32 for repair in repairs):
        return None
    judged = [compare(Group(one.policy, one.overrides, tuple(map(_repaired, one.outcomes))), margin) for one in same]
    if any(one.verdict in ("fail", "error") for one in judged):
        return None
    wide = tuple(dict.fromkeys(pin for one in repairs for pin in one.keep_float32)) or first.keep_float32
    light = tuple(dict.fromkeys(pin for one in repairs for pin in one.keep_bfloat16)) or first.keep_bfloat16
    policy, overrides = first.policy, _of_the_policy(first)
    for change in filter(None, changes):
        key, _, value = change.partition("=")
        policy, light, overrides = (
            (value, (), () if first.emulated else overrides) if key == "policy" else (policy, light, (change,))
        )
    doubt = _seeds_that_would_settle(judged)
    pins = {
        (frozenset(repair.keep_float32), frozenset(() if repair.change else repair.keep_bfloat16)) for repair in repairs
    }
    if repairs and (len(repairs) < len(reports) or len(pins) > 1):
        doubt = "Not every seed ran with just these pins: sweep again with them."
    reason = _reason(reports, bool(repairs), judged, margin)
    recipe = reports[0].recipe if policy == first.policy else None
    return Option(
        Recommendation(policy, wide, light, reason, overrides=overrides),
        doubt,
        _step_time(judged),
        _weight_share(judged) if policy in INTEGER_MODES else None,
        Recipe.from_dict(recipe).bits if recipe else None,
        max(one.loss_ratio or 1.0 for one in judged),
    )


def _weight_share(judged: list[Comparison]) -> float | None:
    reports = [outcome.report for one in judged for outcome in one.outcomes]
    reference, candidate = paired_metric(reports, "weight_bytes")
    return float(np.max(candidate / reference)) if len(reference) else None


def _repaired(outcome: Outcome) -> Outcome:
    """Puts the audit that confirmed a repair in the place of the one that failed."""
    report = outcome.report
    if report.verdict != "fail" or report.repair is None:
        return outcome
    metrics = report.metrics | {"candidate": report.repair.metrics}
    return replace(outcome, report=replace(report, verdict="pass", findings=(), metrics=metrics))


def _seeds_that_would_settle(judged: list[Comparison]) -> str:
    needed = [one.seeds_needed for one in judged if one.verdict == "inconclusive"]
    if not needed:
        return ""
    if None in needed:
        return "No number of seeds is known to settle that."
    return f"About {max(filter(None, needed))} seeds in all would settle that."


def _reason(reports: list[Report], is_repaired: bool, judged: list[Comparison], margin: float) -> str:
    is_scan = all(report.is_scan for report in reports)
    passed = f"It passed every {'scan' if is_scan else 'audit'}{' once repaired' if is_repaired else ''}"
    if is_scan:
        return f"{passed}. That holds for predicting, since training was not examined."
    if any(one.verdict == "inconclusive" for one in judged):
        return f"{passed}, but the loss is not yet shown to be within {margin * 100:g}% of float32's."
    return f"{passed}, and the loss is within {margin * 100:g}% of float32's."


def _step_time(judged: list[Comparison]) -> tuple[float, float] | None:
    outcomes = [outcome for one in judged for outcome in one.outcomes]
    reference, candidate = paired_metric([one.report for one in outcomes], "step_seconds")
    is_timed = len(reference) == len(outcomes) and (reference > 0).all() and (candidate > 0).all()
    if any(one.conditions.get("device") != "gpu" for one in outcomes) or not is_timed:
        return None
    return estimate(np.log(candidate / reference), 0.0).interval
