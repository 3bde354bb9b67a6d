"""How far a candidate is from its reference. A non-finite candidate is infinitely far."""

import math

import numpy as np

SAME = 1e-4
"""Two float32 runs of one layer agree this closely, even on a GPU, whose sums have no fixed order."""


def widen(values: object) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(values).astype(np.float64)


def norm(values: np.ndarray) -> float:
    """Gives the Euclidean norm. It avoids BLAS, whose threads go on spinning after every call."""
    values = values.ravel()
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64))


def difference(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """Gives `candidate - reference`, but zero where the reference is not finite, since no precision is to blame."""
    with np.errstate(invalid="ignore"):
        delta = candidate - reference
    finite = np.isfinite(reference)
    return delta if finite.all() else np.where(finite, delta, 0.0)


def relative_error(reference: np.ndarray, candidate: np.ndarray, least_norm: float = 0.0) -> float:
    """Gives the L2 error over the reference's norm, or over `least_norm` if that is larger."""
    error = norm(difference(reference, candidate))
    if not math.isfinite(error):
        return math.inf
    size = norm(reference)
    if not math.isfinite(size):
        size = norm(reference[np.isfinite(reference)])
    # Against an all-zero reference, anything is wholly wrong.
    return error / (max(size, least_norm) or error or 1.0)
