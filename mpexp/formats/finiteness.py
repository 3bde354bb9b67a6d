"""The rules for "not finite", which an audit, a training and the monitor share."""

from collections.abc import Container, Mapping

import numpy as np
from numpy.typing import ArrayLike


def breaks_loss(loss: ArrayLike) -> np.ndarray:
    """Tells, for one step or for each of many, whether its loss is not finite."""
    return ~np.isfinite(loss)


def breaks_update(gradient_norm: ArrayLike, skipped: ArrayLike) -> np.ndarray:
    """Tells the same of a gradient that was applied. One that the loss scaler skips is routine."""
    return ~np.isfinite(gradient_norm) & ~np.asarray(skipped, bool)


def with_infinities(weights: Mapping[str, np.ndarray]) -> set[str]:
    """Names the weights that hold an infinity. In a sound model they do so on purpose, as a mask does."""
    return {name for name, value in weights.items() if value.dtype.kind == "f" and np.isinf(value).any()}


def spoilt_weights(weights: Mapping[str, np.ndarray], infinite_on_purpose: Container[str] = ()) -> list[str]:
    """Names the weights, trained or not, that hold a NaN, or an infinity that is not meant."""
    suspects = [name for name, value in weights.items() if value.dtype.kind == "f" and not np.isfinite(value).all()]
    return [name for name in suspects if name not in infinite_on_purpose or np.isnan(weights[name]).any()]
