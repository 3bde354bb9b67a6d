"""Collects the primitives that a backend sees into a `Trace`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mpexp.engine.causes.trace import DRAW, Arrays, Operation, Site, Trace
from mpexp.parts.sources import Line, stack_lines, telling_line, user_line

MOST_OPERATIONS = 10_000
LABELS: list[str] = []
"""The labels around the code that is running, for a backend that runs each primitive at once."""


class Seen(NamedTuple):
    """One tensor."""

    key: Hashable
    """It tells the tensor from every other that is alive."""
    array: np.ndarray
    tensor: Any = None
    """It is held, so that no other takes its key."""


@contextmanager
def labelled(label: str) -> Iterator[None]:
    LABELS.append(label)
    try:
        yield
    finally:
        LABELS.pop()


class Recorder:
    def __init__(self, names: dict[Hashable, str]) -> None:
        """`names` says what some tensors are, by their keys. Make it where the traced code is called."""
        self._callers = set(stack_lines())
        self._names_by_key, self._names = names, dict[int, str]()
        self._values: Arrays = []
        self._operations: list[Operation] = []
        self._known: dict[Hashable, tuple[int, Any]] = {}

    @property
    def is_full(self) -> bool:
        return len(self._operations) >= MOST_OPERATIONS

    def site(self, lines: list[Line], labels: Sequence[str], backward: bool = False) -> Site:
        """`lines` is the stack of an operation, innermost first."""
        own = [line for line in lines if line not in self._callers]
        layer = next((label for label in reversed(labels) if label != DRAW), None)
        return Site(telling_line(own), layer, backward, user_line(own[::-1]), hash(tuple(own)))

    def add(
        self, name: str, inputs: list[Seen], outputs: list[Seen], wide: Callable[[Arrays], Arrays], site: Site
    ) -> None:
        operands = tuple(map(self._number, inputs))
        results = tuple(self._known_as(seen, self._new(seen.array)) for seen in outputs)
        if results:
            self._operations.append(Operation(name, operands, results, wide, site))

    def add_draw(self, outputs: list[Seen]) -> None:
        """A random draw cannot be computed again, so its results count as given."""
        for seen in outputs:
            self._names_by_key[seen.key] = DRAW
            self._known_as(seen, self._new(seen.array, DRAW))

    def add_copy(self, original: Seen, copy: Seen) -> None:
        self._known_as(copy, self._known_as(original, self._number(original)))

    def latest(self, key: Hashable) -> Seen | None:
        return Seen(key, self._values[self._known[key][0]], self._known[key][1]) if key in self._known else None

    def finish(self, results: list[Seen]) -> Trace:
        if self.is_full:
            raise OverflowError(f"It runs over {MOST_OPERATIONS:,} operations.")
        return Trace(self._values, self._operations, tuple(map(self._number, results)), self._names)

    def _number(self, seen: Seen) -> int:
        """A tensor that was changed unseen counts as a new one."""
        if seen.key in self._known:
            number = self._known[seen.key][0]
            held = self._values[number]
            if held is seen.array or (held.shape == seen.array.shape and held.tobytes() == seen.array.tobytes()):
                return number
        return self._new(seen.array, self._names_by_key.get(seen.key))

    def _new(self, array: np.ndarray, name: str | None = None) -> int:
        self._values.append(array)
        if name:
            self._names[len(self._values) - 1] = name
        return len(self._values) - 1

    def _known_as(self, seen: Seen, number: int) -> int:
        self._known[seen.key] = number, seen.tensor
        return number
