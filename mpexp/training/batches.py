"""One epoch of batches, fixed in memory so that every model sees exactly the same ones."""

import itertools
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree
from scipy.sparse import issparse

from mpexp.data.dataset import check_arrays, check_finite
from mpexp.data.splits import is_stream
from mpexp.errors import DataError
from mpexp.keras_support import internals

Batch = tuple
"""`(x,)`, `(x, y)` or `(x, y, sample_weight)` of NumPy arrays, or dicts and tuples of them."""

MAX_STREAM_BYTES = 8 * 2**30
PARTS = ("x", "y", "sample_weight")
FORMS = "Give x, (x, y) or (x, y, sample_weight) of arrays, or a PyDataset, tf.data.Dataset or generator of batches."
MOST_UNCOUNTED = 4096
"""A source that does not know its length is taken to be endless if it goes on beyond this many batches."""
ON_THE_COMMAND_LINE = dict.fromkeys(("steps", "steps_per_epoch"), " (train.steps_per_epoch on the command line)")
PATIENCE = 10.0
"""A warning comes after such a source has been read for this many seconds."""


@dataclass(frozen=True)
class Epoch:
    batches: list[Batch]
    bare: bool = False
    """Whether `fit` would hand its step `x` itself, and not `(x,)`."""


def read_epoch(data: Any, batch_size: int, seed: int, steps: int | None = None, key: str = "steps_per_epoch") -> Epoch:
    """Keeps the given order, except that rows sorted by class are shuffled once. `key` names `steps` in messages."""
    if is_stream(data):
        return _read_stream(data, seed, steps, key)
    arrays = to_arrays(parts_of(data))
    named = by_name(arrays)
    check_arrays(named)
    rows = len(next(iter(named.values())))
    if len(arrays) > 1 and _is_grouped(tree.flatten(arrays[1])[0], batch_size):
        arrays = take_rows(arrays, np.random.default_rng(seed).permutation(rows))
    batches = [take_rows(arrays, slice(start, start + batch_size)) for start in range(0, rows, batch_size)[:steps]]
    return Epoch(batches, bare=len(arrays) == 1 and parts_of(data) is not data)


def parts_of(data: Any) -> Any:
    """Gives `x` and whatever follows it. A list of texts or of numbers is `x` alone."""
    if not isinstance(data, tuple | list | Mapping) and not hasattr(data, "shape"):
        raise DataError(f"The data is a {type(data).__name__} that mpexp cannot train on. {FORMS}")
    is_row = isinstance(data, list) and data and (np.isscalar(data[0]) or (len(data) > 3 and isinstance(data[0], list)))
    return data if isinstance(data, tuple | list) and not is_row else (data,)


def weigh_classes(batches: list[Batch], class_weight: Mapping[int, float] | None) -> list[Batch]:
    if class_weight is None:
        return batches
    if not isinstance(class_weight, Mapping):
        raise DataError(f"class_weight is a {type(class_weight).__name__}. Give a dict, as in {{0: 1.0, 1: 5.0}}.")
    if len(batches[0]) != 2 or not isinstance(batches[0][1], np.ndarray):
        raise DataError("class_weight needs one array of labels, and no sample_weight. Give (x, y), or leave it out.")
    return [(x, y, np.asarray(internals.sample_weights(y, class_weight), np.float32)) for x, y in batches]


def rows_of(batch: Batch) -> int:
    """Counts a batch's rows as Keras does when it averages the loss."""
    return len(next(array for array in tree.flatten(batch[0]) if array is not None))


def _read_stream(data: Any, seed: int, steps: int | None, key: str) -> Epoch:
    np.random.seed(seed)  # A PyDataset often augments from NumPy's global generator.
    batches: list[Batch] = []
    size, bare, deadline = 0, False, time.monotonic() + PATIENCE
    way_out = f"Say how many batches make an epoch, as in {key}=200{ON_THE_COMMAND_LINE.get(key, '')}."
    try:
        items, length = open_stream(data)
        if length == np.inf and steps is None:
            raise DataError(f"The dataset never ends. {way_out}")
        for item in itertools.islice(items, steps):
            # Keras wraps a PyDataset's array in a tuple, but not its dict.
            bare = not isinstance(item, tuple | list | (np.ndarray if hasattr(data, "num_batches") else tuple))
            batches.append(to_arrays(item if isinstance(item, tuple | list) else (item,), copy=True))
            size += _checked_size(batches[-1], len(batches) - 1)
            if size > MAX_STREAM_BYTES:
                raise DataError(
                    f"One epoch is over {MAX_STREAM_BYTES // 2**30} GiB, and mpexp holds it in memory so that both "
                    f"models see the same batches. An audit needs only a sample. {way_out}"
                )
            if length is None and steps is None:
                if len(batches) > MOST_UNCOUNTED:
                    raise DataError(f"The data has not ended after {MOST_UNCOUNTED:,} batches. {way_out}")
                if time.monotonic() > deadline:
                    warnings.warn(f"The data has not ended yet, and may be endless. {way_out}", stacklevel=2)
                    deadline = np.inf
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"Reading batch {len(batches)} raised {type(error).__name__}: {error}") from error
    if not batches:
        raise DataError("The dataset has no batches. Give at least one, and a generator that is not used up.")
    return Epoch(batches, bare)


