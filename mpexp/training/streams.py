"""The user's data as the arguments of a plain `fit`, of which no more than one batch is read ahead."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from mpexp.data.dataset import Dataset, check_arrays
from mpexp.errors import DataError
from mpexp.settings import Training
from mpexp.training.batches import (
    ON_THE_COMMAND_LINE,
    PARTS,
    Batch,
    by_name,
    is_stream,
    open_stream,
    parts_of,
    read_epoch,
    rows_of,
    take_rows,
    to_arrays,
)

Augment = Callable[[Any, Any], Any]
HASHED_BYTES = 2**26
"""Of a larger array, evenly spaced rows of about this size are hashed."""


@dataclass(frozen=True)
class Stream:
    data: Any
    """A source of batches, or a tuple of arrays."""
    first: Batch
    known: Batch
    """All the rows if they are in memory, else the first batch."""
    length: int | None
    """The batches of an epoch, if known."""
    steps: int | None
    """What `fit` must be told of it."""
    bare: bool = False
    """Whether `fit` would hand its step `x` itself, and not `(x,)`."""

    @property
    def can_shuffle(self) -> bool:
        """Whether Keras can."""
        return not is_stream(self.data) or getattr(self.data, "num_batches", None) is not None

    def arguments(self, batch_size: int) -> dict[str, Any]:
        """Of `fit` or `evaluate`."""
        if is_stream(self.data):
            return {"x": self.data}
        return {**dict(zip(PARTS, self.data, strict=False)), "batch_size": batch_size}

    def require_divisible(self, batch_size: int, parts: int) -> None:
        """By rows, into so many equal parts, as far as is known."""
        sizes = {len(array) for array in by_name(self.first).values()}
        if len(sizes) > 1:
            raise DataError(
                f"train.distribute splits a batch by rows, but its arrays have {sorted(sizes)} rows, as the tables of "
                "a point cloud do. Leave it out."
            )
        for rows in sizes | ({rows_of(self.known) % batch_size} if not is_stream(self.data) else set()):
            if rows % parts:
                raise DataError(
                    f"train.distribute cannot share a batch of {rows} rows evenly between {parts} devices. Make "
                    f"train.batch_size and the number of rows multiples of {parts}."
                )


def open_streams(dataset: Dataset, training: Training, shuffle: bool) -> tuple[Stream, Stream | None]:
    """For training and for validation."""
    steps = training.steps_per_epoch or dataset.steps_per_epoch
    if is_stream(dataset.train):
        train = _of_batches(dataset.train, training, steps, "steps_per_epoch", dataset.augment)
    else:
        train = _of_rows(dataset.train, training, steps, shuffle, dataset.augment)
    if dataset.validation is None:
        return train, None
    if is_stream(dataset.validation):
        return train, _of_batches(dataset.validation, training, dataset.validation_steps, "validation_steps")
    return train, _of_rows(dataset.validation, training, dataset.validation_steps)


def fingerprint(data: Any, read: list[Batch]) -> str:
    """Of the arrays, or of the batches that were `read` from a stream."""
    digest = hashlib.sha256()
    for array in keras.tree.flatten(read if is_stream(data) else _arrays(data)):
        if array is not None:
            rows = np.atleast_1d(array)[:: max(array.nbytes // HASHED_BYTES, 1)]
            digest.update(repr(array.shape).encode())
            digest.update(ascii(rows.tolist()).encode() if rows.dtype == object else rows.tobytes())
    return digest.hexdigest()[:16]


def _of_batches(data: Any, training: Training, steps: int | None, key: str, augment: Augment | None = None) -> Stream:
    length, once, peeked = open_stream(data)[1], isinstance(data, Iterator), data
    way_out = f"Say how many batches make an epoch, as in {key}=200{ON_THE_COMMAND_LINE.get(key, '')}."
    if steps is None and (length == math.inf or (augment and length is None)):
        raise DataError(f"The dataset has no known end. {way_out}")
    if steps is None and once:
        raise DataError(
            "A generator can be read only once. Return a PyDataset or a tf.data.Dataset, or let it go on without end. "
            + way_out
        )
    if once:
        peeked, rest = itertools.tee(data)
        data = (batch for batch in rest)  # Keras takes no other kind of iterator.
    first = read_epoch(peeked, training.batch_size, training.seed, 1, key).batches[0]
    length = steps or (None if length is None else int(length))
    if augment:
        data, steps = _augmented(data, once, augment, training.seed), length
    return Stream(data, first, first, length, steps)


def _augmented(data: Any, once: bool, augment: Augment, seed: int) -> Iterator[Batch]:
    passes = (open_stream(data)[0] for _ in ([0] if once else itertools.count()))
    for step, (x, *rest) in enumerate(itertools.chain.from_iterable(passes)):
        yield (augment(x, np.random.default_rng([seed, step])), *rest)


def _on_disk(data: Any) -> bool:
    return any(isinstance(leaf, np.memmap) for leaf in keras.tree.flatten(data))


def _arrays(data: Any) -> Batch:
    return tuple(parts_of(data)) if _on_disk(data) else to_arrays(parts_of(data))


def _of_rows(
    data: Any, training: Training, steps: int | None, shuffle: bool | None = None, augment: Augment | None = None
) -> Stream:
    """`shuffle` is None for validation."""
    arrays, on_disk = _arrays(data), _on_disk(data)
    first = to_arrays(take_rows(arrays, slice(training.batch_size)))
    known = first if on_disk else arrays
    check_arrays(by_name(known))
    rows = Rows(arrays, training, shuffle, augment)
    # Keras would copy arrays into memory, and cut short each epoch that reaches their end.
    if shuffle is not None and (on_disk or augment or steps):
        return Stream(rows, first, known, steps or rows.per_pass, steps or rows.per_pass)
    return Stream(rows if on_disk else tuple(parts_of(data)), first, known, rows.per_pass, steps, len(arrays) == 1)


class Rows(keras.utils.PyDataset):
    """Batches of arrays: one pass if `shuffle` is None, else without end. A batch depends on its number alone."""

    def __init__(self, arrays: Batch, training: Training, shuffle: bool | None, augment: Augment | None) -> None:
        super().__init__()
        self._arrays, self._training, self._shuffle, self._augment = arrays, training, shuffle, augment
        self._order = -1, np.zeros(0, int)
        self.per_pass = math.ceil(rows_of(arrays) / training.batch_size)

    @property
    def num_batches(self) -> int | None:
        return self.per_pass if self._shuffle is None else None

    def __getitem__(self, step: int) -> Batch:
        (number, index), seed, size = divmod(step, self.per_pass), self._training.seed, self._training.batch_size
        rows: Any = slice(index * size, (index + 1) * size)
        if self._shuffle:
            if self._order[0] != number:
                self._order = number, np.random.default_rng([seed, number, 1]).permutation(rows_of(self._arrays))
            rows = self._order[1][rows]
        x, *rest = to_arrays(take_rows(self._arrays, rows))
        return (self._augment(x, np.random.default_rng([seed, step])) if self._augment else x, *rest)
