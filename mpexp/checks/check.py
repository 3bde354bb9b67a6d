"""What a check is, and when it has nothing to compare."""

from collections.abc import Sequence
from numbers import Real
from typing import Protocol, TypeVar

from mpexp.errors import MpexpError
from mpexp.evidence import Evidence
from mpexp.report import Finding

Kind = TypeVar("Kind")


class Check(Protocol):
    def __call__(self, evidence: Evidence) -> list[Finding]: ...


def configured(checks: Sequence[Check], kind: type[Kind]) -> Kind | None:
    return next((check for check in checks if isinstance(check, kind)), None)


def not_compared(check: str, evidence: Evidence) -> list[Finding]:
    """The finding of a check that needs a half-precision training, when there was none."""
    reason = "The policy is float32 itself." if evidence.is_reference else "The model did not train under the policy."
    return [Finding(check, "skip", reason)]


def require_limits(check: str, **limits: object) -> None:
    for name, value in limits.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
            raise MpexpError(f"checks.{check}.{name}={value!r} is not valid. Give a number, zero or more.")
