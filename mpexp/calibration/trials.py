"""The seeded trials that a calibration runs: their seeds, their inputs, and what the reference makes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpexp.calibration.operators.operator import Arrays, Operator, Pullback
from mpexp.calibration.result import OUTPUT, gradient_name
from mpexp.calibration.tolerance import Tolerance
from mpexp.errors import DataError, MpexpError
from mpexp.formats.floats import Format, format_of
from mpexp.settings import Execution, chosen_execution, require_integer

FEWEST_SETTING = 50
MOST_TRIALS = 10**7
CHUNK_ELEMENTS = 2**16
"""Trials go through NumPy together, as many as keep its temporaries in cache."""


@dataclass(frozen=True)
class Plan:
    trials: int = 3000
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    etol: float | None = None
    replay: int | None = None
    """The seed of one trial, to run in place of those that validate."""
    execution: Execution = Execution.AUTO

    def __post_init__(self) -> None:
        require_integer("trials", self.trials, 1, MOST_TRIALS)
        require_integer("seed", self.seed, 0, 2**32 - 1)
        object.__setattr__(self, "execution", chosen_execution("execution", self.execution))
        if self.replay is not None:
            require_integer("replay", self.replay, 0, 2**64 - 1)
        if self.given() is None and self.etol is not None:
            raise MpexpError(
                f"etol={self.etol!r} is the share of elements that may be outside rtol and atol. Give those."
            )

    def given(self) -> Tolerance | None:
        if self.rtol is None and self.atol is None:
            return None
        return Tolerance(self.rtol or 0.0, self.atol or 0.0, self.etol or 0.0)

    # Each seed owns 2**32 trial seeds: the lower half validates and the upper half sets, so no two share a trial.
    def validating_seeds(self) -> Sequence[int]:
        return range(self.seed << 32, (self.seed << 32) + self.trials) if self.replay is None else [self.replay]

    def setting_seeds(self) -> Sequence[int]:
        first = (self.seed << 32) + 2**31
        return range(first, first + max(self.trials // 3, FEWEST_SETTING))


def chunk_size(operator: Operator) -> int:
    """Gives the number of trials that are computed together, which is a power of two."""
    largest = max(int(np.prod(shape)) for shape in operator.shapes().values())
    return 2 ** max(0, (CHUNK_ELEMENTS // largest).bit_length() - 1)


def chunks(operator: Operator, seeds: Sequence[int]) -> Iterator[Sequence[int]]:
    size = chunk_size(operator)
    return (seeds[start : start + size] for start in range(0, len(seeds), size))


class TrialBatch:
    """Every array's first axis is the trials. A trial depends on its seed alone, whichever others it runs with."""

    def __init__(self, operator: Operator, format_: Format, seeds: Sequence[int]) -> None:
        self._operator, self._format, self.seeds = operator, format_, seeds
        self._rngs = [np.random.default_rng(seed) for seed in seeds]
        drawn = [operator.draw(rng) for rng in self._rngs]
        self.arrays = {name: self._stored(name, np.stack([one[name] for one in drawn])) for name in drawn[0]}
        with np.errstate(all="ignore"):
            self._output, self._pullback = operator.evaluate(self.arrays)
        self.incoming = np.zeros(self._output.shape, np.float32)
        """The gradient that reaches the output."""
        if operator.gradients:
            self.incoming = format_.round(np.stack([rng.standard_normal(self._output.shape[1:]) for rng in self._rngs]))

    def _stored(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            return values
        if not np.abs(values).max(initial=0) <= self._format.largest:
            raise DataError(
                f"{name} was drawn with values up to {np.abs(values).max():.3g}, and {self._format.name} ends at "
                f"{self._format.largest:.5g}. Narrow operator.inputs.{name}, or use another policy."
            )
        format_ = self._format if self._operator.round_inputs else format_of("float32")
        rounded = format_.round(values)
        if not rounded.all():
            # A draw must not round onto the kink at zero, where frameworks may give abs and ReLU different slopes.
            rounded = np.where(rounded == 0, np.sign(values) * format_.smallest_subnormal, rounded)
        return rounded

    @cached_property
    def reference(self) -> Arrays:
        """Gives the output, then the gradients. A gradient is masked where the reference did not measure it."""
        with np.errstate(all="ignore"):
            results = {OUTPUT: self._output, **self._gradients(self._pullback)}
        for name, values in results.items():
            finite = np.isfinite(np.ma.filled(values, 0.0)).reshape(len(values), -1).all(1)
            if not finite.all():
                raise DataError(
                    f"Even in float64, the {name} is not finite on the inputs of seed {self.seeds[finite.argmin()]}. "
                    "Keep operator.inputs inside the operator's domain."
                )
        return results

    def _gradients(self, pullback: Pullback) -> Arrays:
        if not self._operator.gradients:
            return {}
        return {gradient_name(name): values for name, values in pullback(self.incoming).items()}

    def disturbed(self) -> Arrays:
        """Gives the reference once every input has moved by up to one roundoff, which no implementation could avoid."""
        moved = dict(self.arrays)
        for name, values in self.arrays.items():
            if values.dtype.kind == "f":
                noise = np.stack([rng.uniform(-1, 1, values.shape[1:]) for rng in self._rngs])
                moved[name] = values * (1 + self._format.roundoff * noise)
        with np.errstate(all="ignore"):
            output, pullback = self._operator.evaluate(moved)
            return {OUTPUT: output, **self._gradients(pullback)}

    def mutated(self, mutant: str, in_gradient: bool) -> Arrays:
        """Gives what a wrong implementation would return if it rounded only its result."""
        with np.errstate(all="ignore"):
            output, pullback = self._operator.evaluate(self.arrays, mutant)
            results = self._gradients(pullback) if in_gradient else {OUTPUT: output}
        return {name: self._format.round(np.ma.filled(values, 0.0)) for name, values in results.items()}


def comparable(reference: np.ndarray, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives plain arrays, equal where either is masked. A candidate that is not finite there still counts."""
    if not (np.ma.isMaskedArray(reference) or np.ma.isMaskedArray(candidate)):
        return reference, candidate
    unknown = np.ma.getmaskarray(reference) | np.ma.getmaskarray(candidate)
    candidate = np.ma.filled(candidate, 0.0)
    return np.where(unknown, 0.0, np.ma.filled(reference, 0.0)), np.where(
        unknown & np.isfinite(candidate), 0, candidate
    )
