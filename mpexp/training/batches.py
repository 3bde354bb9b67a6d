"""One epoch of batches, fixed in memory so that every model sees exactly the same ones."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from mpexp.data.dataset import check_arrays, check_finite
from mpexp.errors import DataError

Batch = tuple
"""`(x,)`, `(x, y)` or `(x, y, sample_weight)` of NumPy arrays, or dicts and tuples of them."""

MAX_STREAM_BYTES = 8 * 2**30
PARTS = ("x", "y", "sample_weight")
FORMS = "Give (x, y) or (x, y, sample_weight) of arrays, a keras.utils.PyDataset or a tf.data.Dataset."


class Schedule(keras.utils.PyDataset):
    """`steps` batches as one Keras epoch, since each further epoch would cost a new iterator."""

    def __init__(
        self, batches: list[Batch], steps: int, seed: int = 0, augment: Callable[[Any, Any], Any] | None = None
    ) -> None:
        super().__init__()
        self.batches, self.steps, self.seed, self.augment = batches, steps, seed, augment
        self._has_text = any(map(_is_text, tree.flatten(batches[0])))

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch:
        batch = self.batches[step % len(self.batches)]
        if self._has_text:  # From a PyDataset, Keras takes text only as a tensor.
            batch = tree.map_structure(lambda a: keras.ops.convert_to_tensor(a, "string") if _is_text(a) else a, batch)
        x, *rest = batch
        return (self.augment(x, np.random.default_rng([self.seed, step])) if self.augment else x, *rest)

    def first(self, steps: int) -> "Schedule":
        return Schedule(self.batches, steps, self.seed, self.augment)


def make_batches(data: Any, batch_size: int, seed: int) -> list[Batch]:
    """Keeps the given order, except that rows sorted by class are shuffled once."""
    if isinstance(data, keras.utils.PyDataset) or hasattr(data, "as_numpy_iterator"):
        return _read_stream(data, seed)
    if not isinstance(data, tuple | list) or not 1 <= len(data) <= 3:
        raise DataError(f"The data is a {type(data).__name__} that mpexp cannot train on. {FORMS}")
    arrays = _to_arrays(data)
    named = _named(arrays)
    check_arrays(named)
    rows = len(next(iter(named.values())))
    if len(arrays) > 1 and _is_grouped(tree.flatten(arrays[1])[0], batch_size):
        arrays = _take(arrays, np.random.default_rng(seed).permutation(rows))
    return [_take(arrays, slice(start, start + batch_size)) for start in range(0, rows, batch_size)]


def rows_of(batch: Batch) -> int:
    """As Keras counts them when it averages the loss."""
    return len(next(array for array in tree.flatten(batch[0]) if array is not None))


def _read_stream(data: Any, seed: int) -> list[Batch]:
    np.random.seed(seed)  # A PyDataset often augments from NumPy's global generator.
    batches: list[Batch] = []
    size = 0
    try:
        for item in _iterate(data):
            batch = _to_arrays(item if isinstance(item, tuple | list) else (item,), copy=True)
            for name, array in _named(batch).items():
                check_finite(f"Batch {len(batches)}: {name}", array)
                size += array.nbytes
            if any(array.ndim == 0 for array in _named(batch[:2]).values()):
                raise DataError("The dataset yields single examples. Batch it first, as in dataset.batch(32).")
            if size > MAX_STREAM_BYTES:
                raise DataError(
                    f"One epoch is over {MAX_STREAM_BYTES // 2**30} GiB, and mpexp holds it in memory so that both "
                    "models see the same batches. An audit needs only a sample, as in dataset.take(200)."
                )
            batches.append(batch)
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"Reading batch {len(batches)} raised {type(error).__name__}: {error}") from error
    if not batches:
        raise DataError("The dataset has no batches. Give at least one.")
    return batches


def _iterate(data: Any) -> Iterator[Any]:
    is_python = isinstance(data, keras.utils.PyDataset)
    count = data.num_batches if is_python else int(data.cardinality())
    if count in (None, -1):
        raise DataError("The dataset never ends. Give one epoch of it, as in dataset.take(200).")
    return (data[index] for index in range(count)) if is_python else data.as_numpy_iterator()


def _to_arrays(parts: Any, copy: bool = False) -> Batch:
    def convert(part: Any) -> Any:
        if part is None:
            return None
        if isinstance(part, dict):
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
            return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    arrays = [convert(part) for part in parts]
    while arrays and arrays[-1] is None:
        arrays.pop()
    if not 1 <= len(arrays) <= 3 or arrays[0] is None:
        raise DataError(f"The data has {len(arrays)} parts. {FORMS}")
    return tuple(arrays)


def _named(batch: Batch) -> dict[str, np.ndarray]:
    return {
        name + "".join(f"[{key!r}]" for key in path): array
        for name, part in zip(PARTS, batch, strict=False)
        for path, array in tree.flatten_with_path(part)
        if array is not None
    }


def _is_text(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype.kind in "OSU"


def _take(arrays: Batch, rows: slice | np.ndarray) -> Batch:
    return tree.map_structure(lambda array: None if array is None else array[rows], arrays)


def _is_grouped(labels: np.ndarray | None, batch_size: int) -> bool:
    """Whether each label comes in one unbroken run, and runs fill much of a batch."""
    if labels is None or labels.dtype.kind not in "biuf":
        return False
    flat = labels.reshape(len(labels), -1)
    starts = flat[np.r_[True, (flat[1:] != flat[:-1]).any(axis=1)]]
    return 1 < len(starts) <= 4 * len(flat) / batch_size and len(np.unique(starts, axis=0)) == len(starts)
