"""Decides whether labels are classes or a regression target."""

import warnings

import numpy as np

from mpexp.errors import DataError

LABEL_TYPES = ("auto", "classes", "regression")
FEW_CLASSES = 10
"""Up to this many are plausible however few rows they have."""


def are_signs(labels: np.ndarray) -> bool:
    """Tells whether the labels are the two classes -1 and +1."""
    return labels.size == len(labels) and bool((labels == -1).any() and (np.abs(labels) == 1).all())


def count_classes(name: str, labels: np.ndarray, label_type: str) -> int | None:
    """Counts the classes in whole numbers, one-hot rows, or -1 and +1.

    Gives None for a regression target. `name` is what messages call the labels.
    """
    if label_type == "regression":
        return None
    stated = label_type == "classes"
    classes = _from_rows(labels, stated) if labels.size > len(labels) else _from_numbers(name, labels, stated)
    if classes is None and stated:
        raise DataError(
            f"{name} is neither one whole number a row nor rows of probabilities that sum to 1, so it holds no "
            "classes. Set dataset.labels to another array, or dataset.label_type=regression."
        )
    return classes


def _from_rows(labels: np.ndarray, stated: bool) -> int | None:
    if labels.ndim > 2 or labels.min() < 0 or not (stated or np.isin(labels, (0, 1)).all()):
        return None
    # Probabilities stored in float16, or printed to three places, sum to 1 only roughly.
    return labels.shape[1] if np.allclose(labels.sum(axis=1, dtype=np.float64), 1, atol=0.01) else None


def _from_numbers(name: str, labels: np.ndarray, stated: bool) -> int | None:
    if labels.ndim > 2:
        return None
    if are_signs(labels):
        return 2
    values = np.unique(labels)
    if labels.dtype.kind == "f":
        # MATLAB and R count from 1.
        counts_up = any(np.array_equal(values, first + np.arange(len(values))) for first in (0, 1))
        if not (counts_up or (stated and (values % 1 == 0).all())):
            return None
    classes = max(int(values[-1]) + 1, 2)
    # Most classes are empty, or the typical one has a single row: prices, years, counts or ids.
    if not stated and classes > FEW_CLASSES and (classes > 2 * len(values) or 2 * len(values) > len(labels)):
        warnings.warn(
            f"{name} has {len(values):,} different whole numbers in {len(labels):,} rows, and the largest makes "
            f"{classes:,} classes for a built-in model. If they are quantities, set dataset.label_type=regression. "
            "If they are classes, set dataset.label_type=classes.",
            stacklevel=2,
        )
    return classes
