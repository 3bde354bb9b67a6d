"""Runs a trace again, with only some of its operations rounding."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from mpexp.engine.causes.trace import Arrays, Operation, Trace
from mpexp.errors import raise_if_out_of_memory
from mpexp.formats.closeness import difference, relative_error
from mpexp.formats.floats import format_of, is_narrow


@dataclass(frozen=True)
class Values:
    """The values of one run, with float32 in the place of every narrower float."""

    trace: Trace
    changed: dict[int, np.ndarray]

    def __getitem__(self, number: int) -> np.ndarray:
        if number in self.changed:
            return self.changed[number]
        value = self.trace.values[number]
        return value.astype(np.float32) if is_narrow(value.dtype) else value

    def of(self, numbers: tuple[int, ...]) -> Arrays:
        return [self[number] for number in numbers]


class Rerunner:
    def __init__(self, trace: Trace, ideal_kernels: bool = False) -> None:
        """With `ideal_kernels` an operation rounds only its result, even if this device's kernel lost more."""
        self.trace, self.recorded, self._ideal_kernels = trace, Values(trace, {}), ideal_kernels
        self._kernel_errors: dict[int, np.ndarray] = {}
        """What a kernel lost beyond the rounding of its result, as one does that adds up in half precision."""
        self.roundings = [index for index, operation in enumerate(trace.operations) if self._rounds(operation)]
        """The operations that have an error of their own."""

    def run(
        self, rounding: Container[int], only_tiny: Container[int] = (), given: Mapping[int, np.ndarray] | None = None
    ) -> Values:
        """The operations in `rounding` round, and those in `only_tiny` underflow. `given` values replace any result."""
        values, lossy, given = Values(self.trace, {}), set(self.roundings), given or {}
        for index, operation in enumerate(self.trace.operations):
            is_untouched = not any(number in values.changed for number in operation.inputs)
            is_as_recorded = index not in lossy or (index in rounding and not self._ideal_kernels)
            if not (is_untouched and is_as_recorded):
                for number, result in zip(operation.outputs, self.exact(operation, values), strict=True):
                    if index in rounding or index in only_tiny:
                        result = self._rounded(number, result, index in only_tiny)
                    values.changed[number] = result
            values.changed.update({number: given[number] for number in operation.outputs if number in given})
        return values

    def exact(self, operation: Operation, values: Values) -> Arrays:
        """An operation that does not run in float32 keeps its results, so that no cause is found through it."""
        try:
            return operation.wide(values.of(operation.inputs))
        except Exception as error:
            raise_if_out_of_memory(error)
            return self.recorded.of(operation.outputs)

    def _rounds(self, operation: Operation) -> bool:
        narrow = [is_narrow(self.trace.values[number].dtype) for number in operation.outputs]
        if not any(narrow):
            return False
        rounds = False
        for number, exact in compress(
            zip(operation.outputs, self.exact(operation, self.recorded), strict=True), narrow
        ):
            found, roundoff = self.recorded[number], format_of(self.trace.values[number].dtype.name).roundoff
            rounds |= not np.array_equal(exact, found, equal_nan=True)
            ideal = self._rounded(number, exact, False)
            if not self._ideal_kernels and exact.shape == found.shape and relative_error(ideal, found) > roundoff:
                self._kernel_errors[number] = difference(ideal, found)
        return rounds

    def _rounded(self, number: int, result: np.ndarray, only_tiny: bool) -> np.ndarray:
        dtype = self.trace.values[number].dtype
        if not is_narrow(dtype):
            return result
        if not only_tiny and number in self._kernel_errors and result.shape == self._kernel_errors[number].shape:
            result = result + self._kernel_errors[number]
        rounded = result.astype(dtype).astype(np.float32)
        if only_tiny:
            return np.where(np.abs(result) < format_of(dtype.name).smallest_normal, rounded, result)
        return rounded
