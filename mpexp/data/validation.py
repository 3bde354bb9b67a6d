"""Refuses data that is wrong in any precision, so that the precision is never blamed for it."""

import numpy as np

from mpexp.errors import DataError


def check_arrays(arrays: dict[str, np.ndarray]) -> None:
    """Arrays by name, which must have the same number of rows, at least one, and finite values."""
    for name, array in arrays.items():
        if array.ndim == 0 or len(array) == 0:
            raise DataError(f"{name} has no rows (its shape is {array.shape}). Give at least one example.")
        check_finite(name, array)
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,} rows" for name, length in lengths.items())
        raise DataError(f"The lengths differ: {listed}. Give every array one row for each example.")


def check_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind != "f":
        return
    with np.errstate(over="ignore"):
        # Keras trains on float32, so a float64 beyond that range is infinite too.
        bad = np.atleast_1d(~np.isfinite(array.astype(np.float32, copy=False)))
    if bad.any():
        raise DataError(
            f"{name} has {bad.sum():,} NaN or infinite values, the first in row {np.argwhere(bad)[0][0]}. "
            "No precision can train on them: drop those rows or fill them in."
        )


def check_labels(labels: np.ndarray, classes: int, ignored: int | None = None) -> None:
    """Integer class labels against the width of the model's output."""
    wrong = ((labels < 0) | (labels >= classes)) & (labels != ignored)
    if wrong.any():
        raise DataError(
            f"The label {labels[wrong].flat[0]} is out of range: the model has {classes} classes, so labels run from "
            f"0 to {classes - 1}. Renumber the labels, or widen the model's last layer."
        )
