"""The forms in which people hand over training data together with its validation data."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras

from mpexp.data.dataset import Dataset
from mpexp.errors import DataError

KEYS = {"train", "validation", "steps_per_epoch", "validation_steps", "class_weight"}


def as_dataset(data: Any, **options: Any) -> Dataset:
    """Takes what `fit` does, `(train, validation)`, or a dict with `train` and other `KEYS`.

    The `options` are further keys, where they are not None.
    """
    if isinstance(data, dict) and "train" in data and set(data) <= KEYS:
        parts = data
    elif isinstance(data, tuple | list) and len(data) == 2 and _are_two_datasets(*data):
        parts = {"train": data[0], "validation": data[1]}
    else:
        parts = {"train": data}
    given = {key: value for key, value in options.items() if value is not None}
    for key in given:
        if parts.get(key) is not None:
            raise DataError(f"{key} is given twice: in the data, and as an argument. Leave one out.")
    return Dataset(**parts | given)


def is_stream(data: Any) -> bool:
    """Tells whether the data comes in batches already."""
    in_rows = isinstance(data, tuple | list | Mapping | str | bytes) or hasattr(data, "shape")
    return isinstance(data, keras.utils.PyDataset) or (isinstance(data, Iterable) and not in_rows)


def _are_two_datasets(first: Any, second: Any) -> bool:
    """Two pairs of arrays of one length are several inputs and several outputs."""
    if is_stream(first):
        return is_stream(second) or second is None or isinstance(second, tuple)
    if not (isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second) > 1):
        return False
    lengths = [{getattr(leaf, "shape", ())[:1] for leaf in keras.tree.flatten(part)} for part in (first, second)]
    return len(lengths[0]) == len(lengths[1]) == 1 and lengths[0] != lengths[1]
