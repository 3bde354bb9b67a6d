"""The one judge: it holds an observation to a limit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mpexp.observations import Observation

FLOOR_FACTOR = 4.0
"""An error is more than rounding once it is this many times its floor. Sound arithmetic reaches about 2."""

Grade = Literal["pass", "warn", "fail"]
GRADES: tuple[Grade, ...] = ("pass", "warn", "fail")


@dataclass(frozen=True)
class Limit:
    """The errors that are allowed, as shares of the quantity's yardstick."""

    warn: float
    fail: float = math.inf
    gross: float | None = None
    """If this is given, an error that its floor explains counts too: it warns beyond `warn`, and fails beyond this."""
    floor_factor: float = FLOOR_FACTOR


@dataclass(frozen=True)
class Judgement:
    observation: Observation
    limit: Limit
    status: Grade
    is_own: bool
    """Whether the place's own arithmetic makes the error. Otherwise it only magnifies an earlier rounding."""

    @property
    def fails(self) -> bool:
        return self.status == "fail"

    @property
    def excess(self) -> float:
        """The error, as a multiple of the limit at which it warns."""
        return self.observation.error / (self.limit.warn or 1.0)


def judge(observation: Observation, limit: Limit) -> Judgement:
    """An error that matters fails by one of three rules: not finite, bad arithmetic, or lost at a cast."""
    error = math.inf if math.isnan(observation.error) else observation.error
    is_own = observation.floor is None or error > limit.floor_factor * observation.floor
    if not observation.matters:
        status: Grade = "pass"
    elif error == math.inf:
        status = "fail"
    elif observation.unstable:
        status = "pass"
    elif is_own:
        status = _grade(error, limit.warn, min(limit.fail, math.inf if limit.gross is None else limit.gross))
    elif limit.gross is not None:
        status = _grade(error, limit.warn, limit.gross)
    else:
        status = "pass"
    if status == "fail" and observation.doubt:
        status = "warn"
    return Judgement(observation, limit, status, is_own)


def worst(judgements: Iterable[Judgement]) -> Judgement | None:
    """Gives the gravest, and among those the one that is furthest beyond its limit."""
    return max(
        judgements, key=lambda one: (GRADES.index(one.status), one.observation.matters, one.excess), default=None
    )


def worst_of(observations: Iterable[Observation], limit: Limit) -> Judgement | None:
    return worst(judge(observation, limit) for observation in observations)


def _grade(error: float, warn: float, fail: float) -> Grade:
    if error > fail:
        return "fail"
    return "warn" if error > warn else "pass"
