"""Seeded models, each with or without one planted hazard, whose labels come from plain Keras training.

Nothing in this package imports mpexp, so that it can examine it.
"""

from .cases import Case, generate
from .truth import Truth, find_truth

__all__ = ["Case", "Truth", "find_truth", "generate"]
