"""What every data source returns, and the refusal of data that is wrong in any precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpexp.data.workers import send_with_its_code
from mpexp.errors import DataError, NotFiniteError
from mpexp.observations import Unexamined
from mpexp.settings import require_integer


@dataclass(frozen=True)
class Dataset:
    train: Any
    """`x`, `(x, y)` or `(x, y, sample_weight)` of arrays or tables, or any source of such batches that `fit` takes."""
    validation: Any = None
    """Held-out data in the same form."""
    classes: int | None = None
    """The number of classes, which sizes a built-in model's head. None for regression or when unknown."""
    score: Callable[[Any], dict[str, float]] | None = None
    """Scores a trained model where `evaluate` cannot, as in `val_accuracy` over a cloud's points."""
    augment: Callable[[Any, Any], Any] | None = None
    """Maps a training batch's `x` and a seeded `np.random.Generator` to the `x` that both models train on."""
    steps_per_epoch: int | None = None
    """This and the next two are `fit`'s own."""
    validation_steps: int | None = None
    class_weight: dict[int, float] | None = None
    unused: Mapping[str, str] = field(default_factory=dict)
    """The dataset's options that had no effect on this data, each with the reason."""
    unexamined: tuple[Unexamined, ...] = ()
    """What was left out of it, which the verdict names."""

    def __post_init__(self) -> None:
        for key in ("steps_per_epoch", "validation_steps"):
            if getattr(self, key) is not None:
                require_integer(key, getattr(self, key), 1)
        send_with_its_code(self.train)
        send_with_its_code(self.validation)


def check_arrays(arrays: dict[str, np.ndarray]) -> None:
    """Requires the arrays to have the same number of rows, at least one, and finite values."""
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
        raise NotFiniteError(
            f"{name} has {bad.sum():,} NaN or infinite values, the first in row {np.argwhere(bad)[0][0]}. "
            "No precision can train on them: drop those rows or fill them in."
        )


def check_labels(labels: np.ndarray, classes: int, ignored: int | None = None) -> None:
    """Checks integer class labels against the width of the model's output."""
    wrong = ((labels < 0) | (labels >= classes)) & (labels != ignored)
    if wrong.any():
        raise DataError(
            f"The label {labels[wrong].flat[0]} is out of range: the model has {classes} classes, so labels run from "
            f"0 to {classes - 1}. Renumber the labels, or widen the model's last layer."
        )
