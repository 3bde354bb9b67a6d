"""A bounded sample of a training's data, on which its trained weights are scanned."""

from typing import Any

import numpy as np

from mpexp.training.batches import Batch, by_name, rows_of, take_rows, to_arrays

BATCHES = 16
"""The most that are taken of the training data, and again of the validation data."""
SEARCHED_BYTES = 2**30
"""In a larger array, the largest values are looked for in evenly spaced rows of about this size."""


def sample_rows(arrays: Batch, batch_size: int, batches: int = BATCHES) -> Batch:
    """Picks evenly spaced rows, and one batch of those with the largest inputs, since these overflow first."""
    rows, most = rows_of(arrays), batches * batch_size
    if rows <= most:
        return to_arrays(arrays)
    largest = np.argsort(_magnitudes(arrays[0], rows), kind="stable")[-batch_size:]
    others = np.setdiff1d(np.arange(rows), largest)
    spaced = others[np.linspace(0, len(others) - 1, most - batch_size).astype(int)]
    return to_arrays(take_rows(arrays, np.union1d(largest, spaced)))


def _magnitudes(x: Any, rows: int) -> np.ndarray:
    """Gives each row's largest value in any input."""
    magnitudes = np.zeros(rows)
    for array in by_name((x,)).values():
        if array.dtype.kind in "fiu" and array.size:
            searched = slice(None, None, max(array.nbytes // SEARCHED_BYTES, 1))
            axes = tuple(range(1, array.ndim))
            highest, lowest = array[searched].max(axes), array[searched].min(axes)
            # As floats, because the lowest integer has no negative.
            sizes = np.maximum(np.asarray(highest, float), -np.asarray(lowest, float))
            magnitudes[searched] = np.maximum(magnitudes[searched], sizes)
    return magnitudes
