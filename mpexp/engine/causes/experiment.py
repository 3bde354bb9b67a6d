"""Finds the first operation whose own rounding explains an error, and the later one that magnifies it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpexp.engine.causes.rerun import Rerunner, Values
from mpexp.engine.causes.trace import Arrays, Operation, Site, Trace
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.formats.closeness import relative_error, widen
from mpexp.formats.floats import is_narrow

NEIGHBOURS = 8
"""Where many roundings add up, so many on either side of the one that tips the sum are tried alone."""
MOST_MAGNIFIERS = 4
SAMPLE = 64
SUMS = ("add", "sub", "subtract", "addn", "biasadd")
COPIES = ("cast", "identity", "detach", "alias", "stopgradient", "liftfresh")


@dataclass(frozen=True)
class Rounding:
    """One operation's own error."""

    operation: Operation
    name: str
    """A cast that ends a computation on the same line has the name of that."""
    operands: Arrays
    exact: np.ndarray
    found: np.ndarray
    dtype: str
    given: str | None = None
    """What it rounds, if that came from outside the trace."""
    repeats: int = 1


@dataclass(frozen=True)
class Magnifier:
    """The operation at which a small error becomes large. Each list holds its operands, and then its result."""

    operation: Operation
    exact: Arrays
    found: Arrays


@dataclass(frozen=True)
class Cause:
    rounding: Rounding
    underflows: bool
    magnifier: Magnifier | None
    site: Site
    """The rounding's site, unless that is not the user's, or several lines feed one cancellation."""