def open_stream(data: Any) -> tuple[Iterable[Any], float | None]:
    """Gives the batches, and how many there are if the source knows."""
    length = length_of(data)
    if isinstance(data, keras.utils.PyDataset):
        return map(data.__getitem__, itertools.count() if length == np.inf else range(data.num_batches)), length
    return data.as_numpy_iterator() if hasattr(data, "as_numpy_iterator") else data, length


def length_of(stream: Any) -> float | None:
    """Counts the batches if the source knows, without opening it, which would shuffle it anew."""
    if isinstance(stream, keras.utils.PyDataset):
        return np.inf if stream.num_batches is None else stream.num_batches
    if hasattr(stream, "as_numpy_iterator"):
        count = int(stream.cardinality())
        return {-1: np.inf, -2: None}.get(count, count)
    try:
        return len(stream)
    except TypeError:
        return None


def _checked_size(batch: Batch, index: int) -> int:
    """Gives the batch's size in bytes, after checking that it is batched and finite."""
    if any(array.ndim == 0 for array in by_name(batch[:2]).values()):
        raise DataError("The dataset yields single examples. Batch it first, as in dataset.batch(32).")
    arrays = by_name(batch)
    for name, array in arrays.items():
        check_finite(f"Batch {index}: {name}", array)
    return sum(array.nbytes for array in arrays.values())


def to_arrays(parts: Any, copy: bool = False) -> Batch:
    def convert(part: Any) -> Any:
        if part is None:
            return None
        if hasattr(part, "iloc"):
            part = _from_pandas(part)
        if hasattr(part, "detach"):  # PyTorch hands NumPy no tensor on a GPU, with a gradient, or in bfloat16.
            part = (part.float() if part.is_floating_point() else part).detach().cpu().numpy()
        if issparse(part):
            part = part.toarray()
        if isinstance(part, Mapping):
            return {key: convert(value) for key, value in part.items()}
        # A list of lists or of numbers is one array. A list of arrays is several inputs.
        first = part[0] if isinstance(part, tuple | list) and part else 0
        if not isinstance(first, list) and (isinstance(first, dict | tuple) or np.ndim(first)):
            return tuple(convert(value) for value in part)
        try:
            array = np.array(part, copy=copy or None)
        except ValueError as error:
            raise DataError(f"The data is not rectangular ({error}). Pad its rows to one length.") from None
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False) if "float" in array.dtype.name else array

    arrays = [convert(part) for part in parts]
    while arrays and arrays[-1] is None:
        arrays.pop()
    if not 1 <= len(arrays) <= 3 or arrays[0] is None:
        raise DataError(f"The data has {len(arrays)} parts. {FORMS}")
    return tuple(arrays)


def _from_pandas(table: Any) -> np.ndarray:
    """Converts a pandas table to an array as `fit` does.

    A series is one column, and columns of several numeric types become floats.
    """
    array = table.to_numpy().reshape(len(table), -1) if len(table) else np.zeros(0)
    with suppress(ValueError, TypeError):
        if array.dtype == object and not all(isinstance(value, str) for value in array[0]):
            return table.to_numpy(np.float32, na_value=np.nan).reshape(array.shape)
    return array


def by_name(batch: Batch) -> dict[str, np.ndarray]:
    return {
        name + "".join(f"[{key!r}]" for key in path): array
        for name, part in zip(PARTS, batch, strict=False)
        for path, array in tree.flatten_with_path(part)
        if array is not None
    }


def with_text_as_tensors(batch: Batch) -> Batch:
    """Converts the batch's text to tensors, since Keras takes text from a PyDataset in no other form."""
    if not any(map(_is_text, tree.flatten(batch))):
        return batch
    return tree.map_structure(lambda a: keras.ops.convert_to_tensor(a, "string") if _is_text(a) else a, batch)


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSU"


def take_rows(arrays: Batch, rows: slice | np.ndarray) -> Batch:
    return tree.map_structure(lambda array: None if array is None else array[rows], arrays)


def _is_grouped(labels: np.ndarray | None, batch_size: int) -> bool:
    """Tells whether each label comes in one unbroken run, and runs fill much of a batch."""
    if labels is None or labels.dtype.kind not in "biuf":
        return False
    flat = labels.reshape(len(labels), -1)
    starts = flat[np.r_[True, (flat[1:] != flat[:-1]).any(axis=1)]]
    return 1 < len(starts) <= 4 * len(flat) / batch_size and len(np.unique(starts, axis=0)) == len(starts)
