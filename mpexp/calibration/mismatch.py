"""Why two arrays are not close: how many elements differ, the worst of them, and whether they share a channel."""

from dataclasses import dataclass

import numpy as np

from mpexp.calibration.tolerance import Tolerance

LISTED = 10
CHANCE = 1e-3
"""A cluster is named only if mismatches scattered at random would form one less often than this."""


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
        if cluster := self.cluster:
            lines.append(f"{cluster.mismatches:,} of them are in channel {cluster.channel} of axis {cluster.axis}.")
        rows = [("index", "reference", "candidate", "difference / allowance")]
        for one in self.worst:
            rows.append((str(list(one.index)), f"{one.reference:.9g}", f"{one.candidate:.9g}", f"{one.ratio:.3g}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return lines + ["  " + "  ".join(map(str.rjust, row, widths)) for row in rows]


def find_mismatch(
    reference: np.ndarray, candidate: np.ndarray, tolerance: Tolerance, channel_axis: int | None = None
) -> Mismatch | None:
    """None if the float64 arrays are close. Without `channel_axis`, the last axis is tried and then the second."""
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
    """The channel that holds most of the mismatches, if that is no accident."""
    from scipy.special import bdtrc

    counts = np.bincount(np.unravel_index(wrong, shape)[axis])
    most = int(counts.max())
    by_chance = shape[axis] * bdtrc(most - 1, len(wrong), 1 / shape[axis])
    return Cluster(axis, int(counts.argmax()), most) if 2 * most > len(wrong) and by_chance < CHANCE else None
