"""What every data source returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Dataset:
    train: Any
    """`(x, y)` or `(x, y, sample_weight)` of arrays, dicts or tuples, a `PyDataset` or a `tf.data.Dataset`."""
    validation: Any = None
    """Held-out data in the same form."""
    classes: int | None = None
    """The number of classes, which sizes a built-in model's head. None for regression or when unknown."""
    score: Callable[[Any], dict[str, float]] | None = None
    """Scores a trained model where `evaluate` cannot, as in `val_accuracy` over a cloud's points."""
    augment: Callable[[Any, Any], Any] | None = None
    """Maps a training batch's `x` and a seeded `np.random.Generator` to the `x` that both models train on."""
