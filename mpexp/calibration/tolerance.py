"""An elementwise tolerance, and what a count of failures says about how often it flakes."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from mpexp.errors import MpexpError

CONFIDENCE = 0.95
ACCEPTED_FLAKE_RATE = 1e-3
TRIALS_NEEDED = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - ACCEPTED_FLAKE_RATE))
"""Without a failure, to bound the rate by the accepted one."""


@dataclass(frozen=True)
class Tolerance:
    """An element matches if `|candidate - reference| <= atol + rtol * |reference|`. A share `etol` need not."""

    rtol: float
    atol: float
    etol: float = 0.0

    def __post_init__(self) -> None:
        for key, below in (("rtol", math.inf), ("atol", math.inf), ("etol", 1)):
            value = getattr(self, key)
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
                rule = "a finite number, at least 0" if below == math.inf else "a share, at least 0 and below 1"
                raise MpexpError(f"{key}={value!r} is not valid. Give {rule}.")

    def __str__(self) -> str:
        return f"rtol={self.rtol:.4g} atol={self.atol:.4g}" + (f" etol={self.etol:g}" if self.etol else "")

    def ratios(self, reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        """Each difference over its allowance. NaN where either side is NaN, or only one is that infinity."""
        with np.errstate(all="ignore"):
            ratios, allowance = candidate - reference, np.abs(reference)
            np.abs(ratios, out=ratios)
            allowance *= self.rtol
            allowance += self.atol
            ratios /= allowance
        if not np.isfinite(ratios).all():
            ratios[~(np.isfinite(reference) & np.isfinite(candidate))] = np.nan
            ratios[candidate == reference] = 0.0
        return ratios

    def excess(self, reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        """For each trial on the first axis, the largest ratio that `etol` does not forgive. It passes if at most 1.

        A NaN or an unmatched infinity is never forgiven, and gives infinity.
        """
        ratios = self.ratios(reference, candidate).reshape(len(reference), -1)
        worst = ratios.max(axis=1)
        # 0.29 * 100 is just under 29 in binary.
        if forgiven := min(int(self.etol * ratios.shape[1] * (1 + 1e-12)), ratios.shape[1] - 1):
            ratios.partition(-1 - forgiven, axis=1)
        return np.where(np.isnan(worst), np.inf, ratios[:, -1 - forgiven] if forgiven else worst)


def flake_rate_bound(failures: int, trials: int) -> float:
    """The one-sided Clopper-Pearson limit: about 3 / trials when nothing failed."""
    from scipy.special import betaincinv

    return 1.0 if failures >= trials else float(betaincinv(failures + 1, trials - failures, CONFIDENCE))


def round_up(value: float) -> float:
    """To two significant digits."""
    exponent = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10**exponent)}e{exponent}")
