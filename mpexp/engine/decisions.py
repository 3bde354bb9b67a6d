"""The figures of an output that scores classes, from plain arrays. A decision is one vector along its last axis."""

import math

import numpy as np
from scipy.special import log_softmax

NEAR_TIE = 2 / 3
"""Two classes are near a tie if float32 gives the second this share of the first one's probability: 40 to 60."""
LEAST_PROBABILITY = 1e-7
"""Keras's losses clip a probability here."""
SUM_TOLERANCE = 1e-3


def are_distributions(outputs: np.ndarray) -> bool:
    if outputs.dtype.kind != "f" or outputs.ndim < 2 or outputs.shape[-1] < 2:
        return False
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=SUM_TOLERANCE))


class Decisions:
    """Keeps only sums, because a language model's logits for a whole dataset do not fit in memory."""

    def __init__(self, are_logits: bool) -> None:
        self._are_logits = are_logits
        self.rows = self.count = self.ties = self._changed = 0
        """`ties` counts the decisions that flipped at a near tie."""
        self.divergences: dict[int, float] = {}
        """The sum of the Kullback-Leibler divergences from float32, by batch."""

    def add(self, batch: int, reference: np.ndarray, candidate: np.ndarray, counted: np.ndarray) -> None:
        """`counted` marks the decisions that are no padding."""
        self.rows += len(reference)
        exact, found = (self._logarithms(side[counted]) for side in (reference, candidate))
        is_sound = ~np.isnan(exact).any(axis=-1)
        exact, found = exact[is_sound], found[is_sound]
        chosen = found.argmax(axis=-1)
        odds = np.exp(exact[np.arange(len(exact)), chosen] - exact.max(axis=-1))
        self.count += len(exact)
        self._changed += int((odds < NEAR_TIE).sum())
        self.ties += int(((odds >= NEAR_TIE) & (chosen != exact.argmax(axis=-1))).sum())
        with np.errstate(invalid="ignore"):
            terms = np.where(np.isneginf(exact), 0.0, np.exp(exact) * (exact - found))
        self.divergences[batch] = math.inf if np.isnan(found).any() else float(np.nansum(terms, dtype=np.float64))

    @property
    def disagreement(self) -> float:
        """The share of the decisions that changed, apart from near ties."""
        return self._changed / max(self.count, 1)

    @property
    def divergence(self) -> float:
        """The share by which the perplexity rises, if the labels follow float32's probabilities."""
        mean = max(sum(self.divergences.values()) / max(self.count, 1), 0.0)
        return math.expm1(min(mean, -math.log(LEAST_PROBABILITY))) if math.isfinite(mean) else math.inf

    def _logarithms(self, scores: np.ndarray) -> np.ndarray:
        scores = scores.astype(np.float32, copy=False)
        with np.errstate(invalid="ignore"):
            return log_softmax(scores if self._are_logits else np.log(np.maximum(scores, LEAST_PROBABILITY)), axis=-1)
