"""A paired non-inferiority test on final losses. Seeds are the samples; steps are not."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
"""The confidence of each limit alone, which makes the two together a 90% interval."""
POWER = 0.8
MOST_SEEDS = 1000
FLOOR_SHARE = 1e-4


@dataclass(frozen=True)
class Estimate:
    verdict: str
    """The verdict is `pass`, `fail` or `inconclusive`."""
    ratio: float
    """The candidate's loss over float32's, as the geometric mean over seeds."""
    interval: tuple[float, float] | None = None
    """The confidence interval. It is None for a single seed, or when a loss is not finite."""
    seeds_needed: int | None = None
    """How many seeds in all would settle an inconclusive verdict. None then means more than `MOST_SEEDS`."""


def log_ratios(reference: ArrayLike, candidate: ArrayLike, initial: ArrayLike) -> np.ndarray:
    """Gives one number a seed: the log of the candidate's loss over float32's. `initial` is float32's first loss.

    A ratio means nothing for losses that have all but reached zero, nor for a loss that can be negative. The first
    are raised to a floor. For the second the difference is taken instead, as a share of float32's loss or of how
    far that fell in training, whichever is larger.
    """
    reference, candidate, initial = (np.asarray(side, np.float64) for side in (reference, candidate, initial))
    # The floor follows a small first loss down but never a large one up, where it would hide real differences.
    floor = np.maximum(FLOOR_SHARE * np.fmin(np.abs(initial), 1), np.finfo(np.float32).tiny)
    with np.errstate(invalid="ignore", divide="ignore"):
        if (reference < -floor).any() or (candidate < -floor).any():
            scale = np.maximum(np.fmax(np.abs(reference), np.abs(initial - reference)), floor)
            change = (candidate - reference) / scale
            values = np.sign(change) * np.log1p(np.abs(change))
        else:
            values = np.log(np.maximum(candidate, floor) / np.maximum(reference, floor))
    return np.where(np.isfinite(reference) & np.isfinite(candidate), values, np.nan)


def estimate(samples: ArrayLike, margin: float) -> Estimate:
    """Judges log ratios against `1 + margin` with Student's t. A non-finite sample is a failure, never dropped."""
    values = np.asarray(samples, np.float64)
    if not np.isfinite(values).all():
        return Estimate("fail", math.nan)
    mean, limit = float(values.mean()), math.log1p(margin)
    if len(values) == 1:
        # One seed says nothing of the spread. Three is the least that settles anything but the plainest case.
        return Estimate("inconclusive", math.exp(mean), seeds_needed=3)
    spread = float(values.std(ddof=1))
    reach = float(_student(len(values), CONFIDENCE)) * spread / math.sqrt(len(values))
    with np.errstate(over="ignore"):
        ratio, low, high = np.exp([mean, mean - reach, mean + reach]).tolist()
    if mean + reach < limit:
        return Estimate("pass", ratio, (low, high))
    if mean - reach > limit:
        return Estimate("fail", ratio, (low, high))
    return Estimate("inconclusive", ratio, (low, high), seeds_needed(abs(limit - mean), spread, len(values) + 1))


def seeds_needed(distance: float, spread: float, least: int = 2) -> int | None:
    """Gives the fewest seeds that reach a verdict with 80% power, if the true mean lies `distance` from the margin."""
    counts, reach = _reach_by_count()
    enough = counts[(counts >= least) & (reach * spread < distance)]
    return int(enough[0]) if len(enough) else None


@cache
def _reach_by_count() -> tuple[np.ndarray, np.ndarray]:
    """Gives numbers of seeds, and the distance in spreads that each can resolve."""
    counts = np.arange(2, MOST_SEEDS + 1)
    return counts, (_student(counts, CONFIDENCE) + _student(counts, POWER)) / np.sqrt(counts)


def _student(samples: int | np.ndarray, probability: float) -> np.ndarray:
    # Imported here, so that a mistake on the command line does not wait for SciPy.
    from scipy.special import stdtrit

    return stdtrit(samples - 1, probability)
