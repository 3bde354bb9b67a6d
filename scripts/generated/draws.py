"""These random draws return plain Python values, which Keras takes as arguments and which never promote a dtype."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.random import Generator

Option = TypeVar("Option")


def pick(random: Generator, options: Sequence[Option]) -> Option:
    return options[random.integers(len(options))]


def chance(random: Generator, probability: float) -> bool:
    return bool(random.random() < probability)


def between(random: Generator, low: float, high: float) -> float:
    """Draws a positive number, uniformly in its logarithm, and keeps three digits of it."""
    value = np.exp(random.uniform(np.log(low), np.log(high)))
    return float(f"{value:.3g}")
