"""The primitives that some code ran, with the values that passed between them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mpexp.formats.floats import format_of, is_narrow

Arrays = list[np.ndarray]
DRAW = "a random draw"
DRAW_ROUNDOFFS = 4
"""A half-precision draw lies on a grid, and is then scaled, which leaves it this close to float32's."""


@dataclass(frozen=True)
class Site:
    """Where an operation ran."""

    source: str | None = None
    """`file:line`. An operation of a backward pass has that of the forward one."""
    layer: str | None = None
    """The path of the innermost layer around it."""
    backward: bool = False
    caller: str | None = None
    """The user's outermost line, such as the one in a `train_step`."""
    stack: int = field(default=0, compare=False)
    """It is the same for operations that the same chain of calls runs, as the rounds of a loop are."""


@dataclass(frozen=True)
class Operation:
    """One primitive. Its inputs and outputs are places in the trace's `values`."""

    name: str
    """It is in lower case, without underscores."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    wide: Callable[[Arrays], Arrays]
    """Computes it in float32, from operands whose floats are float32."""
    site: Site = Site()
    is_constant: bool = False
    """Whether it stands for the rounding of a value that the operation of this name was handed."""


@dataclass(frozen=True)
class Trace:
    values: Arrays
    """Each has the dtype in which it was held."""
    operations: list[Operation]
    results: tuple[int, ...]
    names: Mapping[int, str] = field(default_factory=dict)
    """What some of the values that no operation made are, such as "its input"."""

    def leading_to_results(self) -> "Trace":
        needed, kept = set(self.results), []
        for operation in reversed(self.operations):
            if needed.intersection(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        return replace(self, operations=kept[::-1])

    def with_constants(self, reference: "Trace") -> "Trace":
        """Adds an operation for the rounding of each value that came ready-made, such as an epsilon or a draw.

        Only the float32 `reference` still knows such a value. It is the operand in the same place there.
        """
        exact: dict[tuple, Arrays] = defaultdict(list)
        for _, place, number in reference._operands():
            exact[place].append(reference.values[number])
        made = {number for operation in self.operations for number in operation.outputs}
        counts: Counter[tuple] = Counter()
        constants: dict[int, list[Operation]] = defaultdict(list)
        for index, place, number in self._operands():
            turn = counts[place]
            counts[place] += 1
            if number in made or not is_narrow(self.values[number].dtype):
                continue
            options = [*exact[place][turn : turn + 1], *exact[place]]
            original = next((one for one in options if self._is_rounded_from(number, one)), None)
            if original is not None:
                reader = self.operations[index]
                constants[index].append(Operation(reader.name, (), (number,), _giving(original), reader.site, True))
                made.add(number)
        joined = [one for index, operation in enumerate(self.operations) for one in (*constants[index], operation)]
        return replace(self, operations=joined)

    def _operands(self) -> Iterator[tuple[int, tuple, int]]:
        for index, operation in enumerate(self.operations):
            for position, number in enumerate(operation.inputs):
                site = operation.site
                yield index, (site.source, site.backward, operation.name, position, self.values[number].shape), number

    def _is_rounded_from(self, number: int, original: np.ndarray) -> bool:
        if original.dtype.kind not in "fiu":
            return False
        value = self.values[number]
        format_, found = format_of(value.dtype.name), value.astype(np.float64)
        if self.names.get(number) != DRAW:
            return np.array_equal(format_.round(original), found)
        allowed = DRAW_ROUNDOFFS * format_.roundoff * np.abs(original).max(initial=0)
        return bool((np.abs(found - original) <= allowed).all())


def _giving(value: np.ndarray) -> Callable[[Arrays], Arrays]:
    return lambda _: [value.astype(np.float32)]
