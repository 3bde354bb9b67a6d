"""An elementwise tolerance: how often it flakes, and which elements miss it."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from mpexp.errors import MpexpError

CONFIDENCE = 0.95
ACCEPTED_FLAKE_RATE = 1e-3
TRIALS_NEEDED = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - ACCEPTED_FLAKE_RATE))
"""This many trials must pass without a failure to show that the flake rate is below the accepted one."""
LISTED = 10
CHANCE = 1e-3
"""A cluster is named only if mismatches scattered at random would form one less often than this."""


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
        """Gives each difference over its allowance.

        That is NaN where either side is NaN, or only one is that infinity.
        """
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
        """Gives the largest ratio that `etol` does not forgive, for each trial on the first axis. At most 1 passes.

        A NaN or an unmatched infinity is never forgiven, and gives infinity.
        """
        ratios = self.ratios(reference, candidate).reshape(len(reference), -1)
        worst = ratios.max(axis=1)
        # 0.29 * 100 is just under 29 in binary.
        forgiven = min(int(self.etol * ratios.shape[1] * (1 + 1e-12)), ratios.shape[1] - 1)
        if forgiven:
            ratios.partition(-1 - forgiven, axis=1)
        return np.where(np.isnan(worst), np.inf, ratios[:, -1 - forgiven] if forgiven else worst)


def flake_rate_bound(failures: int, trials: int) -> float:
    """Gives the one-sided Clopper-Pearson limit, which is about 3 / trials when nothing failed."""
    from scipy.special import betaincinv

    return 1.0 if failures >= trials else float(betaincinv(failures + 1, trials - failures, CONFIDENCE))


def round_up(value: float) -> float:
    """Rounds up to two significant digits."""
    exponent = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10**exponent)}e{exponent}")


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    reference: float
    candidate: float
    ratio: float
    """The difference over its allowance. NaN for a NaN or an unmatched infinity."""


@dataclass(frozen=True)
class Cluster:
    axis: int
    channel: int
    mismatches: int


@dataclass(frozen=True)
class Mismatch:
    tolerance: Tolerance
    elements: int
    mismatches: int
    not_finite: int
    worst: tuple[Element, ...]
    cluster: Cluster | None

    def lines(self) -> list[str]:
        share = f"{100 * self.mismatches / self.elements:.3g}%"
        lines = [f"{self.mismatches:,} of {self.elements:,} elements ({share}) are outside {self.tolerance}."]
        if self.not_finite:
            lines.append(f"NaN or an unmatched infinity, which no tolerance forgives: {self.not_finite:,} of them.")
        cluster = self.cluster
        if cluster:
            lines.append(f"{cluster.mismatches:,} of them are in channel {cluster.channel} of axis {cluster.axis}.")
        rows = [("index", "reference", "candidate", "difference / allowance")]
        for one in self.worst:
            rows.append((str(list(one.index)), f"{one.reference:.9g}", f"{one.candidate:.9g}", f"{one.ratio:.3g}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return lines + ["  " + "  ".join(map(str.rjust, row, widths)) for row in rows]


def find_mismatch(
    reference: np.ndarray, candidate: np.ndarray, tolerance: Tolerance, channel_axis: int | None = None
) -> Mismatch | None:
    """Describes where two float64 arrays differ, or gives None if they are close.

    Without `channel_axis`, the last axis is tried and then the second.
    """
    if tolerance.excess(reference[None], candidate[None])[0] <= 1:
        return None
    ratios = tolerance.ratios(reference.ravel(), candidate.ravel())
    wrong = np.flatnonzero(~(ratios <= 1))
    # NaN sorts last, so it comes first once reversed.
    order = wrong[np.argsort(ratios[wrong], kind="stable")[::-1][:LISTED]]
    worst = tuple(
        Element(
            tuple(map(int, np.unravel_index(at, reference.shape))),
            float(reference.flat[at]),
            float(candidate.flat[at]),
            float(ratios[at]),
        )
        for at in order
    )
    axes = ((-1, 1) if channel_axis is None else (channel_axis,)) if reference.ndim > 1 else ()
    clusters = (_cluster(wrong, reference.shape, axis % reference.ndim) for axis in axes)
    not_finite = int(np.isnan(ratios).sum())
    return Mismatch(tolerance, reference.size, len(wrong), not_finite, worst, next(filter(None, clusters), None))


def _cluster(wrong: np.ndarray, shape: tuple[int, ...], axis: int) -> Cluster | None:
    """Finds the channel that holds most of the mismatches, if that is no accident."""
    from scipy.special import bdtrc

    counts = np.bincount(np.unravel_index(wrong, shape)[axis])
    most = int(counts.max())
    by_chance = shape[axis] * bdtrc(most - 1, len(wrong), 1 / shape[axis])
    return Cluster(axis, int(counts.argmax()), most) if 2 * most > len(wrong) and by_chance < CHANCE else None
