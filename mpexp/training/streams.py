"""The user's data as the arguments of a plain `fit`, of which no more than one batch is read ahead."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from mpexp.data.dataset import Dataset, check_arrays
from mpexp.data.splits import is_stream
from mpexp.errors import DataError
from mpexp.settings import Training
from mpexp.training.batches import (
    ON_THE_COMMAND_LINE,
    PARTS,
    Batch,
    by_name,
    open_stream,
    parts_of,
    read_epoch,
    rows_of,
    take_rows,
    to_arrays,
)
from mpexp.training.indexed import Augment, IndexedBatches, Schedule
from mpexp.training.sample import BATCHES as SAMPLED_BATCHES
from mpexp.training.sample import sample_rows

HASHED_BYTES = 2**26
"""Only evenly spaced rows of a larger array are hashed, about this many bytes of them."""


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
    """The number of steps in an epoch, where `fit` must be told it."""
    sample: Callable[[], Any]
    """Gives data for a scan: a sample of the rows, or a source from whose start the scan takes one."""
    repeats: bool = False
    """Whether it is known to give the same batches however much of it was read before."""
    as_given: tuple | None = None
    """The user's arrays, if `fit` could take those just as well."""

    @property
    def can_shuffle(self) -> bool:
        """Tells whether Keras can shuffle the data, and is left to do so."""
        if isinstance(self.data, IndexedBatches):
            return False
        return not is_stream(self.data) or getattr(self.data, "num_batches", None) is not None

    def arguments(self, batch_size: int) -> dict[str, Any]:
        """Gives the arguments that hand the data to `fit` or `evaluate`."""
        if is_stream(self.data):
            return {"x": self.data}
        return {**dict(zip(PARTS, self.data, strict=False)), "batch_size": batch_size}

    def require_divisible(self, batch_size: int, parts: int) -> None:
        """Refuses batches whose rows cannot be split into `parts` equal parts, as far as their sizes are known."""
        sizes = {len(array) for array in by_name(self.first).values()}
        if len(sizes) > 1:
            raise DataError(
                f"train.distribute splits a batch by rows, but its arrays have {sorted(sizes)} rows, as the tables of "
                "a point cloud do. Leave it out."
            )
        for rows in sizes | ({rows_of(self.known) % batch_size} if self.as_given else set()):
            if rows % parts:
                raise DataError(
                    f"train.distribute cannot share a batch of {rows} rows evenly between {parts} devices. Make "
                    f"train.batch_size and the number of rows multiples of {parts}."
                )


def open_streams(dataset: Dataset, training: Training, shuffle: bool) -> tuple[Stream, Stream | None]:
    """Opens the data for training and, if there is any, for validation."""
    steps = training.steps_per_epoch or dataset.steps_per_epoch
    if _is_fixed(dataset.train):
        train = _of_fixed_batches(dataset.train, training, steps, shuffle, dataset.augment)
    elif is_stream(dataset.train):
        train = _of_batches(dataset.train, training, steps, "steps_per_epoch", dataset.augment)
    else:
        train = _of_rows(dataset.train, training, steps, shuffle, dataset.augment)
    if dataset.validation is None:
        return train, None
    if is_stream(dataset.validation):
        return train, _of_batches(dataset.validation, training, dataset.validation_steps, "validation_steps")
    return train, _of_rows(dataset.validation, training, dataset.validation_steps)


def fingerprint(data: Any, read: list[Batch]) -> str:
    """Gives a digest of the arrays, or of the batches that were `read` from a stream."""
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
    source, seen = data, list[Batch]()
    if once:
        peeked, rest = itertools.tee(data)
        source = data = _remembering(rest, seen)
    first = read_epoch(peeked, training.batch_size, training.seed, 1, key).batches[0]
    length = steps or (None if length is None else int(length))
    if augment:
        data, steps = _augmented(data, once, augment, training.seed), length
    sample = partial(_first_batches, source, seen) if once else lambda: source
    return Stream(data, first, first, length, steps, sample, _is_fixed(source))


def _first_batches(batches: Iterator[Any], seen: list[Batch]) -> Schedule:
    """Reads on where the training read too few, so that the sample does not depend on where it was resumed."""
    for _ in itertools.islice(batches, SAMPLED_BATCHES - len(seen)):
        pass
    return Schedule(seen, len(seen))


def _remembering(batches: Iterator[Any], seen: list[Batch]) -> Iterator[Any]:
    """Yields the batches and keeps the first of them as a sample, since they cannot be read again.

    It is a generator because Keras takes no other kind of iterator.
    """
    for batch in batches:
        if len(seen) < SAMPLED_BATCHES:
            seen.append(to_arrays(batch if isinstance(batch, tuple | list) else (batch,), copy=True))
        yield batch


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
    """`shuffle` is None for validation, where Keras can batch arrays itself unless it would copy them into memory."""
    arrays, on_disk, size = _arrays(data), _on_disk(data), training.batch_size

    def read(rows: Any) -> Batch:
        batch = take_rows(arrays, rows)
        return to_arrays(batch) if on_disk else batch

    first = read(slice(size))
    known = first if on_disk else arrays
    check_arrays(by_name(known))
    batches = IndexedBatches(
        read, rows_of(arrays), size, training.seed, shuffle=bool(shuffle), steps=steps, augment=augment
    )
    given = None if on_disk or augment or steps else tuple(parts_of(data))
    source = given if given and shuffle is None else batches
    return Stream(source, first, known, batches.per_epoch, None, lambda: sample_rows(arrays, size), True, given)


def _of_fixed_batches(
    data: Any, training: Training, steps: int | None, shuffle: bool, augment: Augment | None
) -> Stream:
    numbers = np.arange(len(data))

    def read(chosen: Any) -> Batch:
        return data[int(numbers[chosen][0])]

    batches = IndexedBatches(read, len(data), 1, training.seed, shuffle=shuffle, steps=steps, augment=augment)
    return Stream(batches, data[0], data[0], batches.per_epoch, None, lambda: data, True)


def _is_fixed(data: Any) -> bool:
    return getattr(data, "depends_on_index_alone", False)
