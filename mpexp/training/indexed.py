"""Batches that depend on their step alone, so that a training can begin at any step without reading the earlier."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from mpexp.training.batches import Batch, with_text_as_tensors

Augment = Callable[[Any, Any], Any]
Read = Callable[[Any], Batch]
"""Gives the batch of some units, which are chosen by a slice or by an array of their numbers."""


class IndexedBatches(keras.utils.PyDataset):
    """One epoch at a time, of passes over `units` in batches of `size`. A unit is a row, or a ready batch.

    With `steps`, an epoch has so many batches, and the next one goes on in the same pass.
    """

    def __init__(
        self,
        read: Read,
        units: int,
        size: int,
        seed: int,
        *,
        shuffle: bool = False,
        steps: int | None = None,
        augment: Augment | None = None,
    ) -> None:
        super().__init__()
        self._read, self._units, self._size, self._seed = read, units, size, seed
        self._shuffle, self._augment = shuffle, augment
        self._per_pass = math.ceil(units / size)
        self.per_epoch = self._per_pass if steps is None else steps
        self._order = -1, np.zeros(0, int)
        self.begin(0)

    def begin(self, epoch: int, first_batch: int = 0) -> None:
        """Makes this hold the batches of `epoch`, from `first_batch` on."""
        self._steps = range(epoch * self.per_epoch + first_batch, (epoch + 1) * self.per_epoch)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Batch:
        step = self._steps.start + index
        number, place = divmod(step, self._per_pass)
        chosen: Any = slice(place * self._size, (place + 1) * self._size)
        if self._shuffle:
            chosen = self._order_of(number)[chosen]
        x, *rest = self._read(chosen)
        if self._augment:
            x = self._augment(x, np.random.default_rng([self._seed, step]))
        return with_text_as_tensors((x, *rest))

    def _order_of(self, number: int) -> np.ndarray:
        if self._order[0] != number:
            self._order = number, np.random.default_rng([self._seed, number, 1]).permutation(self._units)
        return self._order[1]


class Schedule(IndexedBatches):
    """`steps` of some ready batches, in turn, as one Keras epoch. Each further epoch would cost a new iterator."""

    def __init__(self, batches: list[Batch], steps: int, seed: int = 0, augment: Augment | None = None) -> None:
        super().__init__(lambda chosen: batches[chosen.start], len(batches), 1, seed, steps=steps, augment=augment)
        self.batches, self.seed = batches, seed

    def first(self, steps: int) -> "Schedule":
        return Schedule(self.batches, steps, self.seed, self._augment)
