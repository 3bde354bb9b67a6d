"""What a check is, how an audit's checks are chosen, and how they are applied."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any, Protocol, get_args

from mpexp.engine.bench import Observer
from mpexp.errors import MpexpError
from mpexp.evidence import Evidence
from mpexp.parts import catalogue
from mpexp.report import Finding, Status
from mpexp.settings import require_choice


class Check(Protocol):
    """A check that needs a measurement of its own also has a method `observe`, which is an `Observer`."""

    def __call__(self, evidence: Evidence) -> list[Finding]: ...


def observers_of(checks: Sequence[Check]) -> list[Observer]:
    return [check.observe for check in checks if hasattr(check, "observe")]


def skipped(check: str, evidence: Evidence, reason: str = "") -> list[Finding]:
    """Gives the finding of a check that has nothing to compare, for this reason unless there is a plainer one."""
    if evidence.is_reference:
        reason = "The policy is float32 itself."
    elif evidence.crash:
        reason = "The model crashed under the policy."
    elif not reason or (evidence.candidate is None and not evidence.is_scan):
        reason = "A scan does not train." if evidence.is_scan else "The model did not train under the policy."
    return [Finding(check, "skip", reason)]


def skipped_in_training(check: str, evidence: Evidence, reason: str) -> list[Finding]:
    """Does the same for a check that needs a training."""
    return skipped(check, evidence, "" if evidence.is_scan else reason)


def require_limits(name: str, check: Any) -> None:
    """Requires that each field of a dataclass whose default is a number, or None, holds that default or a number."""
    for limit in fields(check):
        value = getattr(check, limit.name)
        if value is limit.default or type(limit.default) not in (int, float, type(None)):
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
            raise MpexpError(f"checks.{name}.{limit.name}={value!r} is not valid. Give a number, zero or more.")


def margin_in(evidence: Evidence, own: float | None) -> float:
    """Gives the audit's loss margin, unless the check was given one of its own."""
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
    """Makes one from a bound `_target_`. A function of `evidence` is a check, and anything else returns one."""
    return _require_check(target if "evidence" in inspect.signature(target.func).parameters else target())


def apply_checks(checks: Sequence[Check], evidence: Evidence) -> tuple[Finding, ...]:
    findings = _report_crash(evidence)
    for check in checks:
        found: Any = check(evidence)
        found = list(found) if isinstance(found, Iterable) else [found]
        # A misspelt status would count as a pass.
        wrong = [one for one in found if not isinstance(one, Finding) or one.status not in get_args(Status)]
        if wrong:
            raise MpexpError(
                f"The check {_kind(check).__name__} returned {wrong[0]!r}. Return a list of Finding, each with one of "
                f"these as its status: {', '.join(get_args(Status))}."
            )
        findings += found
    return tuple(findings)


def _report_crash(evidence: Evidence) -> list[Finding]:
    """No choice of checks can pass a model that does not run."""
    crash = evidence.crash
    if crash is None:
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
