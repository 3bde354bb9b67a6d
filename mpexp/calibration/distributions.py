"""The distributions that inputs are drawn from, each written `[name, first, second]`."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from mpexp.errors import MpexpError

Distribution = Sequence[Any]

FORMS = {
    "normal": "[normal, mean, deviation]",
    "uniform": "[uniform, low, high]",
    "loguniform": "[loguniform, low, high] with low above 0",
    "integers": "[integers, low, high] without high itself",
}


def require_distribution(key: str, distribution: Any) -> None:
    if not (isinstance(distribution, list | tuple) and len(distribution) == 3 and _is_valid(*distribution)):
        raise MpexpError(f"{key}={distribution!r} is not valid. Give one of: {'; '.join(FORMS.values())}.")


def _is_valid(name: Any, first: Any, second: Any) -> bool:
    if not all(isinstance(value, Real) and math.isfinite(value) for value in (first, second)):
        return False
    rules = {
        "normal": second >= 0,
        "uniform": first <= second,
        "loguniform": 0 < first <= second,
        "integers": first < second and first % 1 == second % 1 == 0,
    }
    return rules.get(str(name), False)


def sample(distribution: Distribution, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    name, first, second = distribution
    if name == "integers":
        return rng.integers(first, second, shape, np.int32)
    if name == "loguniform":
        return np.exp(rng.uniform(math.log(first), math.log(second), shape))
    return getattr(rng, name)(first, second, shape)
