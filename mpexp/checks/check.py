"""What a check is and may ask for, how an audit's checks are chosen, and how they are applied."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real
from typing import Any, Protocol, get_args

from mpexp.checks.grades import LayerLimits
from mpexp.errors import MpexpError
from mpexp.evidence import Evidence
from mpexp.parts import catalogue
from mpexp.report import Finding, Status
from mpexp.settings import LOSS_MARGIN, require_choice


class Check(Protocol):
    """It may have an attribute `needs`."""

    def __call__(self, evidence: Evidence) -> list[Finding]: ...


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a check asks of the audit, beyond the paired training and the replays that every audit runs."""

    repeats: bool = False
    """Trainings from jittered weights, in `Evidence.trials`, wherever a loss ends beyond the margin."""
    modes: bool = False
    """The loss in each execution mode, in `Evidence.modes`."""
    mode_steps: int = 0
    """Training steps to take first in each mode."""
    predictions: bool = False
    """`predict` on every row, in `Evidence.predictions`, and a replay of the worst."""
    metrics: bool = False
    """The metrics of `evaluate`, in `Evidence.metrics`."""
    steps: bool = False
    """Short trainings that examine the step, in `Evidence.short_runs` and `Evidence.scaler_trial`."""
    work: bool = False
    """The multiply-adds by dtype, in `Evidence.work`."""
    loss_margin: float = LOSS_MARGIN
    """Becomes `Evidence.loss_margin`."""
    layer_limits: LayerLimits = field(default_factory=LayerLimits)
    """Which replays end the audit early, are looked into, and can be blamed."""
    memory: bool = False
    """XLA's analysis of each side's step, as `compiled_memory_bytes` among their metrics."""


def needs_of(checks: Sequence[Check]) -> Needs:
    """Each field comes from the first check that departs from its default."""
    plain = Needs()
    # Hydra binds a function's limits with a `partial`, which hides its attributes.
    asked = [getattr(check, "needs", None) or getattr(getattr(check, "func", None), "needs", plain) for check in checks]
    for needs in asked:
        if not isinstance(needs, Needs):
            raise MpexpError(f"A check's needs={needs!r} is not valid. Give mpexp.checks.Needs(...), or leave it out.")
    names = [one.name for one in fields(Needs)]
    departures = ((name, getattr(needs, name)) for needs in reversed(asked) for name in names)
    return Needs(**{name: value for name, value in departures if value != getattr(plain, name)})


def not_compared(check: str, evidence: Evidence) -> list[Finding]:
    """The finding of a check that needs a half-precision training, when there was none."""
    reason = "The policy is float32 itself." if evidence.is_reference else "The model did not train under the policy."
    return [Finding(check, "skip", "A scan does not train." if evidence.is_scan and not evidence.crash else reason)]


def require_limits(name: str, check: Any) -> None:
    """For a dataclass: a field whose default is a number, or None, holds that default or a number."""
    for limit in fields(check):
        value = getattr(check, limit.name)
        if value is limit.default or type(limit.default) not in (int, float, type(None)):
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
            raise MpexpError(f"checks.{name}.{limit.name}={value!r} is not valid. Give a number, zero or more.")


def margin_in(evidence: Evidence, own: float | None) -> float:
    """The audit's loss margin, unless the check was given one of its own."""
    return evidence.loss_margin if own is None else own


def select(chosen: str | Check | Sequence[str | Check]) -> tuple[Check, ...]:
    """Names are files in conf/checks. A callable takes the place of the named check of its kind, or is added."""
    items = [chosen] if isinstance(chosen, str) or callable(chosen) else list(chosen)
    names, given = [one for one in items if isinstance(one, str)], [one for one in items if not isinstance(one, str)]
    for name in names:
        require_choice("checks", name, tuple(catalogue.options("checks")))
    files = catalogue.check_options(names).values()
    named = [make_check(partial(pkgutil.resolve_name(options.pop("_target_")), **options)) for options in files]
    kinds = set(map(_kind, given))
    return *(check for check in named if _kind(check) not in kinds), *map(_require_check, given)


def make_check(target: partial) -> Check:
    """From a `_target_` with its options bound. A function of `evidence` is a check; anything else returns one."""
    return _require_check(target if "evidence" in inspect.signature(target.func).parameters else target())


def apply_checks(checks: Sequence[Check], evidence: Evidence) -> tuple[Finding, ...]:
    findings = _report_crash(evidence)
    for check in checks:
        found: Any = check(evidence)
        found = list(found) if isinstance(found, Iterable) else [found]
        # A misspelt status would count as a pass.
        if wrong := [one for one in found if not isinstance(one, Finding) or one.status not in get_args(Status)]:
            raise MpexpError(
                f"The check {_kind(check).__name__} returned {wrong[0]!r}. Return a list of Finding, each with one of "
                f"these as its status: {', '.join(get_args(Status))}."
            )
        findings += found
    return tuple(findings)


def _report_crash(evidence: Evidence) -> list[Finding]:
    """Always applied, so that no choice of checks can pass a model that does not run."""
    if (crash := evidence.crash) is None:
        return []
    message = f"The model runs in float32, but under {evidence.policy.name} it crashes {crash.phase}. {crash.error}"
    return [Finding("crash", "fail", message, where=crash.where)]


def _kind(check: Any) -> Callable[..., Any]:
    target = getattr(check, "func", check)
    return target if inspect.isroutine(target) else type(target)


def _require_check(check: Any) -> Check:
    if isinstance(check, type):
        raise MpexpError(f"checks holds the class {check.__name__}. Give an instance of it: {check.__name__}().")
    try:
        inspect.signature(check).bind(None)
    except (TypeError, ValueError) as error:
        raise MpexpError(f"checks holds {check!r}, which cannot be called with the evidence alone: {error}.") from None
    return check