class Experiment:
    """Only the operations that a trial names round. All others compute in float32."""

    def __init__(
        self, trace: Trace, error_of: Callable[[Arrays], float] | None = None, ideal_kernels: bool = False
    ) -> None:
        """`error_of` measures the trace's results. Without it, they are held against those with no rounding."""
        self._trace = trace.leading_to_results()
        self._rerunner = Rerunner(self._trace, ideal_kernels)
        self._error_of = error_of or self._against_no_rounding
        self._producers = {number: one for one in self._trace.operations for number in one.outputs}

    @cached_property
    def failure(self) -> float:
        return self._error(self._rerunner.roundings)

    def cause(self, observed: float) -> Cause | None:
        """Gives None if the trace does not show the `observed` error, or if no one operation explains it."""
        if not self.failure >= observed / FLOOR_FACTOR or self._explains(()):
            return None
        context, group = self._first_that_explains()
        if not group:
            return None
        tipping = bisect_left(range(1, len(group)), True, key=lambda count: self._explains([*context, *group[:count]]))
        is_single = len(group) == 1 or self._explains([*context, group[tipping]])
        origin = [group[tipping]] if is_single else group
        exact, found = self._rerunner.run(set(context)), self._rerunner.run({*context, *origin})
        error = self._error_in(found)
        tiny = self._error_in(self._rerunner.run(set(context), only_tiny=set(origin)))
        rounding = self._rounding(self._trace.operations[group[tipping]], found, len(origin))
        magnifier = self._magnifier({*context, *origin}, exact, found, error)
        return Cause(rounding, not tiny < error / 2, magnifier, self._site_at_fault(rounding, magnifier))

    def last_rounding(self) -> Rounding | None:
        """Gives the last operation that computes the results, and does not merely move them, with their rounding."""
        exact, dtype = self._rerunner.run(()), self._trace.values[self._trace.results[0]].dtype
        for operation in reversed(self._trace.operations if is_narrow(dtype) else ()):
            operands, result = exact.of(operation.inputs), exact[operation.outputs[0]]
            is_moved = np.isin(result.ravel()[:SAMPLE], np.append(_joined(operands), 0)).all()
            if result.dtype.kind == "f" and not is_moved:
                rounded = result.astype(dtype).astype(np.float32)
                return Rounding(operation, operation.name, operands, result, rounded, dtype.name)
        return None

    def _first_that_explains(self) -> tuple[list[int], list[int]]:
        """Gives the roundings that it needs beside it, and its own: those of one primitive, however often it runs."""
        by_place: dict[tuple, list[int]] = {}
        for index in self._rerunner.roundings:
            operation = self._trace.operations[index]
            constant = self._trace.values[operation.outputs[0]].ravel()[:1].tobytes() if operation.is_constant else None
            by_place.setdefault((*_place_of(operation), constant), []).append(index)
        groups = list(by_place.values())
        if not groups:
            return [], []

        def joined(count: int) -> list[int]:
            return [index for group in groups[:count] for index in group]

        first = bisect_left(range(1, len(groups)), True, key=lambda count: self._explains(joined(count)))
        if self.failure == math.inf:
            return joined(first), groups[first]
        if self._explains(groups[first]):
            return [], groups[first]
        largest = max(groups[max(first - NEIGHBOURS, 0) : first + NEIGHBOURS], key=self._error)
        return [], largest if self._explains(largest) else []

    def _rounding(self, operation: Operation, values: Values, repeats: int) -> Rounding:
        pairs = zip(operation.outputs, self._rerunner.exact(operation, values), strict=True)
        number, exact = max(pairs, key=lambda pair: relative_error(widen(pair[1]), widen(values[pair[0]])))
        named, given = operation, self._trace.names.get(number)
        while named.name in COPIES and named.inputs:
            producer = self._producers.get(named.inputs[0])
            if producer is None:
                given = self._trace.names.get(named.inputs[0])
            if producer is None or (producer.site != operation.site and producer.name not in COPIES):
                named = operation
                break
            named = producer
        dtype = self._trace.values[number].dtype.name
        return Rounding(operation, named.name, values.of(named.inputs), exact, values[number], dtype, given, repeats)

    def _magnifier(self, rounding: set[int], exact: Values, found: Values, error: float) -> Magnifier | None:
        """An operation counts only if the error goes once it is handed its exact result."""
        moved = {number: _moved(exact[number], found[number]) for number in exact.changed.keys() | found.changed.keys()}
        gains: dict[int, float] = {}
        for index, operation in enumerate(self._trace.operations):
            before = max((moved.get(number, 0.0) for number in operation.inputs), default=0.0)
            after = moved.get(operation.outputs[0], 0.0)
            if 0 < FLOOR_FACTOR * before < after:
                gains[index] = after / before
            elif before == math.inf and _makes_nan(operation, found):
                gains[index] = math.inf
        for index in sorted(gains, key=lambda index: -gains[index])[:MOST_MAGNIFIERS]:
            operation = self._trace.operations[index]
            twins = [one for one in self._trace.operations if _place_of(one) == _place_of(operation)]
            healed = {number: exact[number] for one in twins for number in one.outputs}
            if self._error_in(self._rerunner.run(rounding, given=healed)) < error / 2:
                numbers = (*operation.inputs, operation.outputs[0])
                return Magnifier(operation, exact.of(numbers), found.of(numbers))
        return None

    def _site_at_fault(self, rounding: Rounding, magnifier: Magnifier | None) -> Site:
        site = rounding.operation.site
        if site.source is None and magnifier is None:
            return self._first_reader(rounding.operation) or site
        if magnifier is None or magnifier.operation.site.source in (None, site.source):
            return site
        if site.source is None or site.layer != magnifier.operation.site.layer:
            return magnifier.operation.site
        if magnifier.operation.name not in SUMS or not np.isfinite(rounding.found).all():
            return site
        operations = self._trace.operations
        others = [index for index in self._rerunner.roundings if operations[index].site.source != site.source]
        return magnifier.operation.site if self._explains(others) else site

    def _first_reader(self, operation: Operation) -> Site | None:
        """Gives the first of the user's lines that the operation's result reaches."""
        reached = set(operation.outputs)
        for reader in self._trace.operations:
            if reached.intersection(reader.inputs):
                if reader.site.source:
                    return reader.site
                reached.update(reader.outputs)
        return None

    def _explains(self, rounding: Collection[int]) -> bool:
        return not self._error(rounding) < self.failure / FLOOR_FACTOR

    def _error(self, rounding: Collection[int]) -> float:
        return self._error_in(self._rerunner.run(set(rounding)))

    def _error_in(self, values: Values) -> float:
        return self._error_of(values.of(self._trace.results))

    def _against_no_rounding(self, results: Arrays) -> float:
        return _moved(self._exact_results, _joined(results))

    @cached_property
    def _exact_results(self) -> np.ndarray:
        return _joined(self._rerunner.run(()).of(self._trace.results))


def _place_of(operation: Operation) -> tuple:
    return operation.site, operation.site.stack, operation.name


def _moved(exact: np.ndarray, found: np.ndarray) -> float:
    return relative_error(widen(exact), widen(found)) if exact.shape == found.shape else 1.0


def _joined(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(widen(array).ravel() for array in arrays)])


def _makes_nan(operation: Operation, values: Values) -> bool:
    has_nan = [bool(np.isnan(array).any()) for array in values.of((*operation.inputs, operation.outputs[0]))]
    return has_nan[-1] and not any(has_nan[:-1])
